//! The private network of one home: a bridge that its nodes and their API servers share.

mod dhcp;
mod firewall;
mod subnet;

use std::{fs, net::Ipv4Addr, path::PathBuf};

use hostel_linux::{
    Attempt,
    netlink::{Hop, Link, Netlink},
    resolver::Resolver,
};
use hostel_packages::Toolchain;
use ipnet::Ipv4Net;
use serde::{Deserialize, Serialize};

pub(crate) use self::dhcp::mac_address;
use self::firewall::Firewall;
use crate::{
    home::{self, Home},
    node_error::NodeError,
    sandbox::{self, Sandbox},
};

const STATE_VERSION: u32 = 1;
const FORWARDING: &str = "/proc/sys/net/ipv4/ip_forward";
/// The alias of every bridge that relies on forwarding which hostel turned on. The last of them to
/// go turns it off. Kept in the kernel, the note is seen by all homes and ends when the setting does.
const TURNED_FORWARDING_ON: &str = "hostel turned ip_forward on";

/// Why this machine can have only simulated nodes.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum WhyNot {
    #[error("real nodes need root: run hostel with sudo to get them")]
    NotRoot,
    #[error("real nodes need the capability {0}: in a container, run it with --privileged")]
    MissingCapability(&'static str),
    #[error("real nodes need control groups that they can write to: {0}")]
    NoCgroups(String),
}

