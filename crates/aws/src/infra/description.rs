//! The description of a cluster's network, in HyperShift's format.

use std::path::Path;

use ipnet::Ipv4Net;
use serde::Serialize;

use crate::error::Result;
use crate::file::{self, Fields};

const MAX_ZONES: usize = 32;

/// The order of the fields is part of the format.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Description {
    pub region: String,
    /// Always empty, like the four fields about a proxy that hostel does not make.
    pub zone: String,
    #[serde(rename = "infraID")]
    pub infra_id: String,
    #[serde(rename = "machineCIDR")]
    pub machine_cidr: String,
    #[serde(rename = "vpcID")]
    pub vpc_id: String,
    pub zones: Vec<Zone>,
    #[serde(rename = "Name")]
    pub name: String,
    pub base_domain: String,
    pub base_domain_prefix: String,
    #[serde(rename = "publicZoneID")]
    pub public_zone_id: String,
    #[serde(rename = "privateZoneID")]
    pub private_zone_id: String,
    #[serde(rename = "localZoneID")]
    pub local_zone_id: String,
    pub proxy_addr: String,
    pub secure_proxy_addr: String,
    #[serde(rename = "proxyPrivateSSHKey")]
    pub proxy_private_ssh_key: String,
    pub public_only: bool,
    #[serde(rename = "proxyCA")]
    pub proxy_ca: String,
    #[serde(rename = "vpcCreatorAccountID")]
    pub vpc_creator_account_id: String,
    #[serde(rename = "clusterAccountID")]
    pub cluster_account_id: String,
    /// Only the format of 2021 has it.
    #[serde(skip)]
    pub security_group_id: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Zone {
    pub name: String,
    #[serde(rename = "subnetID")]
    pub subnet_id: String,
}

impl Description {
    /// Reads what a cluster needs from today's format or from that of 2021.
    pub fn read(path: &Path) -> Result<Self> {
        file::read("--infra-json", path, Self::from_fields)
    }

    fn from_fields(fields: &Fields) -> Result<Self> {
        let listed = fields.objects("zones")?;
        let is_of_2021 = listed.is_empty() && !fields.text("privateSubnetID")?.is_empty();
        let zone = |fields: &Fields, name, subnet| {
            Ok(Zone {
                name: fields.label(name)?,
                subnet_id: fields.id(subnet, "subnet-")?,
            })
        };
        let cidr_key = if is_of_2021 {
            "computeCIDR"
        } else {
            "machineCIDR"
        };
        let has_group = !fields.text("securityGroupID")?.is_empty();
        let description = Self {
            region: fields.label("region")?,
            infra_id: fields.label("infraID")?,
            vpc_id: fields.id("vpcID", "vpc-")?,
            machine_cidr: fields.checked(
                cidr_key,
                "an IPv4 range such as 10.0.0.0/16",
                |text| text.parse::<Ipv4Net>().is_ok(),
            )?,
            zones: match is_of_2021 {
                true => vec![zone(fields, "zone", "privateSubnetID")?],
                false => listed
                    .iter()
                    .map(|entry| zone(entry, "name", "subnetID"))
                    .collect::<Result<_>>()?,
            },
            security_group_id: has_group
                .then(|| fields.id("securityGroupID", "sg-"))
                .transpose()?,
            proxy_addr: fields.checked("proxyAddr", "an http:// URL", |text| {
                text.is_empty() || text.starts_with("http://")
            })?,
            secure_proxy_addr: fields.checked(
                "secureProxyAddr",
                "empty, as hostel does not set up a proxy with TLS",
                str::is_empty,
            )?,
            public_only: fields.flag("publicOnly")?,
            ..Self::default()
        };
        let names: std::collections::BTreeSet<_> =
            description.zones.iter().map(|zone| &zone.name).collect();
        if !(1..=MAX_ZONES).contains(&names.len()) || names.len() != description.zones.len() {
            return Err(fields.error(
                "zones",
                "must list 1 to 32 different zones, each as {name, subnetID}",
            ));
        }
        Ok(description)
    }
}
