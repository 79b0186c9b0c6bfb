//! Creating and destroying against the strict imitation.

use std::collections::BTreeSet;

use hostel_aws::destroy::Destruction;
use hostel_aws::{Class, Entry, IssuerBucket, infra};
use hostel_testkit::aws::{Account, FakeAws, REGION, Resource, Tags};
use serde_json::{Value, json};

use crate::world::*;

fn named<'a>(account: &'a Account, kind: &str, name: &str) -> &'a Resource {
    let mut all = account
        .all(kind)
        .filter(|it| it.is_live() && it.tags.get("Name").is_some_and(|it| it == name));
    let first = all.next().unwrap_or_else(|| panic!("no {kind} {name}"));
    assert!(all.next().is_none(), "two of {kind} {name}");
    first
}

#[tokio::test]
async fn a_cluster_comes_and_goes_under_throttling_and_lost_answers() {
    let (fake, aws) = fake().await;
    let before = fake.snapshot();
    fake.account().lag = 3;
    fake.throttle_every(11);
    let unsafe_to_repeat = "CreateVpc CreateDhcpOptions CreateInternetGateway AllocateAddress CreateSubnet CreateRouteTable CreateNatGateway \
        CreateRoute CreateVpcEndpoint CreateHostedZone CreateRole AddRoleToInstanceProfile AttachInternetGateway DeleteVpc DeleteRole";
    unsafe_to_repeat
        .split(' ')
        .for_each(|action| fake.lose_answers(action, 1));
    let tags: Tags = (0..12)
        .map(|index| (format!("team{index}"), "a".to_owned()))
        .collect();
    let request = infra::Request {
        tags,
        ..network(ID, "abc")
    };
    let made = create_infra(&aws, request.clone()).await.unwrap();
    let roles = create_iam(&aws, identity(ID)).await.unwrap();
    insta::assert_snapshot!(serde_json::to_string_pretty(&roles).unwrap());

    let account = fake.account().clone();
    let vpc = named(&account, "vpc", "test-vpc");
    assert!(vpc.id == made.vpc_id && vpc.has("enableDnsHostnames.value", "true"));
    assert_eq!(
        vpc.text("dhcpOptionsId"),
        named(&account, "dhcp-options", "test-dhcp").id
    );
    let public_table = named(&account, "route-table", "test-public");
    assert!(public_table.has(
        "routeSet.gatewayId",
        &named(&account, "internet-gateway", "test-igw").id
    ));
    for zone in &made.zones {
        let part = |kind, word: &str| named(&account, kind, &format!("test-{word}-{}", zone.name));
        let (table, nat, public) = (
            part("route-table", "private"),
            part("natgateway", "nat"),
            part("subnet", "public"),
        );
        assert!(
            part("subnet", "private").id == zone.subnet_id
                && public.has("availabilityZone", &zone.name)
        );
        assert!(
            table.has("associationSet.subnetId", &zone.subnet_id)
                && table.has("routeSet.natGatewayId", &nat.id)
        );
        assert!(
            nat.has("subnetId", &public.id)
                && nat.has(
                    "natGatewayAddressSet.allocationId",
                    &part("elastic-ip", "eip").id
                )
        );
        assert!(public_table.has("associationSet.subnetId", &public.id));
        assert!(named(&account, "vpc-endpoint", "test-s3").has("routeTableIdSet", &table.id));
    }
    let zone = account.get("hosted-zone", &made.private_zone_id).unwrap();
    assert!(
        zone.has("Name", "dev.example.com.")
            && zone.tags.len() == 16
            && zone.fields.to_string().contains("1209600 60")
    );
    assert!(
        account
            .get("instance-profile", "test-worker")
            .unwrap()
            .has("Roles.RoleName", "test-worker-role")
    );

    fake.account().settle();
    fake.take_calls();
    assert_eq!(create_infra(&aws, request).await.unwrap(), made);
    assert_eq!(create_iam(&aws, identity(ID)).await.unwrap(), roles);
    assert_eq!(writes(&fake), [""; 0]);

    age(&mut fake.account(), &made);
    let foreseen = destroy(
        &aws,
        &Destruction {
            dry_run: true,
            ..destruction(ID)
        },
    )
    .await;
    assert_eq!(writes(&fake), [""; 0]);
    assert_eq!(destroy(&aws, &destruction(ID)).await, foreseen);
    assert_same(&fake.snapshot(), &before, "after destroy");
    assert_eq!(destroy(&aws, &destruction(ID)).await, Default::default());
}

