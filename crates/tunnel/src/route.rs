//! Choosing the node that makes a connection, here or at another replica.

use std::{
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use futures::{
    FutureExt, StreamExt,
    future::{BoxFuture, join_all},
    stream::FuturesUnordered,
};
use http::{HeaderValue, uri::Authority};
use tokio::{
    net::lookup_host,
    time::{Instant, sleep, timeout},
};

use super::{
    Server,
    nodes::Nodes,
    wire::{self, Refusal, Stream},
};

/// How many nodes of one replica are tried for a target that any node can reach.
const CANDIDATES: usize = 3;
/// A node that is new or dying says nothing, so the next is tried beside it after this.
const HEAD_START: Duration = Duration::from_millis(500);
/// For finding the other replicas, and again for reaching each.
const PEER_TIME: Duration = Duration::from_secs(2);
const MAX_PEERS: usize = 16;
const RETRY: Duration = Duration::from_millis(200);

type Opened = Result<Stream, Refusal>;

pub(super) struct Router<'a> {
    pub server: &'a Server,
    pub nodes: &'a Nodes,
    /// This replica, as the others know it.
    pub own: SocketAddr,
    pub target: &'a Authority,
}

impl Router<'_> {
    /// For an API server. It waits a little if no node is connected, as after a restart.
    pub async fn anywhere(&self) -> Opened {
        let deadline = Instant::now() + self.server.limits.wait_for_node;
        loop {
            match self.attempt().await {
                Err(refusal) if refusal.is_unavailable() && Instant::now() < deadline => {
                    sleep(RETRY).await;
                }
                opened => return opened,
            }
        }
    }

    /// For another replica, whose requests are never passed on.
    pub async fn here(&self, owner_only: bool) -> Opened {
        if !owner_only {
            return first_open(self.through_any(), HEAD_START).await;
        }
        match self.address().and_then(|address| self.nodes.at(address)) {
            Some(owner) => owner.open(self.target).await,
            None => Err(Refusal::no_node()),
        }
    }

    async fn attempt(&self) -> Opened {
        if self.may_be_a_node() {
            let owners = vec![self.here(true).boxed(), self.at_peers(true).boxed()];
            match first_open(owners, HEAD_START).await {
                Err(refusal) if refusal.is_unavailable() => {}
                opened => return opened,
            }
        }
        let mut attempts = self.through_any();
        attempts.push(self.at_peers(false).boxed());
        first_open(attempts, HEAD_START).await
    }

    fn address(&self) -> Option<IpAddr> {
        self.target.host().trim_matches(['[', ']']).parse().ok()
    }

    /// No node can claim the traffic for a pod or a Service.
    fn may_be_a_node(&self) -> bool {
        let networks = &self.server.cluster_networks;
        self.address()
            .is_some_and(|address| !networks.iter().any(|network| network.contains(&address)))
    }

    fn through_any(&self) -> Vec<BoxFuture<'_, Opened>> {
        let nodes = self.nodes.some(CANDIDATES).into_iter();
        nodes.map(|node| node.open(self.target).boxed()).collect()
    }

    async fn at_peers(&self, owner_only: bool) -> Opened {
        let names = self.server.peers.iter();
        let found = join_all(names.map(|name| timeout(PEER_TIME, lookup_host(name)))).await;
        let peers = found.into_iter().flatten().flatten().flatten();
        let attempts = peers
            .filter(|peer| *peer != self.own)
            .take(MAX_PEERS)
            .map(|peer| self.at_peer(peer, owner_only).boxed())
            .collect();
        // Only one replica has the owner, so asking all at once opens nothing twice.
        let head_start = if owner_only {
            Duration::ZERO
        } else {
            HEAD_START
        };
        first_open(attempts, head_start).await
    }

    async fn at_peer(&self, peer: SocketAddr, owner_only: bool) -> Opened {
        let tls = self.server.tls.borrow().clone();
        let Ok(Ok(connection)) = timeout(PEER_TIME, tls.dial(peer)).await else {
            return Err(Refusal::no_node());
        };
        let mut request = wire::connect_request(self.target);
        if owner_only {
            let headers = request.headers_mut();
            headers.insert(wire::OWNER_ONLY, HeaderValue::from_static("true"));
        }
        wire::ask(connection, request).await
    }
}

/// Starts each attempt when the one before has failed or had its head start, and returns the first
/// success. Among failures, what a node said counts before that there was none to ask.
async fn first_open(attempts: Vec<BoxFuture<'_, Opened>>, head_start: Duration) -> Opened {
    let (mut waiting, mut running) = (attempts.into_iter(), FuturesUnordered::new());
    let mut failure = Refusal::no_node();
    loop {
        running.extend(waiting.next());
        tokio::select! {
            ended = running.next() => match ended {
                Some(Ok(stream)) => return Ok(stream),
                Some(Err(refusal)) if !refusal.is_unavailable() => failure = refusal,
                Some(Err(_)) => {}
                None => return Err(failure),
            },
            () = sleep(head_start), if waiting.len() > 0 => {}
        }
    }
}
