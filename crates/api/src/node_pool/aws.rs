//! A pool's options on AWS.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{
    common::{AwsResourceRef, aws_tag_text},
    schema::{Rules, rules},
};

/// Nodes on EC2.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct AwsPlatform {
    /// The EC2 instance type, such as m5.xlarge.
    #[schemars(transform = rules().max_length(255))]
    pub instance_type: String,
    /// The subnet of the instances.
    #[schemars(transform = rules().rule(
        "has(self.filters) ? size(self.filters) > 0 && !(has(self.id) && self.id.startsWith('subnet-')) : has(self.id) && self.id.startsWith('subnet-')",
        "give either an id that begins with subnet- or at least one filter",
    ))]
    pub subnet: AwsResourceRef,
    /// The machine image.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(transform = rules().max_length(255))]
    pub ami: Option<String>,
    /// The operating system of the image.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(transform = rules().one_of(&["Linux", "Windows"]))]
    pub image_type: Option<String>,
    /// The IAM instance profile.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(transform = rules().max_length(255))]
    pub instance_profile: Option<String>,
    /// The disk that an instance boots from.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub root_volume: Option<RootVolume>,
    /// Security groups, in addition to the cluster's default one for workers.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(transform = rules().max_items(50))]
    pub security_groups: Vec<AwsResourceRef>,
    /// Tags of the instances, in addition to the cluster's.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(transform = rules().max_items(25))]
    pub resource_tags: Vec<AwsTag>,
    /// Tenancy, spot instances and capacity reservations.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub placement: Option<Placement>,
}

/// An EBS volume.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct RootVolume {
    /// The size in GiB.
    #[schemars(transform = rules().at_least(8))]
    pub size: i64,
    /// The volume type, such as gp3.
    #[serde(rename = "type")]
    #[schemars(transform = rules().max_length(255))]
    pub type_: String,
    /// Provisioned operations a second.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub iops: Option<i64>,
    /// Whether to encrypt the volume.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub encrypted: Option<bool>,
    /// The ID or ARN of the KMS key to encrypt with.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(transform = rules().max_length(2048))]
    pub encryption_key: Option<String>,
}

/// An AWS tag.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct AwsTag {
    /// The tag's key.
    #[schemars(transform = aws_tag_text(128))]
    pub key: String,
    /// The tag's value.
    #[schemars(transform = aws_tag_text(256))]
    pub value: String,
}

/// Where instances run and how they are paid for.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(transform = placement_rules())]
pub struct Placement {
    /// Whether hardware is shared with other AWS accounts.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(transform = rules().one_of(&["default", "dedicated", "host"]))]
    pub tenancy: Option<String>,
    /// How instances are bought.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(transform = rules().one_of(&["", "OnDemand", "Spot", "CapacityBlocks"]))]
    pub market_type: Option<String>,
    /// Options of market type Spot.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub spot: Option<SpotOptions>,
    /// Reserved capacity to launch into.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub capacity_reservation: Option<CapacityReservation>,
}

fn placement_rules() -> Rules {
    let spot = "has(self.marketType) && self.marketType == 'Spot'";
    let reserved = "has(self.capacityReservation)";
    rules()
        .rule(
            &format!("!({reserved} && has(self.tenancy) && self.tenancy == 'host')"),
            "capacityReservation cannot be used with tenancy host",
        )
        .rule(
            &format!("!({reserved} && {spot})"),
            "capacityReservation cannot be used with marketType Spot",
        )
        .rule(
            &format!("!({spot} && has(self.tenancy) && self.tenancy != 'default')"),
            "marketType Spot needs tenancy default",
        )
        .rule(
            &format!(
                "{reserved} || !(has(self.marketType) && self.marketType == 'CapacityBlocks')"
            ),
            "marketType CapacityBlocks needs capacityReservation",
        )
        .rule(
            &format!("({spot}) || !has(self.spot)"),
            "spot needs marketType Spot",
        )
}

/// Options of spot instances.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct SpotOptions {
    /// The highest price in dollars an hour. Without it, the on-demand price.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(transform = rules().length(1, 20).pattern("^[0-9]+([.][0-9]+)?$"))]
    pub max_price: Option<String>,
}

/// Reserved EC2 capacity.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(transform = rules()
    .rule(
        "!(has(self.id) && has(self.preference) && self.preference in ['None', 'Open'])",
        "id cannot be used with preference None or Open",
    )
    .rule(
        "has(self.id) || !(has(self.marketType) && self.marketType == 'CapacityBlocks')",
        "marketType CapacityBlocks needs id",
    )
)]
pub struct CapacityReservation {
    /// The reservation's ID.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(transform = rules().pattern("^cr-[0-9a-f]{17}$"))]
    pub id: Option<String>,
    /// The kind of reservation.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(transform = rules().one_of(&["OnDemand", "CapacityBlocks"]))]
    pub market_type: Option<String>,
    /// Whether instances may, must or must not use a matching reservation.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(transform = rules().one_of(&["", "Open", "CapacityReservationsOnly", "None"]))]
    pub preference: Option<String>,
}
