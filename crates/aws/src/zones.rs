//! DNS zones.
//!
//! Route 53 cannot tag a zone in the call that makes it. A zone of hostel's is therefore also known by its caller
//! reference, which names the region and the infra ID and never changes.

use aws_sdk_route53::types::{
    Change, ChangeAction, ChangeBatch, HostedZone, HostedZoneConfig, ResourceRecordSet, RrType,
    Tag, TagResourceType, Vpc, VpcRegion,
};

use crate::error::{Class, Error, Result, call, required, unless};
use crate::inventory;
use crate::resource::{Found, Kind, Task};
use crate::session::Aws;
use crate::site::Site;
use crate::tags::{self, OWNED, Tags};

/// How long resolvers remember that a name is missing, in seconds. The default is 15 minutes.
const NEGATIVE_TTL: &str = "60";
const TAGS_PER_CALL: usize = 10;
/// The limits of one batch of changes.
const VALUES_PER_BATCH: usize = 1000;
const CHARACTERS_PER_BATCH: usize = 32_000;

fn reference_prefix(aws: &Aws, infra_id: &str) -> String {
    format!("hostel/{}/{infra_id}/", aws.region())
}

fn found(id: &str, name: &str) -> Found {
    Found::new(
        Kind::HostedZone,
        id.trim_start_matches("/hostedzone/"),
        name.trim_end_matches('.'),
    )
}

async fn all(aws: &Aws) -> Result<Vec<HostedZone>> {
    let pages = aws
        .route53()
        .list_hosted_zones()
        .into_paginator()
        .items()
        .send();
    call("ListHostedZones", pages.try_collect()).await
}

/// The ID of the public zone of `domain`, if the account has just one.
pub(crate) async fn public(aws: &Aws, domain: &str) -> Result<Option<String>> {
    let zones = all(aws).await?;
    let public = zones
        .iter()
        .filter(|zone| !zone.config().is_some_and(HostedZoneConfig::private_zone));
    let mut ids = public
        .map(|zone| found(zone.id(), zone.name()))
        .filter(|zone| zone.name == domain)
        .map(|zone| zone.id);
    Ok(ids.next().filter(|_| ids.next().is_none()))
}

/// Those that hostel made, and those with the cluster's tag that serve its VPC. The links are such VPCs.
pub(crate) fn owned<'a>(aws: &'a Aws, infra_id: &'a str) -> Task<'a, Vec<Found>> {
    Box::pin(async move {
        let vpcs = inventory::owned(aws, infra_id, Kind::Vpc).await?;
        owned_around(
            aws,
            infra_id,
            vpcs.iter().map(|vpc| vpc.id.as_str()).collect(),
        )
        .await
    })
}

async fn owned_around(aws: &Aws, infra_id: &str, vpcs: Vec<&str>) -> Result<Vec<Found>> {
    let (zones, prefix) = (all(aws).await?, reference_prefix(aws, infra_id));
    let mut serving = Vec::new();
    for vpc in vpcs {
        serving.extend(
            ids_serving(aws, vpc)
                .await?
                .into_iter()
                .map(|zone| (zone, vpc)),
        );
    }
    let mut ours = Vec::new();
    for zone in zones {
        let mut candidate = found(zone.id(), zone.name());
        candidate.links = serving
            .iter()
            .filter(|(id, _)| *id == candidate.id)
            .map(|(_, vpc)| (*vpc).to_owned())
            .collect();
        let has_tag = async || {
            let tags = unless(Class::Gone, tags_of(aws, &candidate.id).await)?.unwrap_or_default();
            Ok::<_, Error>(
                tags.get(&tags::owner_key(infra_id))
                    .is_some_and(|value| value == OWNED),
            )
        };
        if zone.caller_reference().starts_with(&prefix)
            || (!candidate.links.is_empty() && has_tag().await?)
        {
            ours.push(candidate);
        }
    }
    Ok(ours)
}

async fn ids_serving(aws: &Aws, vpc: &str) -> Result<Vec<String>> {
    let (mut ids, mut token) = (Vec::new(), None);
    loop {
        let request = aws
            .route53()
            .list_hosted_zones_by_vpc()
            .vpc_id(vpc)
            .vpc_region(VpcRegion::from(aws.region()));
        let page = call("ListHostedZonesByVPC", request.set_next_token(token).send()).await?;
        ids.extend(
            page.hosted_zone_summaries()
                .iter()
                .map(|zone| found(zone.hosted_zone_id(), "").id),
        );
        token = page.next_token.filter(|token| !token.is_empty());
        if token.is_none() {
            return Ok(ids);
        }
    }
}

async fn tags_of(aws: &Aws, id: &str) -> Result<Tags> {
    let request = aws
        .route53()
        .list_tags_for_resource()
        .resource_type(TagResourceType::Hostedzone)
        .resource_id(id);
    let answer = call("ListTagsForResource", request.send()).await?;
    let tags = answer
        .resource_tag_set()
        .map(|set| set.tags())
        .unwrap_or_default();
    Ok(tags
        .iter()
        .filter_map(|tag| Some((tag.key.clone()?, tag.value.clone()?)))
        .collect())
}

