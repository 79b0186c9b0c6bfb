//! What each of a cluster's roles may do. Changes are bound to the cluster's network, and to resources with its tag.

use serde_json::{Value, json};

use crate::iam::Network;
use crate::roles::{self, Role};
use crate::session::Caller;
use crate::tags::{self, OWNED};

/// Whose policy is written.
pub(crate) struct Scope<'a> {
    pub infra_id: &'a str,
    pub caller: &'a Caller,
    /// Without one, a role makes nothing that lies in a network.
    pub network: Option<&'a Network>,
}

/// `actions` are separated by spaces.
fn anywhere(service: &str, actions: &str) -> Value {
    let actions = Vec::from_iter(
        actions
            .split_whitespace()
            .map(|it| format!("{service}:{it}")),
    );
    json!({"Effect": "Allow", "Action": actions, "Resource": "*"})
}

fn when(mut statement: Value, operator: &str, key: &str, value: impl Into<Value>) -> Value {
    statement["Condition"][operator][key] = value.into();
    statement
}

fn denied(mut statement: Value) -> Value {
    statement["Effect"] = "Deny".into();
    statement
}

fn tag_during(actions: &[&str]) -> Value {
    when(
        anywhere("ec2", "CreateTags"),
        "StringEquals",
        "ec2:CreateAction",
        actions,
    )
}

fn service_role(service: &str) -> Value {
    when(
        anywhere("iam", "CreateServiceLinkedRole"),
        "StringEquals",
        "iam:AWSServiceName",
        service,
    )
}

fn keys_through_ec2() -> Value {
    let uses = anywhere(
        "kms",
        "CreateGrant Decrypt DescribeKey GenerateDataKeyWithoutPlaintext ReEncrypt*",
    );
    when(uses, "StringLike", "kms:ViaService", "ec2.*.amazonaws.com*")
}

const ELB: &str = "elasticloadbalancing";

