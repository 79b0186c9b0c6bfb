//! From an AWSMachine's spec to a call of RunInstances.

use aws_sdk_ec2::types as ec2;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use hostel_api::aws_machine::{AWSMachineSpec, Reference};
use hostel_api::hosted_cluster::HostedCluster;
use hostel_api::names;
use hostel_api::node_pool::Arch;
use hostel_machines::MachineRequest;

use super::accounts::vpc;
use crate::error::{Class, Error, Result, call, required};
use crate::images;
use crate::session::Aws;
use crate::tags::{self, Tags};

const MAX_USER_DATA_BYTES: usize = 16 << 10;

/// A repeat for the same Machine gives the same instance. `default_for` is the pool's architecture, if the pool
/// names no image. Today's default image then stands in for one that has been withdrawn.
pub(super) async fn launch(
    aws: &Aws,
    cluster: &HostedCluster,
    request: &MachineRequest,
    spec: &AWSMachineSpec,
    tags: &Tags,
    default_for: Option<Arch>,
) -> Result<ec2::Instance> {
    if request.user_data.len() > MAX_USER_DATA_BYTES {
        return Err(Error::invalid(format!(
            "the user data takes {} bytes and EC2 allows {MAX_USER_DATA_BYTES}; shorten the cluster's noProxy list or the Ignition server's CA bundle",
            request.user_data.len()
        )));
    }
    // Without `..`, so that a new field does not compile until it is sent or is said to need no sending.
    let AWSMachineSpec {
        instance_type,
        ami,
        iam_instance_profile,
        subnet: wanted_subnet,
        additional_security_groups,
        public_ip,
        tenancy,
        // The functions below read these.
        root_volume: _,
        instance_metadata_options: _,
        market_type: _,
        spot_market_options: _,
        capacity_reservation_id: _,
        capacity_reservation_preference: _,
        // They are among `tags`.
        additional_tags: _,
        // These are for Cluster API's own provider, or say what a launch has made.
        uncompressed_user_data: _,
        cloud_init: _,
        other: _,
        provider_id: _,
    } = spec;
    let (image, subnet, groups) = tokio::try_join!(
        image(aws, ami.as_ref(), default_for),
        subnet(aws, cluster, wanted_subnet.as_ref(), &request.id.uid),
        groups(aws, cluster, additional_security_groups),
    )?;
    let interface = ec2::InstanceNetworkInterfaceSpecification::builder()
        .device_index(0)
        .delete_on_termination(true)
        .subnet_id(subnet)
        .set_groups(Some(groups).filter(|groups| !groups.is_empty()))
        .set_associate_public_ip_address(*public_ip);
    let tagged = [
        ec2::ResourceType::Instance,
        ec2::ResourceType::Volume,
        ec2::ResourceType::NetworkInterface,
    ];
    let tenancy = tenancy
        .as_deref()
        .map(|it| ec2::Placement::builder().tenancy(it.into()).build());
    let run = (aws.ec2().run_instances())
        .client_token(&request.id.uid)
        .min_count(1)
        .max_count(1)
        .instance_type(instance_type.as_str().into())
        .block_device_mappings(root_volume(spec, &image)?)
        .set_image_id(image.image_id)
        .network_interfaces(interface.build())
        .user_data(BASE64_STANDARD.encode(&request.user_data))
        .set_iam_instance_profile(iam_instance_profile.as_deref().map(profile))
        .metadata_options(metadata_options(spec))
        .set_placement(tenancy)
        .set_instance_market_options(market(spec))
        .set_capacity_reservation_specification(reservation(spec))
        .set_tag_specifications(Some(
            tagged.map(|kind| tags::specification(kind, tags)).into(),
        ));
    match call("RunInstances", run.send()).await {
        // An earlier call whose answer was lost had older user data or tags.
        Err(error) if error.code == "IdempotentParameterMismatch" => Err(Error::new(
            Class::Unavailable,
            "the instance was launched, but EC2 does not list it yet",
        )),
        answer => required(
            answer?.instances.and_then(|mut instances| instances.pop()),
            "instance",
        ),
    }
}

fn filters(reference: &Reference) -> Vec<ec2::Filter> {
    reference
        .filters
        .iter()
        .map(|it| tags::filter(&it.name, &it.values))
        .collect()
}

fn given<'a>(reference: Option<&'a Reference>, what: &str) -> Result<&'a Reference> {
    let reference = reference.filter(|it| it.id.is_some() || !it.filters.is_empty());
    reference.ok_or_else(|| Error::invalid(format!("give an id or filters for the {what}")))
}

fn no_match(what: &str, vpc: &str) -> Error {
    Error::new(
        Class::Gone,
        format!("no {what} of {vpc} matches the filters"),
    )
}

async fn image(
    aws: &Aws,
    reference: Option<&Reference>,
    default_for: Option<Arch>,
) -> Result<ec2::Image> {
    let id = reference.and_then(|it| it.id.as_ref());
    let id = id.ok_or_else(|| Error::invalid("the AWSMachine has no spec.ami.id"))?;
    match (images::named(aws, id).await, default_for) {
        (Err(error), Some(arch)) if error.class == Class::Gone => images::newest(aws, arch).await,
        (found, _) => found,
    }
}

