//! The security group that all of a cluster's machines are in.

use aws_sdk_ec2::types::{IpPermission, IpRange, ResourceType, SecurityGroup, UserIdGroupPair};
use hostel_api::hosted_cluster::HostedCluster;
use ipnet::Ipv4Net;

use super::accounts::{infra_id, options, vpc};
use super::retag;
use crate::error::{Class, Result, call, required, unless};
use crate::session::Aws;
use crate::tags::{self, filter};

const EVERY_PROTOCOL: &str = "-1";

fn name(cluster: &HostedCluster) -> Result<String> {
    infra_id(cluster).map(crate::roles::default_group)
}

async fn find(aws: &Aws, cluster: &HostedCluster) -> Result<Option<SecurityGroup>> {
    let request = (aws.ec2().describe_security_groups())
        .filters(filter("vpc-id", [vpc(cluster)?]))
        .filters(filter("group-name", [name(cluster)?]))
        .filters(tags::owned_filter(infra_id(cluster)?));
    let found = call(
        "DescribeSecurityGroups",
        request.into_paginator().items().send().try_collect(),
    );
    Ok(found.await?.pop())
}

/// Returns the group's ID. Rules are only added: load balancers and users add their own.
pub(super) async fn ensure(aws: &Aws, cluster: &HostedCluster) -> Result<String> {
    let users = options(cluster)
        .into_iter()
        .flat_map(|options| &options.resource_tags);
    let mut users: tags::Tags = users
        .map(|tag| (tag.key.clone(), tag.value.clone()))
        .collect();
    users.entry("Name".to_owned()).or_insert(name(cluster)?);
    let mut own = tags::owned(infra_id(cluster)?);
    own.insert(tags::INFRA_ID.to_owned(), infra_id(cluster)?.to_owned());
    let wanted = retag::wanted(users, own);

    let (id, rules) = match find(aws, cluster).await? {
        Some(group) => {
            let id = required(group.group_id.clone(), "group ID")?;
            retag::update(aws, vec![id.clone()], group.tags(), &wanted).await?;
            (id, group.ip_permissions.unwrap_or_default())
        }
        None => {
            let request = (aws.ec2().create_security_group())
                .vpc_id(vpc(cluster)?)
                .group_name(name(cluster)?)
                .description("The nodes of a hostel cluster")
                .tag_specifications(tags::specification(ResourceType::SecurityGroup, &wanted));
            let made = call("CreateSecurityGroup", request.send()).await?;
            (required(made.group_id, "group ID")?, Vec::new())
        }
    };
    for rule in ingress(&id, cluster) {
        if !rules.iter().any(|existing| covers(existing, &rule)) {
            let request = aws
                .ec2()
                .authorize_security_group_ingress()
                .group_id(&id)
                .ip_permissions(rule);
            let added =
                aws.once_known(|| call("AuthorizeSecurityGroupIngress", request.clone().send()));
            unless(Class::Exists, added.await)?;
        }
    }
    Ok(id)
}

/// Everything between nodes, whichever network plug-in they run; ping and SSH from the VPC.
fn ingress(id: &str, cluster: &HostedCluster) -> Vec<IpPermission> {
    let nodes = UserIdGroupPair::builder().group_id(id).build();
    let mut rules = vec![
        IpPermission::builder()
            .ip_protocol(EVERY_PROTOCOL)
            .user_id_group_pairs(nodes)
            .build(),
    ];
    let networks = cluster
        .spec
        .networking
        .iter()
        .flat_map(|networking| &networking.machine_network);
    for network in networks.filter_map(|network| network.cidr.parse::<Ipv4Net>().ok()) {
        let range = IpRange::builder()
            .cidr_ip(network.trunc().to_string())
            .build();
        rules.extend([("icmp", -1), ("tcp", 22)].map(|(protocol, port)| {
            let rule = IpPermission::builder()
                .ip_protocol(protocol)
                .from_port(port)
                .to_port(port);
            rule.ip_ranges(range.clone()).build()
        }));
    }
    rules
}

/// EC2 reports the sources of one protocol and port range together.
fn covers(existing: &IpPermission, wanted: &IpPermission) -> bool {
    let traffic = |rule: &IpPermission| (rule.ip_protocol.clone(), rule.from_port, rule.to_port);
    let sources = |rule: &IpPermission| -> Vec<Option<String>> {
        let groups = rule
            .user_id_group_pairs()
            .iter()
            .map(|pair| pair.group_id.clone());
        groups
            .chain(rule.ip_ranges().iter().map(|range| range.cidr_ip.clone()))
            .collect()
    };
    traffic(existing) == traffic(wanted)
        && sources(wanted)
            .iter()
            .all(|source| sources(existing).contains(source))
}

pub(super) async fn delete(aws: &Aws, cluster: &HostedCluster) -> Result<()> {
    if let Some(group) = find(aws, cluster).await? {
        let request = aws
            .ec2()
            .delete_security_group()
            .set_group_id(group.group_id);
        unless(
            Class::Gone,
            call("DeleteSecurityGroup", request.send()).await,
        )?;
    }
    Ok(())
}
