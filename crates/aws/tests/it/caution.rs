//! What must not be made, changed or removed.

use std::time::Duration;

use hostel_aws::destroy::Destruction;
use hostel_aws::iam::IssuerSource;
use hostel_aws::{Entry, Kind, iam, infra, tags};
use hostel_testkit::aws::Tags;
use serde_json::json;

use crate::world::*;

fn kinds(entries: &[Entry]) -> Vec<Kind> {
    entries.iter().map(|entry| entry.kind).collect()
}

#[tokio::test]
async fn mistakes_fail_before_anything_is_made() {
    let (fake, aws) = fake().await;
    create(&aws, ID, "a").await;
    fake.account().add(
        "role",
        "taken-node-pool",
        json!({"RoleName": "taken-node-pool"}),
        Tags::new(),
    );
    fake.account().settle();
    fake.take_calls();
    let new = || network("new", "a");
    let with_cidr = |cidr: &str| infra::Request {
        cidr: cidr.parse().unwrap(),
        ..new()
    };
    for (request, words) in [
        (
            infra::Request {
                base_domain: String::new(),
                ..new()
            },
            "--base-domain",
        ),
        (
            infra::Request {
                base_domain_prefix: Some("a b".into()),
                ..new()
            },
            "not a domain name",
        ),
        (
            infra::Request {
                tags: tags::owned(ID),
                ..new()
            },
            "is reserved",
        ),
        (
            network("new", "az"),
            "us-east-1z is not available in us-east-1; choose from us-east-1a, us-east-1b",
        ),
        (network("new", "aa"), "twice"),
        (network("te*", "a"), "infra ID"),
        (network(ID, "ba"), "in their order"),
        (
            infra::Request {
                infra_id: ID.into(),
                ..with_cidr("10.1.0.0/16")
            },
            "same --vpc-cidr",
        ),
        (with_cidr("10.0.0.0/8"), "between a /16 and a /24"),
        (with_cidr("10.0.3.0/16"), "write 10.0.0.0/16"),
        (with_cidr("127.0.0.0/16"), "cannot use"),
    ] {
        let error = create_infra(&aws, request).await.unwrap_err().to_string();
        assert!(error.contains(words), "{error}");
    }
    for (request, words) in [
        (
            identity("taken"),
            "role taken-node-pool exists and is not this cluster's",
        ),
        (
            iam::Request {
                vpc: Some("vpc-1".into()),
                ..identity("new")
            },
            "vpc-1 has no subnet in us-east-1",
        ),
        (identity(&"a".repeat(35)), "room for 34"),
        (
            iam::Request {
                issuer: IssuerSource::Existing("https://issuer.example.com".into()),
                ..identity("new")
            },
            "does not exist",
        ),
    ] {
        let error = create_iam(&aws, request).await.unwrap_err().to_string();
        assert!(error.contains(words), "{error}");
    }
    assert_eq!(writes(&fake), [""; 0]);
}

#[tokio::test]
async fn what_is_borrowed_comes_out_unchanged() {
    let (fake, aws) = fake().await;
    let (vpc_id, subnet_id) = borrowed_vpc(&mut fake.account(), ID);
    let issuer = create_iam(&aws, identity(NEIGHBOUR))
        .await
        .unwrap()
        .issuer_url;
    fake.account().add_zone(
        "dev.example.com.",
        "hostel/eu-west-1/test/1",
        Some("vpc-of-another-region"),
    );
    let before = fake.snapshot();

    let zones = vec![infra::Zone {
        name: "us-east-1a".into(),
        subnet_id: subnet_id.clone(),
    }];
    let good = infra::Description {
        vpc_id,
        zones,
        machine_cidr: "10.9.0.0/16".into(),
        ..Default::default()
    };
    good.verify(&aws).await.unwrap();
    let in_zone = |name: &str, id: &str| infra::Description {
        zones: vec![infra::Zone {
            name: name.into(),
            subnet_id: id.into(),
        }],
        ..good.clone()
    };
    for (description, words) in [
        (
            infra::Description {
                vpc_id: "vpc-1".into(),
                ..good.clone()
            },
            "no VPC vpc-1",
        ),
        (
            infra::Description {
                machine_cidr: "10.8.0.0/16".into(),
                ..good.clone()
            },
            "which has 10.9.0.0/16",
        ),
        (
            infra::Description {
                security_group_id: Some("sg-1".into()),
                ..good.clone()
            },
            "no security group sg-1",
        ),
        (
            in_zone("us-east-1b", &subnet_id),
            "is in us-east-1a, not in us-east-1b",
        ),
        (
            in_zone("us-east-1a", "subnet-1"),
            "subnet-1 is not a subnet of",
        ),
    ] {
        let error = description.verify(&aws).await.unwrap_err().to_string();
        assert!(error.contains(words), "{error}");
    }

    create_iam(
        &aws,
        iam::Request {
            issuer: IssuerSource::Existing(issuer),
            ..identity(ID)
        },
    )
    .await
    .unwrap();
    populate(&mut fake.account(), ID, &subnet_id);
    fake.account()
        .remove("object", "hostel-oidc/test/openid/v1/jwks");
    let outcome = destroy(
        &aws,
        &Destruction {
            delete_volumes: false,
            ..destruction(ID)
        },
    )
    .await;
    assert_eq!(
        (kinds(&outcome.kept), outcome.left),
        (vec![Kind::Volume], vec![])
    );
    assert_eq!(
        kinds(&destroy(&aws, &destruction(ID)).await.removed),
        [Kind::Volume]
    );
    assert_same(&fake.snapshot(), &before, "after destroy");
}

