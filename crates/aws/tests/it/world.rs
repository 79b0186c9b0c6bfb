//! Whole creations and destructions, and what else an account holds.

use std::time::Duration;

use hostel_aws::destroy::{Destruction, Outcome};
use hostel_aws::iam::IssuerSource;
use hostel_aws::{Aws, Result, iam, infra, tags};
use hostel_testkit::aws::{Account, FakeAws, REGION, Tags};
use serde_json::json;

pub const ID: &str = "test";
/// Its name extends the target's.
pub const NEIGHBOUR: &str = "test-2";

pub async fn fake() -> (FakeAws, Aws) {
    let fake = FakeAws::start().await;
    let aws = Aws::at(&fake.endpoint(), REGION);
    (fake, aws)
}

pub fn network(id: &str, zones: &str) -> infra::Request {
    infra::Request {
        infra_id: id.to_owned(),
        name: "dev".to_owned(),
        base_domain: "example.com".to_owned(),
        base_domain_prefix: None,
        zones: zones
            .chars()
            .map(|letter| format!("{REGION}{letter}"))
            .collect(),
        cidr: "10.0.0.0/16".parse().unwrap(),
        tags: Tags::new(),
        single_nat_gateway: false,
        public_only: false,
        private_zones: true,
    }
}

pub fn identity(id: &str) -> iam::Request {
    let issuer = IssuerSource::Bucket {
        name: "hostel-oidc".to_owned(),
        region: REGION.to_owned(),
    };
    iam::Request {
        infra_id: id.to_owned(),
        issuer,
        vpc: None,
        ecr_pull: None,
        tags: Tags::new(),
    }
}

pub fn destruction(id: &str) -> Destruction {
    Destruction {
        infra_id: id.to_owned(),
        delete_volumes: true,
        dry_run: false,
        grace_period: Duration::from_secs(120),
    }
}

pub async fn create_infra(aws: &Aws, request: infra::Request) -> Result<infra::Description> {
    request
        .plan(aws, &aws.caller().await?)
        .await?
        .create(aws, &|_| {})
        .await
}

pub async fn create_iam(aws: &Aws, request: iam::Request) -> Result<iam::Description> {
    request
        .plan(aws, &aws.caller().await?)
        .await?
        .create(aws, &|_| {})
        .await
}

pub async fn create(aws: &Aws, id: &str, zones: &str) -> (infra::Description, iam::Description) {
    (
        create_infra(aws, network(id, zones)).await.unwrap(),
        create_iam(aws, identity(id)).await.unwrap(),
    )
}

pub async fn destroy(aws: &Aws, destruction: &Destruction) -> Outcome {
    let mut outcome = destruction.of_infra(aws, &|_| {}).await.unwrap();
    outcome.extend(destruction.of_iam(aws, &|_| {}).await.unwrap());
    outcome
}

/// What a cluster's controllers and workloads leave in `subnet`.
pub fn populate(account: &mut Account, id: &str, subnet: &str) {
    let (vpc, owned) = (
        account.get("subnet", subnet).unwrap().text("vpcId"),
        tags::owned(id),
    );
    let [nodes, balancer] = [format!("{id}-default-sg"), format!("k8s-elb-{id}")].map(|name| {
        let fields = json!({"vpcId": vpc, "groupName": name, "ipPermissions": [], "ipPermissionsEgress": []});
        account.make("security-group", fields, owned.clone()).id.clone()
    });
    for (group, field, peer) in [
        (&nodes, "ipPermissions", &balancer),
        (&nodes, "ipPermissions", &nodes),
        (&balancer, "ipPermissionsEgress", &nodes),
    ] {
        let group = account
            .all_mut("security-group")
            .find(|it| it.id == *group)
            .unwrap();
        group.items(field).push(json!({"ipProtocol": "tcp", "fromPort": "80", "toPort": "80", "groups": [{"groupId": peer}]}));
    }
    let fields = json!({"vpcId": vpc, "subnetId": subnet, "groupSet": [{"groupId": nodes}], "instanceState": {"name": "running"}});
    let instance = account.make("instance", fields, owned.clone()).id.clone();
    account.make(
        "volume",
        json!({"attachmentSet": [{"instanceId": instance, "deleteOnTermination": false}]}),
        owned.clone(),
    );
    account.make(
        "network-interface",
        json!({"vpcId": vpc, "subnetId": subnet, "groupSet": [{"groupId": nodes}]}),
        owned.clone(),
    );
    account.add_balancers(id, subnet, &balancer, &owned);
    account.add(
        "object",
        &format!("hostel-oidc/{id}/openid/v1/jwks"),
        json!({"Body": "{}"}),
        Tags::new(),
    );
    account.settle();
}

/// Adds what else gathers around a cluster that hostel made.
pub fn age(account: &mut Account, network: &infra::Description) {
    for name in ["a", "b", "c"] {
        account.add_record(
            &network.private_zone_id,
            &format!("{name}.dev.example.com."),
            "A",
            "10.0.0.9",
        );
    }
    let role = account
        .all_mut("role")
        .find(|role| role.id == format!("{}-worker-role", network.infra_id))
        .unwrap();
    role.items("Attached")
        .push(json!({"PolicyArn": "arn:aws:iam::aws:policy/AmazonSSMManagedInstanceCore"}));
    populate(account, &network.infra_id, &network.zones[0].subnet_id);
}

/// A VPC that others made, marked as shared with the cluster. Returns it and its subnet.
pub fn borrowed_vpc(account: &mut Account, id: &str) -> (String, String) {
    let shared: Tags = [(tags::owner_key(id), "shared".to_owned())].into();
    let vpc = account.add_vpc("10.9.0.0/16", shared.clone());
    account
        .all_mut("vpc")
        .find(|it| it.id == vpc)
        .unwrap()
        .fields["enableDnsHostnames"]["value"] = json!(true);
    let subnet = account.add_subnet(&vpc, "us-east-1a", "10.9.1.0/24", shared);
    account.add_zone("corp.example.com.", "by hand too", Some(&vpc));
    account.settle();
    (vpc, subnet)
}

pub fn is_write(call: &str) -> bool {
    let action = call.split_once(':').unwrap().1;
    !["Describe", "Get", "List"]
        .iter()
        .any(|verb| action.starts_with(verb))
}

/// Fails with the lines that differ.
#[track_caller]
pub fn assert_same(actual: &[String], expected: &[String], when: &str) {
    let only = |these: &[String], those: &[String]| {
        let count =
            |lines: &[String], line: &String| lines.iter().filter(|other| *other == line).count();
        these
            .iter()
            .filter(|line| count(these, line) > count(those, line))
            .cloned()
            .collect::<Vec<_>>()
    };
    let (extra, missing) = (only(actual, expected), only(expected, actual));
    assert!(
        extra.is_empty() && missing.is_empty(),
        "{when}\nextra: {extra:#?}\nmissing: {missing:#?}"
    );
}

/// The calls that changed something since calls were last taken.
pub fn writes(fake: &FakeAws) -> Vec<String> {
    fake.take_calls()
        .into_iter()
        .filter(|call| is_write(call))
        .collect()
}
