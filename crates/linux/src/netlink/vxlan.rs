//! VXLAN between machines that are known by address. Hardware addresses are derived from those,
//! so nothing is learned, flooded or exchanged.

use std::net::Ipv4Addr;

use rtnetlink::{
    LinkVxlan, NeighbourAddRequest,
    packet_route::neighbour::{NeighbourFlags, NeighbourMessage},
};

use super::{Netlink, hardware_address, to_io};
use crate::{Attempt, Result};

const PORT: u16 = 4789;
const NETWORK_ID: u32 = 104;

impl Netlink {
    /// Adds the end of the machine whose address is `own`.
    pub async fn add_vxlan(&self, name: &str, own: Ipv4Addr, mtu: u32) -> Result<()> {
        let link = LinkVxlan::new(name, NETWORK_ID)
            .port(PORT)
            .local(own)
            .learning(false)
            .address(hardware_address(own))
            .mtu(mtu)
            .build();
        let added = self.handle.link().add(link).execute().await;
        added
            .map_err(to_io)
            .to(format_args!("add the VXLAN link {name}"))
    }

    /// Makes `peer` usable as a gateway on the VXLAN `link`.
    pub async fn add_vxlan_peer(&self, link: u32, peer: Ipv4Addr) -> Result<()> {
        for entry in self.entries(link, peer) {
            let added = entry.replace().execute().await;
            added
                .map_err(to_io)
                .to(format_args!("add the VXLAN peer {peer}"))?;
        }
        Ok(())
    }

    pub async fn delete_vxlan_peer(&self, link: u32, peer: Ipv4Addr) -> Result<()> {
        for mut entry in self.entries(link, peer) {
            let message: NeighbourMessage = entry.message_mut().clone();
            let deleted = self.handle.neighbours().del(message).execute().await;
            deleted
                .map_err(to_io)
                .to(format_args!("delete the VXLAN peer {peer}"))?;
        }
        Ok(())
    }

    /// The peer's hardware address, and where frames for that go.
    fn entries(&self, link: u32, peer: Ipv4Addr) -> [NeighbourAddRequest; 2] {
        let (neighbours, hardware) = (self.handle.neighbours(), hardware_address(peer));
        [
            neighbours
                .add(link, peer.into())
                .link_layer_address(&hardware),
            neighbours
                .add_bridge(link, &hardware)
                .flags(NeighbourFlags::Own)
                .destination(peer.into()),
        ]
    }
}
