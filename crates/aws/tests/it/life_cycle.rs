//! Creating and destroying against the strict imitation.

use std::collections::BTreeSet;
use std::time::Duration;

use hostel_aws::destroy::Destruction;
use hostel_aws::iam::IssuerSource;
use hostel_aws::{Class, Entry, Kind, iam, infra, tags};
use hostel_testkit::aws::{Account, FakeAws, Resource, Tags};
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

fn kinds(entries: &[Entry]) -> Vec<Kind> {
    entries.iter().map(|entry| entry.kind).collect()
}

fn writes(fake: &FakeAws) -> Vec<String> {
    fake.take_calls()
        .into_iter()
        .filter(|call| is_write(call))
        .collect()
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
                base_domain: "example.org".into(),
                ..new()
            },
            "no public hosted zone example.org",
        ),
        (
            infra::Request {
                base_domain: "dev.example.com".into(),
                ..new()
            },
            "no public hosted zone",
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
    let intact = roles(&fake.account());
    fake.account()
        .all_mut("natgateway")
        .for_each(|nat| nat.fields["state"] = json!("failed"));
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
    // Anyone may call it.
    needed.remove("sts:GetCallerIdentity");
    let page =
        std::fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/aws.md")).unwrap();
    let block = page
        .split("```json")
        .find(|block| block.contains("\"Statement\""))
        .unwrap();
    let policy: Value = serde_json::from_str(block.split("```").next().unwrap()).unwrap();
    let documented = hostel_testkit::aws::values_at(&policy, "Statement.Action");
    assert_same(
        &Vec::from_iter(documented),
        &Vec::from_iter(needed),
        "docs/aws.md",
    );
}
