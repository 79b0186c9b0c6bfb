//! Choosing a subnet for a home, and addresses in it.

use std::net::Ipv4Addr;

use hostel_api::names::fnv32;
use ipnet::Ipv4Net;

use crate::node_error::NodeError;

const PREFIX: u8 = 24;
/// In order of preference. They avoid the usual pod and service networks, and Docker's first ones.
const RANGES: [Ipv4Net; 3] = [
    Ipv4Net::new_assert(Ipv4Addr::new(10, 213, 0, 0), 16),
    Ipv4Net::new_assert(Ipv4Addr::new(172, 29, 0, 0), 16),
    Ipv4Net::new_assert(Ipv4Addr::new(192, 168, 224, 0), 19),
];

/// A subnet that overlaps none of `taken`. The search starts at a place that depends on `home`,
/// because the subnets of homes that are down cannot be seen.
pub(super) fn choose(home: &str, taken: &[Ipv4Net]) -> Result<Ipv4Net, NodeError> {
    RANGES
        .iter()
        .flat_map(|range| rotated(range.subnets(PREFIX).into_iter().flatten().collect(), home))
        .find(|subnet| clash(*subnet, taken).is_none())
        .ok_or(NodeError::NoFreeSubnet(RANGES))
}

pub(super) fn confirm(subnet: Ipv4Net, taken: &[Ipv4Net]) -> Result<Ipv4Net, NodeError> {
    clash(subnet, taken).map_or(Ok(subnet), |by| Err(NodeError::SubnetTaken { subnet, by }))
}

/// The search starts at a place that depends on `name`, so that a node seldom takes the address
/// of the one that it replaces, to which others may still have routes.
pub(super) fn free_address(
    subnet: Ipv4Net,
    name: &str,
    used: &[Ipv4Addr],
) -> Result<Ipv4Addr, NodeError> {
    let after_gateway = subnet.hosts().skip(1).collect();
    rotated(after_gateway, name)
        .into_iter()
        .find(|address| !used.contains(address))
        .ok_or(NodeError::SubnetFull(subnet))
}

fn clash(subnet: Ipv4Net, taken: &[Ipv4Net]) -> Option<Ipv4Net> {
    // Anything wider than a /8 is a default route, or a VPN's half of one.
    let mut specific = taken
        .iter()
        .copied()
        .filter(|other| other.prefix_len() >= 8);
    specific.find(|other| other.contains(&subnet) || subnet.contains(other))
}

fn rotated<T>(mut items: Vec<T>, seed: &str) -> Vec<T> {
    let hash = usize::from_str_radix(&fnv32(seed), 16).unwrap_or_default();
    let start = hash.checked_rem(items.len()).unwrap_or_default();
    items.rotate_left(start);
    items
}

#[cfg(test)]
mod tests {
    use super::*;

    fn networks(texts: &[&str]) -> Vec<Ipv4Net> {
        texts.iter().map(|text| text.parse().unwrap()).collect()
    }

    #[test]
    fn every_subnet_is_given_out_once_and_then_there_is_an_error() {
        let mut taken = networks(&["0.0.0.0/0", "128.0.0.0/1", "10.0.0.0/8", "172.29.7.1/32"]);
        while let Ok(subnet) = choose("home", &taken) {
            assert!(
                !taken.contains(&subnet) && subnet.addr().octets()[0] != 10,
                "{subnet}"
            );
            taken.push(subnet);
        }
        assert_eq!(taken.len() - 4, 255 + 32);
    }

    #[test]
    fn a_subnet_that_was_taken_since_is_named_with_what_took_it() {
        let error = confirm(
            "10.213.4.0/24".parse().unwrap(),
            &networks(&["10.213.0.0/20"]),
        )
        .unwrap_err();
        let message = error.to_string();
        assert!(
            message.contains("10.213.4.0/24") && message.contains("10.213.0.0/20"),
            "{message}"
        );
    }

    #[test]
    fn addresses_are_distinct_and_spare_the_gateway() {
        let subnet = "10.213.4.0/24".parse().unwrap();
        let mut used = Vec::new();
        while let Ok(address) = free_address(subnet, &format!("node-{}", used.len()), &used) {
            used.push(address);
        }
        used.sort();
        assert_eq!(
            used,
            (2..=254)
                .map(|last| Ipv4Addr::new(10, 213, 4, last))
                .collect::<Vec<_>>()
        );
    }
}
