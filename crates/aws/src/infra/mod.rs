//! A cluster's network: making one, describing it, and checking one that the user brings.

mod borrowed;
mod description;
mod layout;
mod parts;
mod routes;

use aws_sdk_ec2::types::AvailabilityZoneState;
pub use description::{Description, Zone};
use futures::future::{try_join, try_join_all};
use futures::try_join;
pub use layout::Request;

use crate::error::{Error, Result, call};
use crate::resource::{Kind, Preview, Progress, Task};
use crate::session::{Aws, Caller};
use crate::site::Site;
use crate::{inventory, zones};
use routes::Gateway;

/// A request that has passed every check that can be made without making anything.
pub struct Plan {
    request: Request,
    /// With stand-ins for the IDs.
    pub description: Description,
    pub preview: Preview,
}

impl Request {
    pub fn plan<'a>(mut self, aws: &'a Aws, caller: &'a Caller) -> Task<'a, Plan> {
        Box::pin(async move {
            self.check()?;
            self.zones = availability_zones(aws, &self.zones).await?;
            let parts = self.parts();
            let mut kinds: Vec<_> = parts.iter().map(|(kind, _)| *kind).collect();
            kinds.dedup();
            let lists = kinds.into_iter().map(|kind| match kind {
                Kind::HostedZone => zones::owned(aws, &self.infra_id),
                _ => inventory::owned(aws, &self.infra_id, kind),
            });
            let existing = try_join_all(lists).await?.concat();
            self.check_against(&existing)?;
            let mut description = self.outline(aws.region());
            if !self.base_domain.is_empty() {
                description.public_zone_id = zones::public(aws, &self.base_domain)
                    .await?
                    .unwrap_or_default();
            }
            description.cluster_account_id.clone_from(&caller.account);
            description
                .vpc_creator_account_id
                .clone_from(&caller.account);
            Ok(Plan {
                preview: Preview::of(parts, &existing),
                request: self,
                description,
            })
        })
    }

    /// The description as far as it is known without AWS, with stand-ins for the IDs.
    pub fn outline(&self, region: &str) -> Description {
        let zone = |name: &String| Zone {
            name: name.clone(),
            subnet_id: "subnet-to-be-created".to_owned(),
        };
        let first = [format!("{region}a")];
        Description {
            region: region.to_owned(),
            infra_id: self.infra_id.clone(),
            machine_cidr: self.cidr.to_string(),
            vpc_id: "vpc-to-be-created".to_owned(),
            zones: if self.zones.is_empty() {
                &first[..]
            } else {
                &self.zones
            }
            .iter()
            .map(zone)
            .collect(),
            name: self.name.clone(),
            base_domain: self.base_domain.clone(),
            base_domain_prefix: self.base_domain_prefix.clone().unwrap_or_default(),
            public_only: self.public_only,
            ..Description::default()
        }
    }
}

async fn availability_zones(aws: &Aws, asked: &[String]) -> Result<Vec<String>> {
    let answer = call(
        "DescribeAvailabilityZones",
        aws.ec2().describe_availability_zones().send(),
    )
    .await;
    let answer = answer.map_err(|error| error.about(format_args!("region {}", aws.region())))?;
    // Local Zones and Wavelength Zones have no NAT gateways.
    let mut usable: Vec<_> = (answer.availability_zones().iter())
        .filter(|zone| {
            zone.state() == Some(&AvailabilityZoneState::Available)
                && zone
                    .zone_type()
                    .is_none_or(|kind| kind == "availability-zone")
        })
        .filter_map(|zone| zone.zone_name.clone())
        .collect();
    usable.sort();
    match (
        asked.iter().find(|zone| !usable.contains(zone)),
        usable.first(),
    ) {
        (_, None) => Err(Error::invalid(format!(
            "region {} has no available zone",
            aws.region()
        ))),
        (Some(zone), _) => Err(Error::invalid(format!(
            "--zones: {zone} is not available in {}; choose from {}",
            aws.region(),
            usable.join(", ")
        ))),
        (None, Some(first)) if asked.is_empty() => Ok(vec![first.clone()]),
        (None, _) => Ok(asked.to_vec()),
    }
}

impl Plan {
    /// Makes what is missing.
    pub fn create<'a>(self, aws: &'a Aws, progress: Progress<'a>) -> Task<'a, Description> {
        Box::pin(async move {
            let request = &self.request;
            let site = &Site::new(aws, &request.infra_id, &request.tags, progress)
                .with_tag("cluster-name", &request.name);
            let vpc = &site.vpc(&request.named("vpc"), request.cidr).await?;

            let dns = async {
                site.enable_dns(vpc).await?;
                let Some([own, local]) = &request.private_zones() else {
                    return Ok(Default::default());
                };
                try_join(
                    zones::ensure_private(site, own, vpc),
                    zones::ensure_private(site, local, vpc),
                )
                .await
            };
            let dhcp = request.named("dhcp");
            let (subnets, (private_zone_id, local_zone_id), ()) = try_join!(
                network(site, request, vpc),
                dns,
                site.dhcp_options(&dhcp, vpc)
            )?;
            let zones = request
                .zones
                .iter()
                .cloned()
                .zip(subnets)
                .map(|(name, subnet_id)| Zone { name, subnet_id });
            Ok(Description {
                vpc_id: vpc.clone(),
                zones: zones.collect(),

                private_zone_id,
                local_zone_id,
                ..self.description
            })
        })
    }
}

/// Returns the subnet for the nodes of each zone.
async fn network(site: &Site<'_>, request: &Request, vpc: &str) -> Result<Vec<String>> {
    let (public, private) = (request.subnets(true), request.subnets(false));
    let names = |what: &str| {
        request
            .zones_with_nat()
            .map(|zone| request.named(&format!("{what}-{zone}")))
            .collect::<Vec<_>>()
    };
    let (address_names, nat_names) = (names("eip"), names("nat"));
    let [gateway_name, table_name, endpoint_name] =
        ["igw", "public", "s3"].map(|suffix| request.named(suffix));
    let (gateway, public_table, public_ids, private_ids, private_tables, addresses) = try_join!(
        site.internet_gateway(&gateway_name, vpc),
        site.route_table(&table_name, vpc),
        try_join_all(public.iter().map(|subnet| site.subnet(subnet, vpc))),
        try_join_all(private.iter().map(|subnet| site.subnet(subnet, vpc))),
        try_join_all(
            private
                .iter()
                .map(|subnet| site.route_table(&subnet.name, vpc))
        ),
        try_join_all(address_names.iter().map(|name| site.address(name))),
    )?;
    let through_nat = async {
        let places = nat_names.iter().zip(&public_ids).zip(&addresses);
        let nats = try_join_all(
            places.map(|((name, subnet), address)| site.nat_gateway(name, subnet, address)),
        )
        .await?;
        let paths = private_tables
            .iter()
            .zip(private_ids.chunks(1))
            .zip(nats.iter().cycle());
        try_join_all(
            paths.map(|((table, subnet), nat)| site.route(table, subnet, Gateway::Nat(nat))),
        )
        .await
    };
    let tables: Vec<_> = private_tables
        .iter()
        .chain([&public_table])
        .cloned()
        .collect();
    try_join!(
        site.route(&public_table, &public_ids, Gateway::Internet(&gateway)),
        through_nat,
        site.s3_endpoint(&endpoint_name, vpc, &tables),
    )?;
    Ok(if request.public_only {
        public_ids
    } else {
        private_ids
    })
}
