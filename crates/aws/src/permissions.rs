//! What each of a cluster's roles may do. Changes are bound to resources with the cluster's tag wherever AWS can check it.

use serde_json::{Value, json};

use crate::roles::{self, Role};
use crate::session::Caller;
use crate::tags::{self, OWNED};

pub(crate) fn of_role(role: Role, infra_id: &str, caller: &Caller) -> Value {
    let Caller { account, partition } = caller;
    let key = tags::owner_key(infra_id);
    let anywhere =
        |actions: &[&str]| json!({"Effect": "Allow", "Action": actions, "Resource": "*"});
    let on = |actions: &[&str], kinds: &[&str]| {
        let arns: Vec<_> = kinds
            .iter()
            .map(|kind| format!("arn:{partition}:ec2:*:*:{kind}/*"))
            .collect();
        json!({"Effect": "Allow", "Action": actions, "Resource": arns})
    };
    let when = |mut statement: Value, condition: Value| {
        statement["Condition"] = condition;
        statement
    };
    let tagging_it = |statement| {
        when(
            statement,
            json!({"StringEquals": {format!("aws:RequestTag/{key}"): OWNED}}),
        )
    };
    let on_owned = |actions: &[&str]| {
        when(
            anywhere(actions),
            json!({"StringEquals": {format!("aws:ResourceTag/{key}"): OWNED}}),
        )
    };
    let tag_during = |actions: &[&str]| {
        when(
            anywhere(&["ec2:CreateTags"]),
            json!({"StringEquals": {"ec2:CreateAction": actions}}),
        )
    };
    let keys_through_ec2 = when(
        anywhere(&[
            "kms:CreateGrant",
            "kms:Decrypt",
            "kms:DescribeKey",
            "kms:GenerateDataKeyWithoutPlaintext",
            "kms:ReEncrypt*",
        ]),
        json!({"StringLike": {"kms:ViaService": "ec2.*.amazonaws.com*"}}),
    );
    let service_role = |service: &str| {
        when(
            anywhere(&["iam:CreateServiceLinkedRole"]),
            json!({"StringEquals": {"iam:AWSServiceName": service}}),
        )
    };
    document(match role {
        Role::NodePool => vec![
            anywhere(&[
                "ec2:DescribeImages",
                "ec2:DescribeInstanceTypes",
                "ec2:DescribeInstances",
                "ec2:DescribeSecurityGroups",
                "ec2:DescribeSubnets",
            ]),
            tagging_it(on(&["ec2:RunInstances"], &["instance"])),
            on(
                &["ec2:RunInstances"],
                &[
                    "capacity-reservation",
                    "image",
                    "network-interface",
                    "security-group",
                    "snapshot",
                    "spot-instances-request",
                    "subnet",
                    "volume",
                ],
            ),
            tag_during(&["RunInstances"]),
            on_owned(&[
                "ec2:CreateTags",
                "ec2:DeleteTags",
                "ec2:ModifyInstanceMetadataOptions",
                "ec2:TerminateInstances",
            ]),
            json!({
                "Effect": "Allow",
                "Action": ["iam:PassRole"],
                "Resource": format!("arn:{partition}:iam::{account}:role/{}", roles::worker_role(infra_id)),
            }),
            service_role("spot.amazonaws.com"),
            keys_through_ec2,
        ],
        Role::ControlPlaneOperator => vec![
            anywhere(&["ec2:DescribeSecurityGroups", "ec2:DescribeVpcs"]),
            tagging_it(on(&["ec2:CreateSecurityGroup"], &["security-group"])),
            on(&["ec2:CreateSecurityGroup"], &["vpc"]),
            tag_during(&["CreateSecurityGroup"]),
            on_owned(&[
                "ec2:AuthorizeSecurityGroupIngress",
                "ec2:CreateTags",
                "ec2:DeleteSecurityGroup",
                "ec2:DeleteTags",
                "ec2:RevokeSecurityGroupIngress",
            ]),
        ],
        Role::CloudController => vec![
            anywhere(&[
                "ec2:DescribeAccountAttributes",
                "ec2:DescribeAddresses",
                "ec2:DescribeAvailabilityZones",
                "ec2:DescribeInstanceTopology",
                "ec2:DescribeInstances",
                "ec2:DescribeInternetGateways",
                "ec2:DescribeNetworkInterfaces",
                "ec2:DescribeRegions",
                "ec2:DescribeRouteTables",
                "ec2:DescribeSecurityGroups",
                "ec2:DescribeSubnets",
                "ec2:DescribeVpcs",
                "elasticloadbalancing:Describe*",
            ]),
            tagging_it(anywhere(&[
                "ec2:CreateSecurityGroup",
                "elasticloadbalancing:CreateLoadBalancer",
                "elasticloadbalancing:CreateTargetGroup",
            ])),
            on(&["ec2:CreateSecurityGroup"], &["vpc"]),
            tag_during(&["CreateSecurityGroup"]),
            when(
                anywhere(&["elasticloadbalancing:AddTags"]),
                json!({"Null": {"elasticloadbalancing:CreateAction": "false"}}),
            ),
            on_owned(&[
                "ec2:AuthorizeSecurityGroupIngress",
                "ec2:CreateTags",
                "ec2:DeleteSecurityGroup",
                "ec2:RevokeSecurityGroupIngress",
                "elasticloadbalancing:*",
            ]),
            service_role("elasticloadbalancing.amazonaws.com"),
        ],
        Role::Storage => vec![
            anywhere(&[
                "ec2:DescribeAvailabilityZones",
                "ec2:DescribeInstances",
                "ec2:DescribeSnapshots",
                "ec2:DescribeTags",
                "ec2:DescribeVolumes",
                "ec2:DescribeVolumesModifications",
            ]),
            // The request's tag would also open the source, so each names only what it makes.
            tagging_it(on(&["ec2:CreateSnapshot"], &["snapshot"])),
            tagging_it(on(&["ec2:CreateVolume"], &["volume"])),
            tag_during(&["CreateSnapshot", "CreateVolume"]),
            on_owned(&[
                "ec2:AttachVolume",
                "ec2:CreateSnapshot",
                "ec2:CreateVolume",
                "ec2:DeleteSnapshot",
                "ec2:DeleteVolume",
                "ec2:DetachVolume",
                "ec2:ModifyVolume",
            ]),
            keys_through_ec2,
        ],
    })
}

pub(crate) fn of_workers() -> Value {
    document(vec![
        json!({"Effect": "Allow", "Action": ["ec2:DescribeInstances", "ec2:DescribeRegions"], "Resource": "*"}),
    ])
}

pub(crate) fn document(statements: Vec<Value>) -> Value {
    json!({"Version": "2012-10-17", "Statement": statements})
}