#[tokio::test]
async fn a_preview_names_what_is_then_made() {
    for (single_nat_gateway, public_only, gateways) in
        [(false, false, 2), (true, false, 1), (false, true, 0)]
    {
        let (fake, aws) = fake().await;
        let (caller, request) = (
            aws.caller().await.unwrap(),
            infra::Request {
                single_nat_gateway,
                public_only,
                ..network(ID, "ab")
            },
        );
        let plan = request.clone().plan(&aws, &caller).await.unwrap();
        let foreseen = plan.preview.create.clone();
        assert_eq!(writes(&fake), [""; 0]);
        let made = plan.create(&aws, &|_| {}).await.unwrap();
        let names = |entries: &[Entry]| {
            entries
                .iter()
                .map(|it| (it.kind, it.name.clone()))
                .collect::<BTreeSet<_>>()
        };
        let there = destroy(
            &aws,
            &Destruction {
                dry_run: true,
                ..destruction(ID)
            },
        )
        .await
        .removed;
        assert_eq!(
            (names(&there), there.len()),
            (names(&foreseen), foreseen.len())
        );
        assert_eq!(
            request.plan(&aws, &caller).await.unwrap().preview.create,
            []
        );
        let account = fake.account();
        assert_eq!(account.all("natgateway").count(), gateways);
        let table = account
            .all("route-table")
            .find(|it| it.has("associationSet.subnetId", &made.zones[1].subnet_id))
            .unwrap();
        assert_ne!(
            table.text(if public_only {
                "routeSet.gatewayId"
            } else {
                "routeSet.natGatewayId"
            }),
            ""
        );
    }
}

/// Adds a zone, replaces a NAT gateway that failed, and puts a role's policies right.
async fn mend(fake: &FakeAws, aws: &hostel_aws::Aws) -> infra::Description {
    fake.fail("AllocateAddress", "AddressLimitExceeded", 1);
    assert_eq!(
        create_infra(aws, network(ID, "a")).await.unwrap_err().class,
        Class::Quota
    );
    create(aws, ID, "a").await;
    let roles = |account: &Account| {
        account
            .outline()
            .into_iter()
            .filter(|line| line.starts_with("role"))
            .collect::<Vec<_>>()
    };

    fake.account()
        .all_mut("natgateway")
        .for_each(|nat| nat.fields["state"] = json!("failed"));
    let of_one_zone = roles(&fake.account());
    create(aws, ID, "ab").await;
    // The roles are held to the cluster's subnets, so they learn of the new ones.
    let intact = roles(&fake.account());
    assert_ne!(intact, of_one_zone);
    fake.account()
        .all_mut("role")
        .for_each(|role| role.fields["AssumeRolePolicyDocument"] = json!("%7B%7D"));
    fake.account()
        .all_mut("role-policy")
        .for_each(|policy| policy.fields["Document"] = json!("{}"));
    let (made, _) = create(aws, ID, "ab").await;
    let account = fake.account();
    assert_eq!(roles(&account), intact);
    let nat = named(&account, "natgateway", "test-nat-us-east-1a");
    assert!(
        named(&account, "route-table", "test-private-us-east-1a")
            .has("routeSet.natGatewayId", &nat.id)
    );
    assert!(named(&account, "vpc-endpoint", "test-s3").has(
        "routeTableIdSet",
        &named(&account, "route-table", "test-private-us-east-1b").id
    ));
    made
}

#[tokio::test]
async fn a_rerun_mends_and_the_documented_policy_is_exactly_what_is_called() {
    let (fake, aws) = fake().await;
    let made = mend(&fake, &aws).await;
    made.verify(&aws).await.unwrap();
    let bucket = IssuerBucket {
        name: "issuers".to_owned(),
        region: REGION.to_owned(),
    };
    bucket
        .create(&aws, &aws.caller().await.unwrap())
        .await
        .unwrap();
    let pool = json!({"metadata": {}, "spec": {"clusterName": "a", "release": {"image": "1.34.3"}, "management": {"upgradeType": "Replace"},
    "platform": {"type": "AWS", "aws": {"instanceType": "m5.large", "subnet": {}}}}});
    fake.account()
        .add_image(Account::FLATCAR, "Flatcar-stable-1.0.0-hvm", "2030-01-01");
    hostel_aws::check_pool(&aws, &serde_json::from_value(pool).unwrap())
        .await
        .unwrap();
    destruction("absent").other_region(&aws).await.unwrap();
    age(&mut fake.account(), &made);
    assert_eq!(destroy(&aws, &destruction(ID)).await.left, []);

    let mut needed: BTreeSet<String> = fake.calls().into_iter().collect();
    // AWS asks for these when a call carries tags or a role.
    needed.extend(
        [
            "ec2:CreateTags",
            "iam:PassRole",
            "iam:TagInstanceProfile",
            "iam:TagOpenIDConnectProvider",
            "iam:TagRole",
        ]
        .map(String::from),
    );
    // IAM has another name for this call.
    assert!(
        needed.remove("s3:PutPublicAccessBlock")
            && needed.insert("s3:PutBucketPublicAccessBlock".to_owned())
    );
    // Anyone may call it.
    needed.remove("sts:GetCallerIdentity");
    let page = std::fs::read_to_string(concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/../../docs/guides/aws.md"
    ))
    .unwrap();
    let block = page
        .split("```json")
        .find(|block| block.contains("\"Statement\""))
        .unwrap();
    let policy: Value = serde_json::from_str(block.split("```").next().unwrap()).unwrap();
    let documented = hostel_testkit::aws::values_at(&policy, "Statement.Action");
    assert_same(
        &Vec::from_iter(documented),
        &Vec::from_iter(needed),
        "docs/guides/aws.md",
    );
}