/// Whether this process may make bridges, namespaces and control groups.
pub fn real_nodes_possible() -> Result<(), WhyNot> {
    if !nix::unistd::geteuid().is_root() {
        return Err(WhyNot::NotRoot);
    }
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let effective = status
        .lines()
        .find_map(|line| u64::from_str_radix(line.strip_prefix("CapEff:")?.trim(), 16).ok())
        .unwrap_or_default();
    for (bit, name) in [
        (12, "CAP_NET_ADMIN"),
        (21, "CAP_SYS_ADMIN"),
        (27, "CAP_MKNOD"),
    ] {
        if effective & (1 << bit) == 0 {
            return Err(WhyNot::MissingCapability(name));
        }
    }
    sandbox::check_cgroups().map_err(|error| WhyNot::NoCgroups(error.to_string()))
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Network {
    bridge: String,
    subnet: Ipv4Net,
    isolated: bool,
    firewall: Firewall,
}

impl Network {
    /// Makes the home's network exist. The subnet is chosen once, since certificates name it.
    pub async fn ensure(
        home: &Home,
        isolated: bool,
        toolchain: &Toolchain,
    ) -> Result<Self, NodeError> {
        let nft = if isolated {
            None
        } else {
            Some(toolchain.network_programs().await?)
        };
        let _lock = home.lock("network").await?;
        let netlink = Netlink::open()?;
        let bridge = bridge_name(home);
        let existing = netlink.link(&bridge).await?;
        let taken = taken_networks(&netlink, existing.as_ref()).await?;
        let previous = Self::load(home)?;
        let subnet = match &previous {
            Some(previous) => subnet::confirm(previous.subnet, &taken)?,
            None => subnet::choose(home.id(), &taken)?,
        };
        let network = Self {
            bridge,
            subnet,
            isolated,
            firewall: Firewall::plan(nft).await,
        };

        // Undone before the record of it is replaced, and recorded before it is done.
        if let Some(previous) = previous.as_ref().filter(|previous| **previous != network) {
            previous.firewall.remove(previous).await?;
        }
        home::write_state(&state_path(home), STATE_VERSION, &network)?;

        if existing.is_none() {
            netlink
                .add_bridge(&network.bridge, network.gateway())
                .await?;
        }
        let index = netlink.set_up(&network.bridge).await?;
        netlink
            .set_address(index, network.on_subnet(network.gateway()))
            .await?;
        network.firewall.install(&network).await?;
        if isolated {
            release_forwarding(&netlink, &network.bridge).await?;
        } else {
            claim_forwarding(&netlink, index).await?;
            if Resolver::of_this_machine().is_none() {
                tracing::warn!(
                    "this machine has no IPv4 name server beyond loopback, so nodes cannot resolve outside names"
                );
            }
        }
        Ok(network)
    }

    /// The network as it was last made, if the home has one.
    pub fn load(home: &Home) -> Result<Option<Self>, NodeError> {
        Ok(home::read_state(&state_path(home), STATE_VERSION)?)
    }

    /// Takes from the kernel everything that the home's nodes and network put there, whatever state
    /// they were left in. It goes on past a failure. Disks and the choice of subnet stay.
    pub async fn stop(home: &Home) -> Result<(), NodeError> {
        let Some(network) = Self::load(home)? else {
            return Ok(());
        };
        let netlink = Netlink::open()?;
        let mut results = Vec::new();
        for sandbox in Sandbox::all(home)? {
            match sandbox.power_off().await {
                // Its remedy is a purge, which has to get past this.
                Err(NodeError::Home(damaged @ home::Error::Damaged { .. })) => {
                    tracing::warn!("{damaged}")
                }
                result => results.push(result),
            }
        }
        // Without the bridge there may still be rules, but a user who is not root may not look.
        if nix::unistd::geteuid().is_root() {
            results.push(network.firewall.remove(&network).await);
        }
        results.push(release_forwarding(&netlink, &network.bridge).await);
        results.push(
            netlink
                .delete_link(&network.bridge)
                .await
                .map_err(NodeError::from),
        );
        let failures: Vec<_> = results
            .into_iter()
            .filter_map(Result::err)
            .map(|error| error.to_string())
            .collect();
        if failures.is_empty() {
            Ok(())
        } else {
            Err(NodeError::LeftBehind(failures))
        }
    }

    /// The host's address on the bridge.
    pub fn gateway(&self) -> Ipv4Addr {
        self.subnet.hosts().next().unwrap_or(self.subnet.addr())
    }

    pub fn subnet(&self) -> Ipv4Net {
        self.subnet
    }

    pub fn is_isolated(&self) -> bool {
        self.isolated
    }

    pub(crate) fn bridge(&self) -> &str {
        &self.bridge
    }

    pub(crate) fn on_subnet(&self, address: Ipv4Addr) -> Ipv4Net {
        Ipv4Net::new(address, self.subnet.prefix_len()).unwrap_or(self.subnet)
    }

    /// An address for the node `name` that is not among `used`.
    pub(crate) fn free_address(
        &self,
        name: &str,
        used: &[Ipv4Addr],
    ) -> Result<Ipv4Addr, NodeError> {
        subnet::free_address(self.subnet, name, used)
    }
}

fn bridge_name(home: &Home) -> String {
    format!("hostel{}", home.id())
}

fn state_path(home: &Home) -> PathBuf {
    home.path().join("network.json")
}

/// Where this machine already sends packets, other than to the home's own bridge.
async fn taken_networks(
    netlink: &Netlink,
    bridge: Option<&Link>,
) -> Result<Vec<Ipv4Net>, NodeError> {
    let own = bridge.map(|bridge| Hop::Link(bridge.index));
    let routes = netlink
        .routes()
        .await?
        .into_iter()
        .filter(|route| Some(route.hop) != own);
    let name_servers = Resolver::of_this_machine().unwrap_or_default().servers;
    Ok(routes
        .map(|route| route.destination)
        .chain(name_servers.into_iter().map(Ipv4Net::from))
        .collect())
}

async fn claim_forwarding(netlink: &Netlink, bridge: u32) -> Result<(), NodeError> {
    let is_off = fs::read_to_string(FORWARDING)
        .on("read", FORWARDING)?
        .trim()
        == "0";
    if is_off
        || netlink
            .links()
            .await?
            .iter()
            .any(|link| link.alias == TURNED_FORWARDING_ON)
    {
        netlink.set_alias(bridge, TURNED_FORWARDING_ON).await?;
    }
    if is_off {
        fs::write(FORWARDING, "1").on("write", FORWARDING)?;
    }
    Ok(())
}

async fn release_forwarding(netlink: &Netlink, bridge: &str) -> Result<(), NodeError> {
    let mut claims = netlink.links().await?;
    claims.retain(|link| link.alias == TURNED_FORWARDING_ON);
    if let Some(own) = claims.iter().find(|link| link.name == bridge) {
        if claims.len() == 1 {
            fs::write(FORWARDING, "0").on("write", FORWARDING)?;
        }
        netlink.set_alias(own.index, "").await?;
    }
    Ok(())
}

#[cfg(test)]
mod released {
    use super::*;
    use crate::released::{assert_opens, home};

    #[test]
    fn the_network_opens_whole() {
        assert_opens::<Network>(&state_path(&home()), STATE_VERSION);
    }
}
