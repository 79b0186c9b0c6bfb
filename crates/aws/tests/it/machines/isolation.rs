//! What the administrator of a hosted cluster can do in the account.

use aws_sdk_sts::config::{BehaviorVersion, Region};
use hostel_aws::roles::Role;
use hostel_aws::tags::{INFRA_ID, owned};
use hostel_testkit::aws::{ACCOUNT_ID, Need, REGION};
use k8s_openapi::api::{authentication::v1::TokenRequest, core::v1::ServiceAccount};

use super::*;

/// Those of every role of hostel's that change something, and others that lead to data.
const ACTIONS: &str = "AttachVolume AuthorizeSecurityGroupIngress CopySnapshot CreateImage CreateSecurityGroup CreateSnapshot CreateSnapshots \
    CreateTags CreateVolume DeleteSecurityGroup DeleteSnapshot DeleteTags DeleteVolume DescribeInstanceAttribute DetachVolume GetConsoleOutput \
    ModifyInstanceAttribute ModifyInstanceMetadataOptions ModifySnapshotAttribute ModifyVolume RevokeSecurityGroupIngress RunInstances TerminateInstances";
const KINDS: &str = "image instance network-interface security-group snapshot subnet volume vpc";

/// The roles that one of the tokens opens which the hosted API server issues for the accounts that any role has ever trusted.
async fn opened_by_accounts(rig: &Rig) -> Vec<Role> {
    let config = aws_sdk_sts::Config::builder()
        .behavior_version(BehaviorVersion::latest())
        .region(Region::new(REGION));
    let sts = aws_sdk_sts::Client::from_conf(config.endpoint_url(rig.fake.endpoint()).build());
    let accounts = kube::Api::<ServiceAccount>::namespaced(rig.server.client(), "kube-system");
    let request: TokenRequest =
        serde_json::from_value(json!({"spec": {"audiences": ["sts.amazonaws.com"]}})).unwrap();
    let mut opened = Vec::new();
    for subject in Role::ALL.map(Role::account_subject) {
        let name = subject.rsplit(':').next().unwrap();
        rig.apply(json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"namespace": "kube-system", "name": name}})).await;
        let token = accounts
            .create_token_request(name, &Default::default(), &request)
            .await
            .unwrap()
            .status
            .unwrap()
            .token;
        for role in Role::ALL {
            let arn = format!("arn:aws:iam::{ACCOUNT_ID}:role/{}", role.name("demo"));
            let exchange = sts
                .assume_role_with_web_identity()
                .role_arn(arn)
                .role_session_name("a")
                .web_identity_token(&token);
            opened.extend(exchange.send().await.ok().map(|_| role));
        }
    }
    opened
}

pub async fn an_administrator_reaches_only_the_clusters_volumes(rig: &Rig) {
    rig.condition("demo", "AWSRolesIsolated", "True", "").await;
    assert_eq!(opened_by_accounts(rig).await, [Role::Storage]);
    let (account, role) = (rig.fake.account(), Role::Storage.name("demo"));
    // The request may carry the cluster's tag, but the resource is another's.
    let theirs = |action, kind| {
        ec2(action, kind)
            .requesting(&owned("demo"))
            .on_resource_with(&owned("other"))
    };
    let all = ACTIONS
        .split_whitespace()
        .flat_map(|action| KINDS.split(' ').map(move |kind| (action, kind)));
    let allowed = Vec::from_iter(
        all.filter(|(action, kind)| account.permits(&role, &theirs(*action, *kind))),
    );
    assert_eq!(
        allowed,
        [("CreateSnapshot", "snapshot"), ("CreateVolume", "volume")],
        "only what the call itself makes"
    );
}

pub async fn older_roles_work_and_say_what_they_expose(rig: &Rig) {
    let encoded = |subject: String| subject.replace(':', "%3A");
    let trust = async |from: fn(Role) -> String, to: fn(Role) -> String, poke: &str| {
        for role in Role::ALL {
            let mut account = rig.fake.account();
            let held = account
                .all_mut("role")
                .find(|it| it.id == role.name("demo"))
                .unwrap();
            let text = held
                .text("AssumeRolePolicyDocument")
                .replace(&encoded(from(role)), &encoded(to(role)));
            held.fields["AssumeRolePolicyDocument"] = json!(text);
        }
        // Any edit of the cluster has it looked at before its ten minutes are over.
        rig.api
            .patch(
                &rig.cluster("demo").await.unwrap(),
                json!({"spec": {"pausedUntil": poke}}),
            )
            .await
            .unwrap();
        eventually("the cloud controller's token to follow", || async {
            let secret = rig
                .api
                .get::<Secret>(PLANE, keys::CLOUD_CONTROLLER_TOKEN_SECRET)
                .await
                .unwrap()?;
            (secret.annotations()["hostel.dev/subject"] == to(Role::CloudController)).then_some(())
        })
        .await;
    };
    trust(Role::subject, Role::account_subject, "2001-01-01T00:00:00Z").await;
    rig.condition(
        "demo",
        "AWSRolesIsolated",
        "False",
        "from any image or snapshot",
    )
    .await;
    assert_eq!(opened_by_accounts(rig).await, Role::ALL);
    trust(Role::account_subject, Role::subject, "2002-01-01T00:00:00Z").await;
    rig.condition("demo", "AWSRolesIsolated", "True", "").await;
}

