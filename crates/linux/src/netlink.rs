//! Links, addresses and IPv4 routes, without iproute2.

mod vxlan;

use std::{io, net::Ipv4Addr};

use futures::TryStreamExt;
use ipnet::Ipv4Net;
use rtnetlink::{
    Handle, LinkBridge, LinkUnspec, LinkVeth, RouteMessageBuilder,
    packet_route::{
        link::{InfoData, InfoVeth, LinkAttribute, LinkMessage},
        route::{
            RouteAddress, RouteAttribute, RouteFlags, RouteMessage, RouteProtocol, RouteScope,
            RouteType,
        },
    },
};
use tokio::task::JoinHandle;

use crate::{Attempt, Result};

/// Marks the routes that hostel made. iproute2's `rt_protos` gives this number to nobody.
const OUR_ROUTES: RouteProtocol = RouteProtocol::Other(104);
const NO_SUCH_DEVICE: i32 = 19;

/// A socket that stays with the network namespace in which it was opened.
pub struct Netlink {
    handle: Handle,
    pump: JoinHandle<()>,
}

#[derive(Clone, Debug, Default)]
pub struct Link {
    pub index: u32,
    pub name: String,
    pub alias: String,
    pub mtu: u32,
    /// The bridge that it is a port of.
    pub bridge: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Hop {
    Gateway(Ipv4Addr),
    Link(u32),
    /// A gateway that is on `link` although no subnet says so, as at the far end of a VXLAN.
    Remote {
        link: u32,
        gateway: Ipv4Addr,
    },
    Unreachable,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Route {
    pub destination: Ipv4Net,
    pub hop: Hop,
    pub is_ours: bool,
}

impl Netlink {
    pub fn open() -> Result<Self> {
        let (connection, handle, _) = rtnetlink::new_connection().to("open a netlink socket")?;
        Ok(Self {
            handle,
            pump: tokio::spawn(connection),
        })
    }

    pub async fn links(&self) -> Result<Vec<Link>> {
        let links = self.handle.link().get().execute().map_ok(Link::from);
        links
            .try_collect()
            .await
            .map_err(to_io)
            .to("list the network links")
    }

    pub async fn link(&self, name: &str) -> Result<Option<Link>> {
        Ok(self
            .links()
            .await?
            .into_iter()
            .find(|link| link.name == name))
    }

    /// The index of a link that must exist.
    pub async fn index(&self, name: &str) -> Result<u32> {
        let index = self.link(name).await?.map(|link| link.index);
        index
            .ok_or(io::ErrorKind::NotFound)
            .to(format_args!("find the link {name}"))
    }

    /// Adds a bridge whose hardware address is derived from `address`. Left to the kernel it
    /// would change as ports come and go, and nodes would talk to the old one.
    pub async fn add_bridge(&self, name: &str, address: Ipv4Addr) -> Result<()> {
        let bridge = LinkBridge::new(name)
            .address(hardware_address(address))
            .build();
        let added = self.handle.link().add(bridge).execute().await;
        added
            .map_err(to_io)
            .to(format_args!("add the bridge {name}"))
    }

    /// Plugs the network namespace of process `pid` into a bridge. Its end is called `peer`, and
    /// has a hardware address derived from `address`, so that neighbours' caches survive a reboot.
    pub async fn add_veth(
        &self,
        name: &str,
        bridge: u32,
        peer: &str,
        pid: u32,
        address: Ipv4Addr,
    ) -> Result<()> {
        let far_end = LinkUnspec::new_with_name(peer)
            .address(hardware_address(address))
            .setns_by_pid(pid)
            .build();
        let pair = LinkVeth::new(name, peer)
            .set_info_data(InfoData::Veth(InfoVeth::Peer(far_end)))
            .controller(bridge)
            .up()
            .build();
        let added = self.handle.link().add(pair).execute().await;
        added.map_err(to_io).to(format_args!("add the link {name}"))
    }

    /// Makes a link a port of a bridge, and brings it up.
    pub async fn plug_into(&self, link: u32, bridge: u32) -> Result<()> {
        let port = LinkUnspec::new_with_index(link)
            .controller(bridge)
            .up()
            .build();
        let set = self.handle.link().set(port).execute().await;
        set.map_err(to_io).to("plug a link into the bridge")
    }

    /// Brings a link up, and returns its index.
    pub async fn set_up(&self, name: &str) -> Result<u32> {
        let index = self.index(name).await?;
        let set = self
            .handle
            .link()
            .set(LinkUnspec::new_with_index(index).up().build())
            .execute()
            .await;
        set.map_err(to_io)
            .to(format_args!("bring up the link {name}"))?;
        Ok(index)
    }

    pub async fn set_alias(&self, index: u32, alias: &str) -> Result<()> {
        let link = LinkUnspec::new_with_index(index).alias(alias).build();
        self.handle
            .link()
            .set(link)
            .execute()
            .await
            .map_err(to_io)
            .to("describe a link")
    }

    /// Deletes a link if it exists.
    pub async fn delete_link(&self, name: &str) -> Result<()> {
        let Some(link) = self.link(name).await? else {
            return Ok(());
        };
        match self
            .handle
            .link()
            .del(link.index)
            .execute()
            .await
            .map_err(to_io)
        {
            // A veth goes by itself when the namespace at its other end does.
            Err(error) if error.raw_os_error() == Some(NO_SUCH_DEVICE) => Ok(()),
            deleted => deleted.to(format_args!("delete the link {name}")),
        }
    }

    pub async fn set_address(&self, link: u32, address: Ipv4Net) -> Result<()> {
        let request = self
            .handle
            .address()
            .add(link, address.addr().into(), address.prefix_len());
        request
            .replace()
            .execute()
            .await
            .map_err(to_io)
            .to(format_args!("take the address {address}"))
    }

    /// The routes of all tables, and so also this machine's own addresses.
    pub async fn routes(&self) -> Result<Vec<Route>> {
        let all = RouteMessageBuilder::<Ipv4Addr>::new().build();
        let routes = self.handle.route().get(all).execute().map_ok(Route::from);
        routes
            .try_collect()
            .await
            .map_err(to_io)
            .to("list the routes")
    }

    /// Adds a route. It fails rather than replace somebody else's.
    pub async fn add_route(&self, destination: Ipv4Net, hop: Hop) -> Result<()> {
        let added = self
            .handle
            .route()
            .add(route_message(destination, hop))
            .execute()
            .await;
        added
            .map_err(to_io)
            .to(format_args!("add a route to {destination}"))
    }

    /// Deletes a route that [`Self::add_route`] made.
    pub async fn delete_route(&self, destination: Ipv4Net, hop: Hop) -> Result<()> {
        let deleted = self
            .handle
            .route()
            .del(route_message(destination, hop))
            .execute()
            .await;
        deleted
            .map_err(to_io)
            .to(format_args!("delete the route to {destination}"))
    }
}

impl Drop for Netlink {
    fn drop(&mut self) {
        self.pump.abort();
    }
}

impl From<LinkMessage> for Link {
    fn from(message: LinkMessage) -> Self {
        let mut link = Self {
            index: message.header.index,
            ..Self::default()
        };
        for attribute in message.attributes {
            match attribute {
                LinkAttribute::IfName(name) => link.name = name,
                LinkAttribute::IfAlias(alias) => link.alias = alias,
                LinkAttribute::Mtu(mtu) => link.mtu = mtu,
                LinkAttribute::Controller(index) => link.bridge = Some(index),
                _ => {}
            }
        }
        link
    }
}

impl From<RouteMessage> for Route {
    fn from(message: RouteMessage) -> Self {
        let (mut destination, mut gateway, mut link) = (Ipv4Addr::UNSPECIFIED, None, None);
        for attribute in message.attributes {
            match attribute {
                RouteAttribute::Destination(RouteAddress::Inet(address)) => destination = address,
                RouteAttribute::Gateway(RouteAddress::Inet(address)) => gateway = Some(address),
                RouteAttribute::Oif(index) => link = Some(index),
                _ => {}
            }
        }
        let is_remote = message.header.flags.contains(RouteFlags::Onlink);
        let hop = match (gateway, link) {
            (Some(gateway), Some(link)) if is_remote => Hop::Remote { link, gateway },
            (Some(gateway), _) => Hop::Gateway(gateway),
            (None, Some(link)) => Hop::Link(link),
            (None, None) => Hop::Unreachable,
        };
        Self {
            destination: Ipv4Net::new(destination, message.header.destination_prefix_length)
                .unwrap_or_default(),
            hop,
            is_ours: message.header.protocol == OUR_ROUTES,
        }
    }
}

fn route_message(destination: Ipv4Net, hop: Hop) -> RouteMessage {
    let route = RouteMessageBuilder::<Ipv4Addr>::new()
        .destination_prefix(destination.network(), destination.prefix_len())
        .protocol(OUR_ROUTES);
    match hop {
        Hop::Gateway(address) => route.gateway(address),
        Hop::Link(index) => route.output_interface(index).scope(RouteScope::Link),
        Hop::Remote { link, gateway } => route.output_interface(link).gateway(gateway).onlink(),
        Hop::Unreachable => route.kind(RouteType::Unreachable),
    }
    .build()
}

/// The MAC address that goes with a node's IP address.
pub fn hardware_address(address: Ipv4Addr) -> Vec<u8> {
    const LOCALLY_ADMINISTERED: [u8; 2] = [0x02, 0x68];
    [&LOCALLY_ADMINISTERED[..], &address.octets()].concat()
}

fn to_io(error: rtnetlink::Error) -> io::Error {
    match error {
        rtnetlink::Error::NetlinkError(message) => message.to_io(),
        other => io::Error::other(other),
    }
}
