//! Finding the network that a cluster's roles are held to.

use futures::future::join_all;

use crate::error::{Error, Result, call};
use crate::inventory;
use crate::resource::Kind;
use crate::session::Aws;
use crate::tags;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Network {
    pub vpc: String,
    /// Sorted, so that a rerun writes the same policy.
    pub subnets: Vec<String>,
}

impl Network {
    /// `vpc`, or else the one that the cluster has. IAM is global, so the region may not be the cluster's.
    pub async fn find(aws: &Aws, infra_id: &str, vpc: Option<&str>) -> Result<Option<Self>> {
        let (aws, vpc) = match vpc {
            Some(vpc) => (aws.clone(), vpc.to_owned()),
            None => match locate(aws, infra_id).await? {
                Some(found) => found,
                None => return Ok(None),
            },
        };
        let request = aws
            .ec2()
            .describe_subnets()
            .filters(tags::filter("vpc-id", [&vpc]));
        let found = call(
            "DescribeSubnets",
            request.into_paginator().items().send().try_collect(),
        )
        .await?;
        let mut subnets = Vec::from_iter(found.into_iter().filter_map(|it| it.subnet_id));
        subnets.sort();
        if subnets.is_empty() {
            return Err(Error::invalid(format!(
                "{vpc} has no subnet in {}; check --vpc-id and --region, or finish the network first",
                aws.region()
            )));
        }
        Ok(Some(Self { vpc, subnets }))
    }
}

/// The cluster's VPC, and a session in its region. Other regions are asked only if this one has none.
pub(crate) async fn locate(aws: &Aws, infra_id: &str) -> Result<Option<(Aws, String)>> {
    if let Some(vpc) = vpc_of(aws, infra_id).await? {
        return Ok(Some((aws.clone(), vpc)));
    }
    // Organisations commonly forbid most regions, so a refusal counts as nothing there.
    let regions = call("DescribeRegions", aws.ec2().describe_regions().send()).await;
    let names = regions
        .into_iter()
        .flat_map(|it| it.regions.unwrap_or_default())
        .filter_map(|it| it.region_name);
    let searches = names.filter(|it| it != aws.region()).map(async |region| {
        let there = aws.in_region(&region);
        vpc_of(&there, infra_id).await.ok()?.map(|vpc| (there, vpc))
    });
    Ok(join_all(searches).await.into_iter().flatten().next())
}

/// A borrowed VPC is known by the cluster's security groups in it.
async fn vpc_of(aws: &Aws, infra_id: &str) -> Result<Option<String>> {
    if let Some(own) = inventory::owned(aws, infra_id, Kind::Vpc).await?.pop() {
        return Ok(Some(own.id));
    }
    let request = (aws.ec2().describe_security_groups())
        .filters(tags::owned_filter(infra_id))
        .filters(tags::filter(
            "group-name",
            [crate::roles::default_group(infra_id)],
        ));
    let groups = call(
        "DescribeSecurityGroups",
        request.into_paginator().items().send().try_collect(),
    )
    .await?;
    Ok(groups.into_iter().find_map(|it| it.vpc_id))
}
