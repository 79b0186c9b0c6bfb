//! The nodes that are connected to this replica.

use std::{collections::BTreeMap, net::IpAddr, sync::Arc};

use http::uri::Authority;
use hyper::{client::conn::http2, upgrade::Upgraded};
use hyper_util::rt::{TokioExecutor, TokioTimer};
use parking_lot::Mutex;
use rand::seq::{IteratorRandom, SliceRandom};

use super::wire::{self, NoBody, Refusal, Stream};

#[derive(Default)]
pub(super) struct Nodes(Mutex<Connected>);

#[derive(Default)]
struct Connected {
    /// By address and then by age: when a new machine has the address of one that vanished, the
    /// old connection lingers until a ping fails.
    nodes: BTreeMap<(IpAddr, u64), Node>,
    arrivals: u64,
}

#[derive(Clone)]
pub(super) struct Node(http2::SendRequest<NoBody>);

/// Takes a node off the list when it is dropped.
struct Listing(Arc<Nodes>, (IpAddr, u64));

impl Nodes {
    /// Offers the node for as long as its connection lasts.
    pub async fn host(self: Arc<Self>, address: IpAddr, connection: Upgraded) -> hyper::Result<()> {
        let (sender, connection) = http2::Builder::new(TokioExecutor::new())
            .timer(TokioTimer::new())
            .keep_alive_interval(wire::PING_INTERVAL)
            .keep_alive_timeout(wire::PING_TIMEOUT)
            .keep_alive_while_idle(true)
            .max_header_list_size(wire::MAX_HEAD_BYTES)
            .initial_stream_window_size(wire::STREAM_WINDOW)
            .initial_connection_window_size(wire::CONNECTION_WINDOW)
            .handshake(connection)
            .await?;
        let key = {
            let mut connected = self.0.lock();
            connected.arrivals += 1;
            let key = (address, connected.arrivals);
            connected.nodes.insert(key, Node(sender));
            key
        };
        let _listing = Listing(self, key);
        connection.await
    }

    pub fn at(&self, address: IpAddr) -> Option<Node> {
        let connected = self.0.lock();
        let mut claimants = connected.nodes.range((address, 0)..=(address, u64::MAX));
        claimants.next_back().map(|(_, node)| node.clone())
    }

    /// Up to `count`, at random.
    pub fn some(&self, count: usize) -> Vec<Node> {
        let (connected, mut random) = (self.0.lock(), rand::rng());
        let mut chosen = connected.nodes.values().choose_multiple(&mut random, count);
        chosen.shuffle(&mut random);
        chosen.into_iter().cloned().collect()
    }
}

impl Drop for Listing {
    fn drop(&mut self) {
        self.0.0.lock().nodes.remove(&self.1);
    }
}

impl Node {
    pub async fn open(mut self, target: &Authority) -> Result<Stream, Refusal> {
        wire::granted(self.0.send_request(wire::connect_request(target)).await).await
    }
}