impl Scope<'_> {
    pub fn policy(&self, role: Role) -> Value {
        let (mut statements, in_network) = match role {
            Role::NodePool => (
                self.node_pool(),
                self.network.map(|it| self.launching_in(it)),
            ),
            Role::ControlPlaneOperator => (
                self.control_plane_operator(),
                self.network.map(|it| vec![self.groups_in(it)]),
            ),
            Role::CloudController => (
                self.cloud_controller(),
                self.network.map(|it| self.balancing_in(it)),
            ),
            Role::Storage => (self.storage(), None),
        };
        statements.extend(in_network.into_iter().flatten());
        statements.extend(self.keeping_the_owner_tag());
        document(statements)
    }

    fn on(&self, actions: &str, kinds: &str) -> Value {
        let mut statement = anywhere("ec2", actions);
        statement["Resource"] = kinds
            .split(' ')
            .map(|kind| self.ec2_arn(kind, "*"))
            .collect();
        statement
    }

    /// In any account, since a shared VPC is another's.
    fn ec2_arn(&self, kind: &str, id: &str) -> String {
        format!("arn:{}:ec2:*:*:{kind}/{id}", self.caller.partition)
    }

    fn iam_arn(&self, kind: &str, name: &str) -> String {
        format!(
            "arn:{}:iam::{}:{kind}/{name}",
            self.caller.partition, self.caller.account
        )
    }

    fn owner_tag(&self, source: &str) -> String {
        format!("aws:{source}/{}", tags::owner_key(self.infra_id))
    }

    fn tagging_it(&self, statement: Value) -> Value {
        when(
            statement,
            "StringEquals",
            &self.owner_tag("RequestTag"),
            OWNED,
        )
    }

    fn if_owned(&self, statement: Value) -> Value {
        when(
            statement,
            "StringEquals",
            &self.owner_tag("ResourceTag"),
            OWNED,
        )
    }

    /// What has lost the tag is out of every role's reach, and `destroy` would leave it.
    fn keeping_the_owner_tag(&self) -> [Value; 3] {
        let (removal, written) = (
            || denied(anywhere("ec2", "DeleteTags")),
            self.owner_tag("RequestTag"),
        );
        let overwriting = when(
            denied(anywhere("ec2", "CreateTags")),
            "Null",
            &written,
            "false",
        );
        [
            when(
                removal(),
                "ForAnyValue:StringEquals",
                "aws:TagKeys",
                tags::owner_key(self.infra_id),
            ),
            // A call that names no key removes them all.
            when(removal(), "Null", "aws:TagKeys", "true"),
            when(overwriting, "StringNotEquals", &written, OWNED),
        ]
    }

    fn node_pool(&self) -> Vec<Value> {
        let mut passing = anywhere("iam", "PassRole");
        passing["Resource"] = self
            .iam_arn("role", &roles::worker_role(self.infra_id))
            .into();
        let profile = self.iam_arn("instance-profile", &roles::worker_profile(self.infra_id));
        vec![
            anywhere(
                "ec2",
                "DescribeImages DescribeInstanceTypes DescribeInstances DescribeSecurityGroups DescribeSubnets",
            ),
            self.if_owned(anywhere(
                "ec2",
                "CreateTags DeleteTags ModifyInstanceMetadataOptions TerminateInstances",
            )),
            // An instance that has lost its tags is still known by its profile.
            when(
                self.on("CreateTags TerminateInstances", "instance"),
                "ArnEquals",
                "ec2:InstanceProfile",
                profile,
            ),
            passing,
            service_role("spot.amazonaws.com"),
            keys_through_ec2(),
        ]
    }

    fn launching_in(&self, network: &Network) -> Vec<Value> {
        let in_vpc = |kinds| {
            when(
                self.on("RunInstances", kinds),
                "ArnLike",
                "ec2:Vpc",
                self.ec2_arn("vpc", &network.vpc),
            )
        };
        let cluster = format!("aws:ResourceTag/{}", tags::INFRA_ID);
        vec![
            self.tagging_it(self.on("RunInstances", "instance volume")),
            self.on(
                "RunInstances",
                "capacity-reservation image snapshot spot-instances-request",
            ),
            in_vpc("network-interface subnet"),
            // The user's own groups have no such tag. Those of other clusters in a shared VPC have.
            when(
                in_vpc("security-group"),
                "StringEqualsIfExists",
                &cluster,
                self.infra_id,
            ),
            tag_during(&["RunInstances"]),
        ]
    }

    fn control_plane_operator(&self) -> Vec<Value> {
        vec![
            anywhere("ec2", "DescribeSecurityGroups DescribeVpcs"),
            self.tagging_it(self.on("CreateSecurityGroup", "security-group")),
            tag_during(&["CreateSecurityGroup"]),
            self.if_owned(self.on("AuthorizeSecurityGroupIngress CreateTags DeleteSecurityGroup DeleteTags RevokeSecurityGroupIngress", "security-group")),
        ]
    }

    fn groups_in(&self, network: &Network) -> Value {
        let mut statement = anywhere("ec2", "CreateSecurityGroup");
        statement["Resource"] = self.ec2_arn("vpc", &network.vpc).into();
        statement
    }

    fn cloud_controller(&self) -> Vec<Value> {
        let changes = "AddTags ApplySecurityGroupsToLoadBalancer ConfigureHealthCheck CreateListener CreateLoadBalancerListeners \
            CreateLoadBalancerPolicy Delete* Deregister* DetachLoadBalancerFromSubnets Modify* Register* SetLoadBalancerPolicies*";
        vec![
            // Elastic Load Balancing makes some of these calls in its caller's name.
            anywhere("ec2", "DescribeAccountAttributes DescribeAddresses DescribeAvailabilityZones DescribeInstanceTopology DescribeInstances \
                DescribeInternetGateways DescribeNetworkInterfaces DescribeRouteTables DescribeSecurityGroups DescribeSubnets DescribeVpcs"),
            anywhere(ELB, "Describe*"),
            self.tagging_it(self.on("CreateSecurityGroup", "security-group")),
            tag_during(&["CreateSecurityGroup"]),
            self.if_owned(self.on("AuthorizeSecurityGroupIngress CreateTags DeleteSecurityGroup RevokeSecurityGroupIngress", "security-group")),
            self.tagging_it(anywhere(ELB, "CreateTargetGroup")),
            when(anywhere(ELB, "AddTags"), "Null", "elasticloadbalancing:CreateAction", "false"),
            self.if_owned(anywhere(ELB, changes)),
            service_role("elasticloadbalancing.amazonaws.com"),
        ]
    }

    /// A Service's annotations choose its subnets, and this API has no condition on their VPC.
    fn balancing_in(&self, network: &Network) -> Vec<Value> {
        let placing = denied(anywhere(
            ELB,
            "AttachLoadBalancerToSubnets CreateLoadBalancer",
        ));
        vec![
            self.groups_in(network),
            self.tagging_it(anywhere(ELB, "CreateLoadBalancer")),
            self.if_owned(anywhere(ELB, "AttachLoadBalancerToSubnets")),
            when(
                placing,
                "ForAnyValue:StringNotEquals",
                "elasticloadbalancing:Subnet",
                network.subnets.clone(),
            ),
        ]
    }

    fn storage(&self) -> Vec<Value> {
        vec![
            anywhere("ec2", "DescribeAvailabilityZones DescribeInstanceTypes DescribeInstances DescribeSnapshots DescribeVolumes DescribeVolumesModifications"),
            // The request's tag would also open the source, so each names only what it makes.
            self.tagging_it(self.on("CreateSnapshot", "snapshot")),
            self.tagging_it(self.on("CreateVolume", "volume")),
            tag_during(&["CreateSnapshot", "CreateVolume"]),
            self.if_owned(anywhere("ec2", "AttachVolume CreateSnapshot CreateVolume DeleteSnapshot DeleteVolume DetachVolume ModifyVolume")),
            keys_through_ec2(),
        ]
    }
}

/// For workers that pull images from ECR.
pub(crate) fn ecr_pull() -> Value {
    document(vec![anywhere(
        "ecr",
        "BatchCheckLayerAvailability BatchGetImage GetAuthorizationToken GetDownloadUrlForLayer",
    )])
}

pub(crate) fn document(statements: Vec<Value>) -> Value {
    json!({"Version": "2012-10-17", "Statement": statements})
}