/// Machines are spread over the subnets that match, and one Machine always gets the same.
async fn subnet(
    aws: &Aws,
    cluster: &HostedCluster,
    reference: Option<&Reference>,
    uid: &str,
) -> Result<String> {
    let reference = given(reference, "subnet")?;
    if let Some(id) = &reference.id {
        return Ok(id.clone());
    }
    let vpc = vpc(cluster)?;
    let request = aws
        .ec2()
        .describe_subnets()
        .set_filters(Some(filters(reference)))
        .filters(tags::filter("vpc-id", [vpc]));
    let found = call(
        "DescribeSubnets",
        request.into_paginator().items().send().try_collect(),
    )
    .await?;
    let ids = found.into_iter().filter_map(|subnet| subnet.subnet_id);
    ids.min_by_key(|id| names::digest(format!("{uid} {id}").as_bytes(), 16))
        .ok_or_else(|| no_match("subnet", vpc))
}

async fn groups(
    aws: &Aws,
    cluster: &HostedCluster,
    references: &[Reference],
) -> Result<Vec<String>> {
    let mut ids = std::collections::BTreeSet::new();
    for reference in references {
        if let Some(id) = &given(Some(reference), "security group")?.id {
            ids.insert(id.clone());
            continue;
        }
        let vpc = vpc(cluster)?;
        let request = aws
            .ec2()
            .describe_security_groups()
            .set_filters(Some(filters(reference)))
            .filters(tags::filter("vpc-id", [vpc]));
        let found = call(
            "DescribeSecurityGroups",
            request.into_paginator().items().send().try_collect(),
        )
        .await?;
        if found.is_empty() {
            return Err(no_match("security group", vpc));
        }
        ids.extend(found.into_iter().filter_map(|group| group.group_id));
    }
    Ok(ids.into_iter().collect())
}

fn root_volume(spec: &AWSMachineSpec, image: &ec2::Image) -> Result<ec2::BlockDeviceMapping> {
    let number = |value: i64| {
        i32::try_from(value)
            .map_err(|_| Error::invalid(format!("{value} is too large for rootVolume")))
    };
    let mut disk = ec2::EbsBlockDevice::builder()
        .delete_on_termination(true)
        .encrypted(true);
    if let Some(volume) = &spec.root_volume {
        disk = disk
            .volume_size(number(volume.size)?)
            .volume_type(
                volume
                    .type_
                    .as_deref()
                    .filter(|it| !it.is_empty())
                    .unwrap_or("gp3")
                    .into(),
            )
            .set_iops(volume.iops.map(number).transpose()?)
            .encrypted(volume.encryption_key.is_some() || volume.encrypted != Some(false))
            .set_kms_key_id(volume.encryption_key.clone());
    }
    let device = required(image.root_device_name(), "root device")?;
    Ok(ec2::BlockDeviceMapping::builder()
        .device_name(device)
        .ebs(disk.build())
        .build())
}

fn profile(name: &str) -> ec2::IamInstanceProfileSpecification {
    let profile = ec2::IamInstanceProfileSpecification::builder();
    if name.starts_with("arn:") {
        profile.arn(name)
    } else {
        profile.name(name)
    }
    .build()
}

/// A token's answer does not travel the further hop to a pod, which so cannot read the user data.
/// The spec's own values of these two are not used: they name its template, and changing them would roll pools.
fn metadata_options(spec: &AWSMachineSpec) -> ec2::InstanceMetadataOptionsRequest {
    let options = spec.instance_metadata_options.clone().unwrap_or_default();
    ec2::InstanceMetadataOptionsRequest::builder()
        .http_tokens(ec2::HttpTokensState::Required)
        .set_http_endpoint(options.http_endpoint.as_deref().map(Into::into))
        .set_http_protocol_ipv6(options.http_protocol_ipv6.as_deref().map(Into::into))
        .http_put_response_hop_limit(1)
        .set_instance_metadata_tags(options.instance_metadata_tags.as_deref().map(Into::into))
        .build()
}

fn market(spec: &AWSMachineSpec) -> Option<ec2::InstanceMarketOptionsRequest> {
    let market = ec2::InstanceMarketOptionsRequest::builder();
    let market = match (spec.market_type.as_deref(), &spec.spot_market_options) {
        (Some("CapacityBlock"), _) => market.market_type(ec2::MarketType::CapacityBlock),
        (Some("Spot"), spot) | (_, spot @ Some(_)) => {
            // A persistent request would outlive its Machine and launch another instance.
            let options = ec2::SpotMarketOptions::builder()
                .spot_instance_type(ec2::SpotInstanceType::OneTime)
                .instance_interruption_behavior(ec2::InstanceInterruptionBehavior::Terminate)
                .set_max_price(spot.as_ref().and_then(|spot| spot.max_price.clone()));
            market
                .market_type(ec2::MarketType::Spot)
                .spot_options(options.build())
        }
        _ => return None,
    };
    Some(market.build())
}

fn reservation(spec: &AWSMachineSpec) -> Option<ec2::CapacityReservationSpecification> {
    let target = spec.capacity_reservation_id.as_ref();
    let target = target.map(|id| {
        ec2::CapacityReservationTarget::builder()
            .capacity_reservation_id(id)
            .build()
    });
    let preference = match spec.capacity_reservation_preference.as_deref() {
        Some("Open") => Some(ec2::CapacityReservationPreference::Open),
        Some("None") => Some(ec2::CapacityReservationPreference::None),
        Some("CapacityReservationsOnly") => {
            Some(ec2::CapacityReservationPreference::CapacityReservationsOnly)
        }
        _ => None,
    };
    (target.is_some() || preference.is_some()).then(|| {
        ec2::CapacityReservationSpecification::builder()
            .set_capacity_reservation_target(target)
            .set_capacity_reservation_preference(preference)
            .build()
    })
}
