//! What one node lets through. Everything that several policies or pods have in common is held
//! once, under a name that is a digest, so no text of a user's gets into a script.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::Ipv4Addr,
};

use crate::{HostPort, Protocol};

pub(crate) type Name = String;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Direction {
    Ingress,
    Egress,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Rules {
    /// The local pods that a policy selects, each with those policies. It gets what any of them allows.
    pub(crate) isolated: BTreeMap<(Direction, Ipv4Addr), Vec<Name>>,
    pub(crate) policies: BTreeMap<Name, Policy>,
    pub(crate) pod_sets: BTreeMap<Name, BTreeSet<Ipv4Addr>>,
    /// First and last addresses, in order and apart.
    pub(crate) blocks: BTreeMap<Name, Vec<(Ipv4Addr, Ipv4Addr)>>,
    pub(crate) port_lists: BTreeMap<Name, Vec<Port>>,
    /// The pods that have a port of one name, each with its number there.
    pub(crate) named_ports: BTreeMap<Name, BTreeSet<(Ipv4Addr, u16)>>,
    pub(crate) host_ports: Vec<(Ipv4Addr, HostPort)>,
}

/// One direction of a NetworkPolicy.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Policy {
    pub direction: Direction,
    /// `namespace/name`, for those who read the node's rules.
    pub origin: String,
    pub allowed: Vec<Allow>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Allow {
    /// A set of pods or a block. `None` for anyone.
    pub peers: Option<Name>,
    /// `None` for all ports and protocols.
    pub ports: Option<Name>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Port {
    Range(Protocol, u16, u16),
    Named(Protocol, Name),
}
