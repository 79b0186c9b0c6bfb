//! What a cluster's network consists of: names and address ranges, from the user's request alone.

use hostel_api::name_syntax::is_dns_label;
use ipnet::Ipv4Net;

use crate::error::{Error, Result};
use crate::resource::{Found, Kind};
use crate::site::{check_infra_id, check_user_tags};
use crate::tags::Tags;

/// The VPC is cut into a public and a private subnet for each.
const MAX_ZONES: usize = 8;
const RESERVED: [&str; 4] = ["0.0.0.0/8", "127.0.0.0/8", "169.254.0.0/16", "224.0.0.0/3"];

/// The network that a user asks for.
#[derive(Clone, Debug)]
pub struct Request {
    pub infra_id: String,
    /// The cluster's name.
    pub name: String,
    /// Empty for none.
    pub base_domain: String,
    /// In place of the name, in front of the base domain. `none` stands for no prefix.
    pub base_domain_prefix: Option<String>,
    /// None stands for the region's first.
    pub zones: Vec<String>,
    pub cidr: Ipv4Net,
    pub tags: Tags,
    pub single_nat_gateway: bool,
    pub public_only: bool,
    /// An empty private zone hides every public name below it from the VPC, so there is none unless asked for.
    pub private_zones: bool,
}

pub(super) struct Subnet {
    pub name: String,
    pub zone: String,
    pub cidr: Ipv4Net,
    pub is_public: bool,
}

impl Request {
    pub fn check(&self) -> Result<()> {
        check_infra_id(&self.infra_id)?;
        check_user_tags(&self.tags)?;
        let cidr = self.cidr;
        let reserved = RESERVED.iter().find(|range| {
            range
                .parse()
                .is_ok_and(|range: Ipv4Net| range.contains(&cidr))
        });
        let is_domain = |name: &str| name.len() <= 253 && name.split('.').all(is_dns_label);
        let twice = (self.zones.iter().enumerate())
            .find(|(index, zone)| self.zones[..*index].contains(zone));
        Err(Error::invalid(if !(16..=24).contains(&cidr.prefix_len()) {
            format!("--vpc-cidr: {cidr} must be between a /16 and a /24")
        } else if cidr != cidr.trunc() {
            format!(
                "--vpc-cidr: {cidr} is not the start of a network; write {}",
                cidr.trunc()
            )
        } else if let Some(range) = reserved {
            format!("--vpc-cidr: {cidr} is in {range}, which a VPC cannot use")
        } else if self.zones.len() > MAX_ZONES {
            format!("--zones: at most {MAX_ZONES} fit into a VPC")
        } else if let Some((_, zone)) = twice {
            format!("--zones: {zone} is given twice")
        } else if (self.private_zones || !self.base_domain.is_empty())
            && !is_domain(&self.base_domain)
        {
            format!("--base-domain: {:?} is not a domain name", self.base_domain)
        } else if let Some(name) = self
            .private_zones()
            .iter()
            .flatten()
            .find(|name| !is_domain(name))
        {
            format!("--base-domain-prefix or --name: {name:?} is not a domain name")
        } else {
            return Ok(());
        }))
    }

    pub(super) fn named(&self, suffix: &str) -> String {
        format!("{}-{suffix}", self.infra_id)
    }

    /// The cluster's own domain, and the one for names inside the VPC.
    pub(super) fn private_zones(&self) -> Option<[String; 2]> {
        let own = match self.base_domain_prefix.as_deref().unwrap_or(&self.name) {
            "none" => self.base_domain.clone(),
            prefix => format!("{prefix}.{}", self.base_domain),
        };
        self.private_zones
            .then(|| [own, format!("{}.hypershift.local", self.name)])
    }

    /// In the order of the zones. Public ones fill the lower half of the VPC, private ones the upper.
    pub(super) fn subnets(&self, is_public: bool) -> Vec<Subnet> {
        let (word, first) = if is_public {
            ("public", 0)
        } else {
            ("private", MAX_ZONES)
        };
        let blocks = self
            .cidr
            .subnets(self.cidr.prefix_len() + 4)
            .into_iter()
            .flatten()
            .skip(first);
        let zones = self.zones.iter().filter(|_| is_public || !self.public_only);
        let subnet = |(zone, cidr): (&String, _)| Subnet {
            name: self.named(&format!("{word}-{zone}")),
            zone: zone.clone(),
            cidr,
            is_public,
        };
        zones.zip(blocks).map(subnet).collect()
    }