/// Returns the zone's ID.
pub(crate) fn ensure_private<'a>(
    site: &'a Site<'a>,
    name: &'a str,
    vpc: &'a str,
) -> Task<'a, String> {
    let aws = site.aws;
    let find = move || -> Task<'a, Vec<Found>> {
        Box::pin(async move {
            let mut zones = owned_around(aws, site.infra_id, vec![vpc]).await?;
            zones.retain(|zone| !zone.links.is_empty());
            Ok(zones)
        })
    };
    let create = move || -> Task<'a, String> {
        Box::pin(async move {
            // A reference is spent even after its zone is deleted. A second zone of this name in this VPC is refused anyway.
            let unique = hostel_api::names::digest(
                format!("{name} {}", jiff::Timestamp::now()).as_bytes(),
                16,
            );
            let request = (aws.route53().create_hosted_zone())
                .name(name)
                .caller_reference(reference_prefix(aws, site.infra_id) + &unique)
                .hosted_zone_config(HostedZoneConfig::builder().private_zone(true).build())
                .vpc(
                    Vpc::builder()
                        .vpc_id(vpc)
                        .vpc_region(VpcRegion::from(aws.region()))
                        .build(),
                );
            let zone = required(
                call("CreateHostedZone", request.send()).await?.hosted_zone,
                "zone",
            )?;
            Ok(found(zone.id(), name).id)
        })
    };
    Box::pin(async move {
        let id = site
            .ensure(Kind::HostedZone, name, &find, &create)
            .await?
            .id;
        futures::try_join!(add_tags(site, &id), shorten_negative_ttl(aws, &id))?;
        Ok(id)
    })
}

async fn add_tags(site: &Site<'_>, id: &str) -> Result<()> {
    let present = tags_of(site.aws, id).await?;
    let missing = site
        .tags
        .iter()
        .filter(|(key, _)| !present.contains_key(*key));
    let missing: Vec<_> = missing
        .map(|(key, value)| Tag::builder().key(key).value(value).build())
        .collect();
    for batch in missing.chunks(TAGS_PER_CALL) {
        let request = site
            .aws
            .route53()
            .change_tags_for_resource()
            .resource_type(TagResourceType::Hostedzone)
            .resource_id(id);
        call(
            "ChangeTagsForResource",
            request.set_add_tags(Some(batch.to_vec())).send(),
        )
        .await?;
    }
    Ok(())
}

async fn shorten_negative_ttl(aws: &Aws, id: &str) -> Result<()> {
    let mut start = required(
        records(aws, id)
            .await?
            .into_iter()
            .find(|set| set.r#type == RrType::Soa),
        "SOA record",
    )?;
    let record = required(
        start.resource_records.iter_mut().flatten().next(),
        "SOA value",
    )?;
    match record.value.rsplit_once(' ') {
        Some((rest, ttl)) if ttl != NEGATIVE_TTL => record.value = format!("{rest} {NEGATIVE_TTL}"),
        _ => return Ok(()),
    }
    change(aws, id, ChangeAction::Upsert, vec![start]).await
}

async fn records(aws: &Aws, id: &str) -> Result<Vec<ResourceRecordSet>> {
    let first = aws.route53().list_resource_record_sets().hosted_zone_id(id);
    let (mut sets, mut request) = (Vec::new(), first.clone());
    loop {
        let page = call("ListResourceRecordSets", request.send()).await?;
        sets.extend(page.resource_record_sets);
        if !page.is_truncated {
            return Ok(sets);
        }
        request = (first.clone())
            .set_start_record_name(page.next_record_name)
            .set_start_record_type(page.next_record_type)
            .set_start_record_identifier(page.next_record_identifier);
    }
}

async fn change(
    aws: &Aws,
    id: &str,
    action: ChangeAction,
    sets: Vec<ResourceRecordSet>,
) -> Result<()> {
    let changes = sets.into_iter().map(|set| {
        Change::builder()
            .action(action.clone())
            .resource_record_set(set)
            .build()
    });
    let batch = ChangeBatch::builder()
        .set_changes(Some(changes.collect::<Result<_, _>>()?))
        .build()?;
    let request = aws
        .route53()
        .change_resource_record_sets()
        .hosted_zone_id(id)
        .change_batch(batch);
    call("ChangeResourceRecordSets", request.send())
        .await
        .map(drop)
}

pub(crate) async fn remove(aws: &Aws, zone: &Found) -> Result<()> {
    let mut sets = records(aws, &zone.id).await?;
    sets.retain(|set| {
        !(matches!(set.r#type, RrType::Ns | RrType::Soa)
            && set.name.trim_end_matches('.') == zone.name)
    });
    // An alias goes before the record that it points to.
    sets.sort_by_key(|set| set.alias_target.is_none());
    let mut sets = sets.into_iter().peekable();
    while sets.peek().is_some() {
        let (mut batch, mut values, mut characters) = (Vec::new(), 0, 0);
        while let Some(set) = sets.next_if(|set| {
            values += set.resource_records().len().max(1);
            characters += set
                .resource_records()
                .iter()
                .map(|record| record.value.len())
                .sum::<usize>();
            batch.is_empty() || (values <= VALUES_PER_BATCH && characters <= CHARACTERS_PER_BATCH)
        }) {
            batch.push(set);
        }
        change(aws, &zone.id, ChangeAction::Delete, batch).await?;
    }
    call(
        "DeleteHostedZone",
        aws.route53().delete_hosted_zone().id(&zone.id).send(),
    )
    .await
    .map(drop)
}
