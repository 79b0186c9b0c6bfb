//! The addresses of a home's load balancers. Each is on the nodes' subnet, and the host has a route
//! for it to one node, whose kube-proxy does the rest. So traffic flows while the operator is away.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::Ipv4Addr,
    path::PathBuf,
};

use hostel_linux::netlink::{Hop, Netlink};
use ipnet::Ipv4Net;
use serde::{Deserialize, Serialize};

use crate::{
    NodeError,
    home::{self, Home},
    network::Network,
};

const VERSION: u32 = 1;

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Addresses(pub(super) BTreeMap<Ipv4Addr, Holder>);

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Holder {
    pub plane: String,
    /// `namespace/name`.
    pub service: String,
    pub node: Option<Ipv4Addr>,
}

fn path(home: &Home) -> PathBuf {
    home.path().join("load-balancers.json")
}

impl Addresses {
    fn load(home: &Home) -> Result<Self, NodeError> {
        Ok(home::read_state(&path(home), VERSION)?.unwrap_or_default())
    }

    /// Hold the lock `addresses` while relying on it.
    pub fn taken(home: &Home) -> Result<Vec<Ipv4Addr>, NodeError> {
        Ok(Self::load(home)?.0.into_keys().collect())
    }

    /// Stores what `edit` makes of them, and gives the host their routes.
    pub(super) async fn edit<T>(
        home: &Home,
        edit: impl FnOnce(&mut Self) -> T,
    ) -> Result<T, NodeError> {
        let _lock = home.lock("addresses").await?;
        let before = Self::load(home)?;
        let mut after = before.clone();
        let outcome = edit(&mut after);
        // A route is removed before its record and added after it, so none is ever left to a new node.
        if !before.0.is_empty() {
            after.sync_routes(home, false).await?;
        }
        if after != before {
            home::write_state(&path(home), VERSION, &after)?;
        }
        if !after.0.is_empty() {
            after.sync_routes(home, true).await?;
        }
        Ok(outcome)
    }

    async fn sync_routes(&self, home: &Home, adds: bool) -> Result<(), NodeError> {
        let Some(network) = Network::load(home)? else {
            return Ok(());
        };
        let netlink = Netlink::open()?;
        let own = netlink
            .routes()
            .await?
            .into_iter()
            .filter(|it| it.is_ours && network.subnet().contains(&it.destination));
        let present = BTreeSet::from_iter(own.map(|it| (it.destination, it.hop)));
        let wanted = self
            .0
            .iter()
            .filter_map(|(address, it)| Some((Ipv4Net::from(*address), Hop::Gateway(it.node?))));
        let wanted = BTreeSet::from_iter(wanted);
        for (destination, hop) in present.difference(&wanted) {
            netlink.delete_route(*destination, *hop).await?;
        }
        for (destination, hop) in wanted.difference(&present).filter(|_| adds) {
            netlink.add_route(*destination, *hop).await?;
        }
        Ok(())
    }
}
