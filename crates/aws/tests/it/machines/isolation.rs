//! What the administrator of a hosted cluster can do in the account.

use aws_sdk_sts::config::{BehaviorVersion, Region};
use hostel_aws::roles::Role;
use hostel_testkit::aws::{ACCOUNT_ID, REGION};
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
    let tagged = || {
        [(
            "aws:RequestTag/kubernetes.io/cluster/demo".to_owned(),
            "owned".to_owned(),
        )]
        .into()
    };
    let all = ACTIONS
        .split_whitespace()
        .flat_map(|action| KINDS.split(' ').map(move |kind| (action, kind)));
    let allowed =
        Vec::from_iter(all.filter(|(action, kind)| {
            account.permits(&role, &format!("ec2:{action}"), kind, tagged())
        }));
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