#[tokio::test]
async fn destroy_goes_past_failures_and_says_what_is_left() {
    let (fake, aws) = fake().await;
    let (made, _) = create(&aws, ID, "a").await;
    age(&mut fake.account(), &made);
    let lodger = json!({"vpcId": made.vpc_id, "subnetId": made.zones[0].subnet_id, "instanceState": {"name": "running"}});
    let lodger = fake
        .account()
        .make("instance", lodger, Tags::new())
        .id
        .clone();
    let lookalike = fake
        .account()
        .add_zone("other.example.com.", "not ours", Some(&made.vpc_id));
    let refused = [
        "DeleteHostedZone",
        "DescribeTargetGroups",
        "DeleteOpenIDConnectProvider",
    ];
    refused
        .iter()
        .for_each(|action| fake.fail(action, "AccessDenied", usize::MAX));

    let left = destroy(&aws, &destruction(ID)).await.left;
    use Kind::*;
    assert_eq!(
        kinds(&left),
        [
            HostedZone,
            HostedZone,
            Subnet,
            Vpc,
            DhcpOptions,
            TargetGroup,
            OidcProvider
        ],
        "{left:#?}"
    );
    assert!(
        left[0].to_string().contains("AccessDenied")
            && left[2].to_string().contains("DependencyViolation"),
        "{left:#?}"
    );

    refused.iter().for_each(|action| fake.fail(action, "", 0));
    let left = destroy(
        &aws,
        &Destruction {
            grace_period: Duration::ZERO,
            ..destruction(ID)
        },
    )
    .await
    .left;
    assert_eq!(kinds(&left), [Subnet, Vpc, DhcpOptions]);
    assert!(fake.account().get("instance", &lodger).unwrap().is_live());

    fake.account().remove("instance", &lodger);
    assert_eq!(destroy(&aws, &destruction(ID)).await.left, []);
    assert!(fake.account().get("hosted-zone", &lookalike).is_some());
}

#[tokio::test]
async fn a_rerun_finds_the_network_from_any_region_or_changes_nothing() {
    let (fake, aws) = fake().await;
    create(&aws, ID, "a").await;
    let (vpc, _) = borrowed_vpc(&mut fake.account(), NEIGHBOUR);
    create_iam(
        &aws,
        iam::Request {
            vpc: Some(vpc),
            ..identity(NEIGHBOUR)
        },
    )
    .await
    .unwrap();
    fake.account().settle();
    fake.take_calls();

    let elsewhere = aws.in_region("eu-west-1");
    create_iam(&elsewhere, identity(ID)).await.unwrap();
    assert_eq!(
        destruction(ID)
            .other_region(&elsewhere)
            .await
            .unwrap()
            .unwrap(),
        "us-east-1"
    );
    let error = create_iam(&aws, identity(NEIGHBOUR))
        .await
        .unwrap_err()
        .to_string();
    assert!(error.contains("give --vpc-id"), "{error}");
    assert_eq!(writes(&fake), [""; 0]);
}

#[tokio::test]
async fn a_network_has_no_dns_zone_and_needs_none_unless_asked() {
    let (fake, aws) = fake().await;
    for domain in ["", "example.org"] {
        let request = infra::Request {
            private_zones: false,
            base_domain: domain.into(),
            ..network(ID, "a")
        };
        assert_eq!(
            json!(create_infra(&aws, request).await.unwrap())["privateZoneID"],
            ""
        );
    }
    assert_eq!(fake.account().all("hosted-zone").count(), 1);
}
