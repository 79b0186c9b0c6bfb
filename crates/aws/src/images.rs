//! Machine images: finding the default one, and checking that a pool could boot from its own.

use aws_sdk_ec2::types::{Image, ImageState};
use hostel_api::node_pool::{Arch, NodePool};

use crate::error::{Class, Error, Result, call, unless};
use crate::resource::Task;
use crate::session::Aws;
use crate::tags::filter;

/// The account that publishes Flatcar Container Linux.
const OWNER: &str = "075585003325";
const NAMES: &str = "Flatcar-stable-*-hvm";

fn in_ec2_words(arch: Arch) -> &'static str {
    if arch == Arch::Amd64 {
        "x86_64"
    } else {
        arch.as_str()
    }
}

pub(crate) async fn newest(aws: &Aws, arch: Arch) -> Result<Image> {
    let architecture = in_ec2_words(arch);
    let request = (aws.ec2().describe_images())
        .owners(OWNER)
        .filters(filter("name", [NAMES]))
        .filters(filter("architecture", [architecture]))
        .filters(filter("state", ["available"]));
    let images = call(
        "DescribeImages",
        request.into_paginator().items().send().try_collect(),
    )
    .await?;
    let newest = images
        .into_iter()
        .max_by_key(|it| (it.creation_date.clone(), it.image_id.clone()));
    newest.ok_or_else(|| {
        Error::new(
            Class::Gone,
            format!(
                "region {} has no Flatcar image for {architecture}; set spec.platform.aws.ami",
                aws.region()
            ),
        )
    })
}

/// EC2 refuses the ID of an image that was withdrawn, but at first lists it or answers with nothing.
pub(crate) async fn named(aws: &Aws, id: &str) -> Result<Image> {
    let found = unless(
        Class::Gone,
        call(
            "DescribeImages",
            aws.ec2().describe_images().image_ids(id).send(),
        )
        .await,
    )?;
    let image = found
        .and_then(|it| it.images?.pop())
        .filter(|it| it.state() == Some(&ImageState::Available));
    image.ok_or_else(|| Error::new(Class::Gone, format!("image {id} is not available in {}; set spec.platform.aws.ami of the pool to another", aws.region())))
}

/// Refuses a pool whose instance type, image and root volume do not go together.
pub fn check_pool<'a>(aws: &'a Aws, pool: &'a NodePool) -> Task<'a, ()> {
    Box::pin(async move {
        let Some(options) = &pool.spec.platform.aws else {
            return Ok(());
        };
        let (arch, kind) = (pool.spec.arch, &options.instance_type);
        let image = match &options.ami {
            Some(id) => named(aws, id).await,
            None => newest(aws, arch).await,
        };
        let image = image.map_err(|error| {
            if error.class == Class::Gone {
                Error::invalid(format!("--ami: {error}"))
            } else {
                error
            }
        })?;
        let request = aws
            .ec2()
            .describe_instance_types()
            .filters(filter("instance-type", [kind]));
        let types = call(
            "DescribeInstanceTypes",
            request.into_paginator().items().send().try_collect(),
        )
        .await?;
        let mut runs = types
            .iter()
            .filter_map(|it| it.processor_info())
            .flat_map(|it| it.supported_architectures());
        let root = image
            .block_device_mappings()
            .iter()
            .find(|it| it.device_name == image.root_device_name);
        let least = root
            .and_then(|it| it.ebs()?.volume_size)
            .unwrap_or_default();
        let (id, wanted) = (image.image_id().unwrap_or_default(), arch.as_str());

        Err(Error::invalid(if types.is_empty() {
            format!("--instance-type: region {} has no {kind}", aws.region())
        } else if !runs.any(|it| it.as_str() == in_ec2_words(arch)) {
            format!("--instance-type: {kind} does not run {wanted}; choose another, or give --arch")
        } else if image
            .architecture()
            .is_some_and(|it| it.as_str() != in_ec2_words(arch))
        {
            format!("--ami: {id} is not built for {wanted}; choose another, or give --arch")
        } else if options
            .root_volume
            .as_ref()
            .is_some_and(|it| it.size < least.into())
        {
            format!("--root-volume-size: image {id} needs at least {least} GiB")
        } else {
            return Ok(());
        }))
    })
}
