//! The tags by which a cluster's resources are known.

use std::collections::BTreeMap;

use aws_sdk_ec2::types::{Filter, ResourceType, Tag, TagSpecification};

pub type Tags = BTreeMap<String, String>;

/// The value of the [`owner_key`] on what goes with the cluster. Borrowed resources have `shared`, or no such tag.
pub const OWNED: &str = "owned";

/// Its value says whose a resource is, which a policy can compare.
pub const INFRA_ID: &str = "hypershift.openshift.io/infra-id";

pub fn owner_key(infra_id: &str) -> String {
    format!("kubernetes.io/cluster/{infra_id}")
}

pub fn owned(infra_id: &str) -> Tags {
    [(owner_key(infra_id), OWNED.to_owned())].into()
}

pub(crate) fn filter<V: Into<String>>(name: &str, values: impl IntoIterator<Item = V>) -> Filter {
    let values = values.into_iter().map(Into::into).collect();
    Filter::builder()
        .name(name)
        .set_values(Some(values))
        .build()
}

pub(crate) fn owned_filter(infra_id: &str) -> Filter {
    filter(&format!("tag:{}", owner_key(infra_id)), [OWNED])
}

/// Tags a resource in the call that makes it, so that no interruption leaves it unmarked.
pub(crate) fn specification(kind: ResourceType, tags: &Tags) -> TagSpecification {
    TagSpecification::builder()
        .resource_type(kind)
        .set_tags(Some(to_ec2(tags)))
        .build()
}

pub(crate) fn to_ec2(tags: &Tags) -> Vec<Tag> {
    tags.iter()
        .map(|(key, value)| Tag::builder().key(key).value(value).build())
        .collect()
}

pub(crate) fn from_ec2(tags: &[Tag]) -> Tags {
    let pair = |tag: &Tag| {
        Some((
            tag.key()?.to_owned(),
            tag.value().unwrap_or_default().to_owned(),
        ))
    };
    tags.iter().filter_map(pair).collect()
}
