//! The load balancers and target groups that a cluster's Services made. Their APIs cannot filter by tag.

use crate::error::{Result, call};
use crate::resource::{Found, Kind};
use crate::session::Aws;
use crate::tags::{self, OWNED};

/// The most resources in one DescribeTags.
const BATCH: usize = 20;

pub(crate) async fn owned(aws: &Aws, infra_id: &str, kind: Kind) -> Result<Vec<Found>> {
    // DescribeTags fails if one of a batch has gone since it was listed.
    aws.once_known(|| Box::pin(list_owned(aws, infra_id, kind)))
        .await
}

pub(crate) async fn remove(aws: &Aws, Found { kind, id, .. }: &Found) -> Result<()> {
    match kind {
        Kind::ClassicLoadBalancer => call(
            "DeleteLoadBalancer",
            aws.elb()
                .delete_load_balancer()
                .load_balancer_name(id)
                .send(),
        )
        .await
        .map(drop),
        Kind::LoadBalancer => call(
            "DeleteLoadBalancer",
            aws.elb_v2()
                .delete_load_balancer()
                .load_balancer_arn(id)
                .send(),
        )
        .await
        .map(drop),
        _ => call(
            "DeleteTargetGroup",
            aws.elb_v2()
                .delete_target_group()
                .target_group_arn(id)
                .send(),
        )
        .await
        .map(drop),
    }
}

async fn list_owned(aws: &Aws, infra_id: &str, kind: Kind) -> Result<Vec<Found>> {
    let key = tags::owner_key(infra_id);
    let mut all = list(aws, kind).await?;
    let mut ours = Vec::new();
    for batch in all.chunks(BATCH) {
        let ids = Some(batch.iter().map(|found| found.id.clone()).collect());
        if kind == Kind::ClassicLoadBalancer {
            let answer = call(
                "DescribeTags",
                aws.elb()
                    .describe_tags()
                    .set_load_balancer_names(ids)
                    .send(),
            )
            .await?;
            let tagged = (answer.tag_descriptions().iter()).filter(|it| {
                it.tags()
                    .iter()
                    .any(|tag| tag.key() == key && tag.value() == Some(OWNED))
            });
            ours.extend(tagged.filter_map(|it| it.load_balancer_name.clone()));
        } else {
            let answer = call(
                "DescribeTags",
                aws.elb_v2().describe_tags().set_resource_arns(ids).send(),
            )
            .await?;
            let tagged = (answer.tag_descriptions().iter()).filter(|it| {
                it.tags()
                    .iter()
                    .any(|tag| tag.key() == Some(&key) && tag.value() == Some(OWNED))
            });
            ours.extend(tagged.filter_map(|it| it.resource_arn.clone()));
        }
    }
    all.retain(|found| ours.contains(&found.id));
    Ok(all)
}

async fn list(aws: &Aws, kind: Kind) -> Result<Vec<Found>> {
    let found = |id: Option<&str>, name: Option<&str>| Some(Found::new(kind, id?, name?));
    Ok(match kind {
        Kind::ClassicLoadBalancer => {
            let pages = aws
                .elb()
                .describe_load_balancers()
                .into_paginator()
                .items()
                .send();
            let all = call("DescribeLoadBalancers", pages.try_collect()).await?;
            all.iter()
                .filter_map(|it| found(it.load_balancer_name(), it.load_balancer_name()))
                .collect()
        }
        Kind::LoadBalancer => {
            let pages = aws
                .elb_v2()
                .describe_load_balancers()
                .into_paginator()
                .items()
                .send();
            let all = call("DescribeLoadBalancers", pages.try_collect()).await?;
            all.iter()
                .filter_map(|it| found(it.load_balancer_arn(), it.load_balancer_name()))
                .collect()
        }
        _ => {
            let pages = aws
                .elb_v2()
                .describe_target_groups()
                .into_paginator()
                .items()
                .send();
            let all = call("DescribeTargetGroups", pages.try_collect()).await?;
            all.iter()
                .filter_map(|it| found(it.target_group_arn(), it.target_group_name()))
                .collect()
        }
    })
}