fn ec2(action: &str, kind: &str) -> Need {
    Need::new(
        &format!("ec2:{action}"),
        format!("arn:aws:ec2:{REGION}:{ACCOUNT_ID}:{kind}/any"),
    )
}

/// What the service controller of cloud-provider-aws calls in `pkg/providers/v1`, from v1.33.4 to v1.36.1.
/// Only its route and tagging controllers, which do not run, make other calls.
const READS: &str = "ec2:DescribeAvailabilityZones ec2:DescribeInstanceTopology ec2:DescribeInstances ec2:DescribeNetworkInterfaces \
    ec2:DescribeRouteTables ec2:DescribeSecurityGroups ec2:DescribeSubnets ec2:DescribeVpcs DescribeListeners DescribeLoadBalancerAttributes \
    DescribeLoadBalancerPolicies DescribeLoadBalancers DescribeTargetGroupAttributes DescribeTargetGroups DescribeTargetHealth";
const CHANGES: &str = "ec2:AuthorizeSecurityGroupIngress ec2:CreateTags ec2:DeleteSecurityGroup ec2:RevokeSecurityGroupIngress AddTags \
    ApplySecurityGroupsToLoadBalancer AttachLoadBalancerToSubnets ConfigureHealthCheck CreateListener CreateLoadBalancerListeners \
    CreateLoadBalancerPolicy DeleteListener DeleteLoadBalancer DeleteLoadBalancerListeners DeleteTargetGroup DeregisterInstancesFromLoadBalancer \
    DeregisterTargets DetachLoadBalancerFromSubnets ModifyListener ModifyLoadBalancerAttributes ModifyTargetGroup ModifyTargetGroupAttributes \
    RegisterInstancesWithLoadBalancer RegisterTargets SetLoadBalancerPoliciesForBackendServer SetLoadBalancerPoliciesOfListener";
const CREATIONS: &str = "ec2:CreateSecurityGroup CreateLoadBalancer CreateTargetGroup";

pub fn the_cloud_controller_may_make_its_calls_in_the_cluster_alone(rig: &Rig) {
    let (own_subnet, other_subnet) = (rig.subnet_of(&rig.vpc), rig.subnet_of("vpc-other"));
    let account = rig.fake.account();
    let may = |need: Need| account.permits(&Role::CloudController.name("demo"), &need);
    let call = |name: &str| match name.strip_prefix("ec2:") {
        Some(action) => ec2(action, "security-group"),
        None => Need::new(
            &format!("elasticloadbalancing:{name}"),
            "arn:aws:elasticloadbalancing:any",
        ),
    };
    for name in READS.split_whitespace() {
        assert!(may(call(name)), "{name}");
    }
    for name in CHANGES.split_whitespace() {
        assert_eq!(
            ["demo", "other"].map(|it| may(call(name).on_resource_with(&owned(it)))),
            [true, false],
            "{name}"
        );
    }
    for name in CREATIONS.split_whitespace() {
        assert_eq!(
            ["demo", "other"].map(|it| may(call(name).requesting(&owned(it)))),
            [true, false],
            "{name}"
        );
    }
    assert!(may(call("AddTags")
        .requesting(&owned("demo"))
        .with("elasticloadbalancing:CreateAction", "CreateListener")));
    for name in ["CreateLoadBalancer", "AttachLoadBalancerToSubnets"] {
        let at_home = call(name)
            .requesting(&owned("demo"))
            .on_resource_with(&owned("demo"))
            .with("elasticloadbalancing:Subnet", &own_subnet);
        assert!(
            may(at_home.clone())
                && !may(at_home.with("elasticloadbalancing:Subnet", &other_subnet)),
            "{name}"
        );
    }
    let group_in = |vpc: &str| {
        Need::new(
            "ec2:CreateSecurityGroup",
            format!("arn:aws:ec2:{REGION}:{ACCOUNT_ID}:vpc/{vpc}"),
        )
        .requesting(&owned("demo"))
    };
    assert!(may(group_in(&rig.vpc)) && !may(group_in("vpc-other")));
}

pub fn no_role_can_disown_or_borrow(rig: &Rig) {
    let account = rig.fake.account();
    let shared = [("kubernetes.io/cluster/demo".to_owned(), "shared".to_owned())].into();
    for role in Role::ALL.map(|it| it.name("demo")) {
        for kind in KINDS.split(' ') {
            let own = |action| ec2(action, kind).on_resource_with(&owned("demo"));
            let removal = Need::new("elasticloadbalancing:RemoveTags", "any")
                .on_resource_with(&owned("demo"));
            for need in [
                own("DeleteTags"),
                own("DeleteTags").requesting(&owned("demo")),
                own("CreateTags").requesting(&shared),
                removal,
            ] {
                assert!(!account.permits(&role, &need), "{role}: {need:?}");
            }
        }
    }
    let group = || {
        ec2("RunInstances", "security-group").with(
            "ec2:Vpc",
            format!("arn:aws:ec2:{REGION}:{ACCOUNT_ID}:vpc/{}", rig.vpc),
        )
    };
    let neighbours = group().on_resource_with(&[(INFRA_ID.to_owned(), "other".to_owned())].into());
    assert_eq!(
        [group(), neighbours].map(|it| account.permits(&Role::NodePool.name("demo"), &it)),
        [true, false]
    );
    assert!(
        !account
            .all("role-policy")
            .any(|it| it.has("RoleName", "demo-worker-role"))
    );
}
