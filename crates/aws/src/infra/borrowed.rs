//! Checking a network that exists against its description, without changing it.

use aws_sdk_ec2::types::{Subnet, VpcCidrBlockStateCode};
use ipnet::Ipv4Net;

use super::description::{Description, Zone};
use super::routes::dns_settings_off;
use crate::error::{Class, Error, Result, call, unless};
use crate::resource::Task;
use crate::session::Aws;

impl Description {
    /// Names every problem at once.
    pub fn verify<'a>(&'a self, aws: &'a Aws) -> Task<'a, ()> {
        Box::pin(async move {
            match self.problems(aws).await?.as_slice() {
                [] => Ok(()),
                problems => Err(Error::invalid(format!(
                    "the network cannot be used: {}",
                    problems.join("; ")
                ))),
            }
        })
    }

    async fn problems(&self, aws: &Aws) -> Result<Vec<String>> {
        let (ec2, vpc_id) = (aws.ec2(), &self.vpc_id);
        let answer = unless(
            Class::Gone,
            call("DescribeVpcs", ec2.describe_vpcs().vpc_ids(vpc_id).send()).await,
        )?;
        let Some(vpc) = answer.and_then(|answer| answer.vpcs?.pop()) else {
            return Ok(vec![format!(
                "this account has no VPC {vpc_id} in {}",
                aws.region()
            )]);
        };
        let mut problems = Vec::new();
        let blocks: Vec<_> = (vpc.cidr_block_association_set().iter())
            .filter(|block| {
                block.cidr_block_state().and_then(|state| state.state())
                    == Some(&VpcCidrBlockStateCode::Associated)
            })
            .filter_map(|block| block.cidr_block())
            .collect();
        if !blocks.iter().any(|block| holds(block, &self.machine_cidr)) {
            problems.push(format!(
                "the machines' range {} is not in {vpc_id}, which has {}",
                self.machine_cidr,
                blocks.join(", ")
            ));
        }
        for name in dns_settings_off(aws, vpc_id).await? {
            problems.push(format!("{vpc_id} has {name} off; turn it on"));
        }
        for zone in &self.zones {
            let answer = unless(
                Class::Gone,
                call(
                    "DescribeSubnets",
                    ec2.describe_subnets().subnet_ids(&zone.subnet_id).send(),
                )
                .await,
            )?;
            let subnet = answer.and_then(|answer| answer.subnets?.pop());
            problems.extend(
                self.problem_of(zone, subnet)
                    .map(|problem| format!("{} {problem}", zone.subnet_id)),
            );
        }
        if let Some(id) = &self.security_group_id {
            let answer = unless(
                Class::Gone,
                call(
                    "DescribeSecurityGroups",
                    ec2.describe_security_groups().group_ids(id).send(),
                )
                .await,
            )?;
            if answer
                .and_then(|answer| answer.security_groups?.pop()?.vpc_id)
                .as_ref()
                != Some(vpc_id)
            {
                problems.push(format!("{vpc_id} has no security group {id}"));
            }
        }
        Ok(problems)
    }

    fn problem_of(&self, zone: &Zone, subnet: Option<Subnet>) -> Option<String> {
        let Some(subnet) = subnet.filter(|subnet| subnet.vpc_id() == Some(&self.vpc_id)) else {
            return Some(format!("is not a subnet of {}", self.vpc_id));
        };
        let (actual_zone, cidr) = (
            subnet.availability_zone().unwrap_or_default(),
            subnet.cidr_block().unwrap_or("no IPv4 range"),
        );
        if actual_zone != zone.name {
            Some(format!("is in {actual_zone}, not in {}", zone.name))
        } else if !holds(&self.machine_cidr, cidr) {
            Some(format!(
                "has {cidr}, which is outside the machines' range {}",
                self.machine_cidr
            ))
        } else {
            (subnet.available_ip_address_count() == Some(0))
                .then(|| "has no free address".to_owned())
        }
    }
}

fn holds(outer: &str, inner: &str) -> bool {
    matches!((outer.parse::<Ipv4Net>(), inner.parse::<Ipv4Net>()), (Ok(outer), Ok(inner)) if outer.contains(&inner))
}