    pub(super) fn zones_with_nat(&self) -> impl Iterator<Item = &String> {
        self.zones
            .iter()
            .take(match (self.public_only, self.single_nat_gateway) {
                (true, _) => 0,
                (false, true) => 1,
                (false, false) => MAX_ZONES,
            })
    }

    /// Everything that is made, by kind and name.
    pub(super) fn parts(&self) -> Vec<(Kind, String)> {
        let single = [
            (Kind::Vpc, "vpc"),
            (Kind::DhcpOptions, "dhcp"),
            (Kind::InternetGateway, "igw"),
            (Kind::RouteTable, "public"),
            (Kind::VpcEndpoint, "s3"),
        ];
        let mut parts: Vec<_> = single
            .into_iter()
            .map(|(kind, suffix)| (kind, self.named(suffix)))
            .collect();
        parts.extend(
            self.subnets(true)
                .into_iter()
                .map(|subnet| (Kind::Subnet, subnet.name)),
        );
        for subnet in self.subnets(false) {
            parts.extend([
                (Kind::Subnet, subnet.name.clone()),
                (Kind::RouteTable, subnet.name),
            ]);
        }
        for zone in self.zones_with_nat() {
            parts.extend([
                (Kind::ElasticIp, self.named(&format!("eip-{zone}"))),
                (Kind::NatGateway, self.named(&format!("nat-{zone}"))),
            ]);
        }
        parts.extend(
            self.private_zones()
                .into_iter()
                .flatten()
                .map(|name| (Kind::HostedZone, name)),
        );
        parts.sort_by_key(|(kind, _)| std::cmp::Reverse(*kind));
        parts
    }

    /// Refuses a rerun whose addresses contradict what an earlier run made.
    pub(super) fn check_against(&self, existing: &[Found]) -> Result<()> {
        let subnets = self.subnets(true).into_iter().chain(self.subnets(false));
        let wanted = [(Kind::Vpc, self.named("vpc"), self.cidr)]
            .into_iter()
            .chain(subnets.map(|it| (Kind::Subnet, it.name, it.cidr)));
        for (kind, name, cidr) in wanted {
            let differs =
                |found: &&Found| (found.name == name) != (found.cidr == Some(cidr.to_string()));
            if let Some(found) = existing
                .iter()
                .filter(|found| found.kind == kind)
                .find(differs)
            {
                return Err(Error::invalid(format!(
                    "{name} would get {cidr}, but {} has {}; give the same --vpc-cidr as before, and the earlier --zones first and in their order",
                    found.entry(),
                    found.cidr.as_deref().unwrap_or("no range")
                )));
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn request(cidr: Ipv4Net, zones: usize) -> Request {
        Request {
            infra_id: "a".into(),
            name: "a".into(),
            base_domain: "example.com".into(),
            base_domain_prefix: None,
            zones: (0..zones).map(|index| format!("zone{index}")).collect(),
            cidr,
            tags: Tags::new(),
            single_nat_gateway: false,
            public_only: false,
            private_zones: true,
        }
    }

    #[test]
    fn subnets_are_where_hypershift_puts_them() {
        let request = request("10.7.0.0/16".parse().unwrap(), 2);
        let ranges = |is_public| {
            request
                .subnets(is_public)
                .iter()
                .map(|it| it.cidr.to_string())
                .collect::<Vec<_>>()
        };
        assert_eq!(ranges(true), ["10.7.0.0/20", "10.7.16.0/20"]);
        assert_eq!(ranges(false), ["10.7.128.0/20", "10.7.144.0/20"]);
    }

    proptest! {
        #![proptest_config(hostel_testkit::proptest_config(300))]
        #[test]
        fn what_passes_the_check_fits(address: u32, length in 14..28_u8, zones in 1..11_usize) {
            let request = request(Ipv4Net::new(address.into(), length).unwrap().trunc(), zones);
            if request.check().is_ok() {
                let all: Vec<_> = [true, false].into_iter().flat_map(|it| request.subnets(it)).map(|it| it.cidr).collect();
                prop_assert_eq!(all.len(), 2 * zones);
                for one in &all {
                    prop_assert!(request.cidr.contains(one) && one.prefix_len() <= 28);
                    prop_assert_eq!(all.iter().filter(|other| one.contains(*other)).count(), 1);
                }
            }
        }
    }
}
