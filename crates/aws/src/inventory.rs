//! Listing the EC2 resources that bear a cluster's tag.

use aws_sdk_ec2::types::Tag;

use crate::error::{Error, Result, call};
use crate::resource::{Found, Kind, State, Task};
use crate::session::Aws;
use crate::tags;

/// Leaves out what cannot be deleted by itself: a VPC's main route table and default group, an instance's root volume.
pub(crate) fn owned<'a>(aws: &'a Aws, infra_id: &'a str, kind: Kind) -> Task<'a, Vec<Found>> {
    Box::pin(list(aws, infra_id, kind))
}

pub(crate) fn named<'a>(
    aws: &'a Aws,
    infra_id: &'a str,
    kind: Kind,
    name: &'a str,
) -> Task<'a, Vec<Found>> {
    Box::pin(async move {
        let mut all = owned(aws, infra_id, kind).await?;
        all.retain(|found| found.name == name);
        Ok(all)
    })
}

pub(crate) async fn list(aws: &Aws, infra_id: &str, kind: Kind) -> Result<Vec<Found>> {
    let (ec2, filters) = (aws.ec2(), Some(vec![tags::owned_filter(infra_id)]));
    macro_rules! all {
        ($action:literal, $request:expr) => {
            call(
                $action,
                $request.into_paginator().items().send().try_collect(),
            )
            .await?
            .iter()
        };
    }
    // What is found here gets deleted, so the filter alone is not trusted.
    let found = |id: Option<&str>, tags: &[Tag]| {
        let mut tags = tags::from_ec2(tags);
        let id = id.filter(|_| {
            tags.get(&tags::owner_key(infra_id))
                .is_some_and(|value| value == tags::OWNED)
        })?;
        Some(Found::new(
            kind,
            id,
            tags.remove("Name").unwrap_or_default(),
        ))
    };
    Ok(match kind {
        Kind::Instance => all!(
            "DescribeInstances",
            ec2.describe_instances().set_filters(filters)
        )
        .flat_map(|reservation| reservation.instances())
        .filter_map(|it| {
            Some(Found {
                state: state(it.state().and_then(|state| state.name()), None),
                ..found(it.instance_id(), it.tags())?
            })
        })
        .collect(),
        Kind::VpcEndpoint => all!(
            "DescribeVpcEndpoints",
            ec2.describe_vpc_endpoints().set_filters(filters)
        )
        .filter_map(|it| {
            Some(Found {
                state: state(it.state(), None),
                links: it.route_table_ids().to_vec(),
                ..found(it.vpc_endpoint_id(), it.tags())?
            })
        })
        .collect(),
        Kind::NatGateway => all!(
            "DescribeNatGateways",
            ec2.describe_nat_gateways().set_filter(filters)
        )
        .filter_map(|it| {
            Some(Found {
                state: state(it.state(), it.failure_message()),
                ..found(it.nat_gateway_id(), it.tags())?
            })
        })
        .collect(),
        Kind::Volume => all!(
            "DescribeVolumes",
            ec2.describe_volumes().set_filters(filters)
        )
        .filter(|it| {
            !it.attachments()
                .iter()
                .any(|link| link.delete_on_termination() == Some(true))
        })
        .filter_map(|it| {
            Some(Found {
                state: state(it.state(), None),
                ..found(it.volume_id(), it.tags())?
            })
        })
        .collect(),
        Kind::NetworkInterface => all!(
            "DescribeNetworkInterfaces",
            ec2.describe_network_interfaces().set_filters(filters)
        )
        .filter_map(|it| found(it.network_interface_id(), it.tag_set()))
        .collect(),
        Kind::ElasticIp => {
            let answer = call(
                "DescribeAddresses",
                ec2.describe_addresses().set_filters(filters).send(),
            )
            .await?;
            (answer.addresses().iter())
                .filter_map(|it| {
                    Some(Found {
                        links: texts([it.association_id()]),
                        ..found(it.allocation_id(), it.tags())?
                    })
                })
                .collect()
        }
        Kind::InternetGateway => all!(
            "DescribeInternetGateways",
            ec2.describe_internet_gateways().set_filters(filters)
        )
        .filter_map(|it| {
            Some(Found {
                links: texts(it.attachments().iter().map(|link| link.vpc_id())),
                ..found(it.internet_gateway_id(), it.tags())?
            })
        })
        .collect(),
        Kind::SecurityGroup => all!(
            "DescribeSecurityGroups",
            ec2.describe_security_groups().set_filters(filters)
        )
        .filter(|it| it.group_name() != Some("default"))
        .filter_map(|it| {
            Some(Found {
                name: it.group_name.clone().unwrap_or_default(),
                ..found(it.group_id(), it.tags())?
            })
        })
        .collect(),
        Kind::RouteTable => all!(
            "DescribeRouteTables",
            ec2.describe_route_tables().set_filters(filters)
        )
        .filter(|it| {
            !it.associations()
                .iter()
                .any(|link| link.main() == Some(true))
        })
        .filter_map(|it| {
            let links = it
                .associations()
                .iter()
                .map(|link| link.route_table_association_id());
            Some(Found {
                links: texts(links),
                ..found(it.route_table_id(), it.tags())?
            })
        })
        .collect(),
        Kind::Subnet => all!(
            "DescribeSubnets",
            ec2.describe_subnets().set_filters(filters)
        )
        .filter_map(|it| {
            Some(Found {
                cidr: it.cidr_block.clone(),
                ..found(it.subnet_id(), it.tags())?
            })
        })
        .collect(),
        Kind::Vpc => all!("DescribeVpcs", ec2.describe_vpcs().set_filters(filters))
            .filter_map(|it| {
                Some(Found {
                    cidr: it.cidr_block.clone(),
                    ..found(it.vpc_id(), it.tags())?
                })
            })
            .collect(),
        Kind::DhcpOptions => all!(
            "DescribeDhcpOptions",
            ec2.describe_dhcp_options().set_filters(filters)
        )
        .filter_map(|it| found(it.dhcp_options_id(), it.tags()))
        .collect(),
        other => return Err(Error::invalid(format!("EC2 does not list a {other}"))),
    })
}

fn texts<'a>(items: impl IntoIterator<Item = Option<&'a str>>) -> Vec<String> {
    items.into_iter().flatten().map(str::to_owned).collect()
}

/// By its text, because EC2 spells an endpoint's states in lower case, and its model does not.
fn state(state: Option<&impl AsRef<str>>, failure: Option<&str>) -> State {
    match state.map(|state| state.as_ref().to_lowercase()).as_deref() {
        Some("pending") => State::Coming,
        Some("deleting" | "shutting-down") => State::Going,
        Some(end @ ("deleted" | "terminated")) => State::Ended(end.to_owned()),
        Some(end @ "failed") => State::Ended(failure.unwrap_or(end).to_owned()),
        _ => State::Ready,
    }
}
