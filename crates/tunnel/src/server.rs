//! The tunnel's one port, with a bound on everything that a caller can make it hold or wait for.

use std::{
    collections::{HashMap, VecDeque},
    convert::Infallible,
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use hostel_reconcile::describe;
use http::{HeaderValue, Request, Response, StatusCode, header};
use hyper::{body::Incoming, server::conn::http1, service::service_fn, upgrade::OnUpgrade};
use hyper_util::rt::{TokioIo, TokioTimer};
use ipnet::IpNet;
use parking_lot::Mutex;
use tokio::{
    net::{TcpListener, TcpStream},
    sync::{Semaphore, watch},
    task::{AbortHandle, JoinSet},
    time::{sleep, timeout},
};

use super::{
    Members, Tls,
    nodes::Nodes,
    route::Router,
    tls::{Call, Caller},
    wire::{self, NoBody, Refusal, Stream},
};

/// Accepting fails while the process has no file descriptor to spare.
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, Debug)]
pub(super) struct Limits {
    /// Connections that have not shown a certificate yet. One more pushes out the oldest.
    pub strangers: usize,
    pub nodes: usize,
    /// Connections of API servers and of other replicas.
    pub streams: usize,
    /// For the TLS handshake, and again for the request.
    pub greeting: Duration,
    pub wait_for_node: Duration,
    /// From the request to its answer.
    pub opening: Duration,
}

const LIMITS: Limits = Limits {
    strangers: 1024,
    nodes: 8192,
    streams: 8192,
    greeting: Duration::from_secs(10),
    wait_for_node: Duration::from_secs(5),
    opening: Duration::from_secs(15),
};

/// One replica of one cluster's tunnel.
pub struct Server {
    pub(super) tls: watch::Receiver<Tls>,
    pub(super) members: watch::Receiver<Members>,
    pub(super) cluster_networks: Vec<IpNet>,
    pub(super) peers: Vec<String>,
    pub(super) limits: Limits,
    nodes: Arc<Nodes>,
}

/// What a connection is used for once its request is granted.
enum Use {
    Node(String, IpAddr),
    Splice(Stream),
}

impl Server {
    /// `cluster_networks` hold pods and Services. `peers` are `host:port` of all replicas, and
    /// may include this one.
    pub fn new(
        tls: watch::Receiver<Tls>,
        members: watch::Receiver<Members>,
        cluster_networks: Vec<IpNet>,
        peers: Vec<String>,
    ) -> Self {
        Self {
            tls,
            members,
            cluster_networks,
            peers,
            limits: LIMITS,
            nodes: Arc::default(),
        }
    }

    /// Dropping the future closes all connections.
    pub async fn serve(self, listener: TcpListener) -> Infallible {
        let (limits, server) = (self.limits, Arc::new(self));
        let streams = Arc::new(Semaphore::new(limits.streams));
        let (mut handshakes, mut calls) = (JoinSet::new(), JoinSet::new());
        let mut strangers = VecDeque::<AbortHandle>::new();
        let mut by_node = HashMap::<String, AbortHandle>::new();
        let mut members = server.members.clone();
        let mut before = members.borrow_and_update().clone();
        loop {
            tokio::select! {
                Some(_) = calls.join_next() => {}
                Ok(()) = members.changed() => {
                    let now = members.borrow_and_update().clone();
                    for (name, call) in &by_node {
                        if before.admit(name) && !now.admit(name) {
                            tracing::info!(node = name, "disconnected, since it has no Node");
                            call.abort();
                        }
                    }
                    before = now;
                }
                accepted = listener.accept() => {
                    let Ok((stream, from)) = accepted else {
                        sleep(ACCEPT_RETRY).await;
                        continue;
                    };
                    strangers.retain(|handshake| !handshake.is_finished());
                    if strangers.len() >= limits.strangers && let Some(oldest) = strangers.pop_front() {
                        oldest.abort();
                    }
                    strangers.push_back(handshakes.spawn(server.clone().handshake(stream, from)));
                }
                Some(shaken) = handshakes.join_next() => {
                    let Ok(Some(call)) = shaken else { continue };
                    if let Caller::Node(name) = call.caller.clone() {
                        // One connection for each node, so that none can crowd out the others.
                        by_node.remove(&name).inspect(|earlier| earlier.abort());
                        by_node.retain(|_, call| !call.is_finished());
                        if by_node.len() < limits.nodes {
                            by_node.insert(name, calls.spawn(server.clone().attend(call)));
                        }
                    } else if let Ok(permit) = streams.clone().try_acquire_owned() {
                        let attended = server.clone().attend(call);
                        calls.spawn(async move {
                            attended.await;
                            drop(permit);
                        });
                    }
                }
            }
        }
    }

    async fn handshake(self: Arc<Self>, stream: TcpStream, from: SocketAddr) -> Option<Call> {
        let tls = self.tls.borrow().clone();
        let call = timeout(self.limits.greeting, tls.accept(stream))
            .await
            .ok()?;
        // Anybody can cause this, probes among them, so it must not fill a log.
        call.inspect_err(|error| tracing::debug!("refused {from}: {error}"))
            .ok()
    }

    async fn attend(self: Arc<Self>, call: Call) {
        let valid_for = call.valid_for;
        let Some((upgrade, purpose)) = self.converse(call).await else {
            return;
        };
        let Ok(connection) = upgrade.await else {
            return;
        };
        match purpose {
            Use::Splice(stream) => wire::splice(TokioIo::new(connection), stream).await,
            Use::Node(name, address) => {
                tracing::info!(node = name, %address, "connected");
                let hosted = self.nodes.clone().host(address, connection);
                let reason = match timeout(valid_for, hosted).await {
                    Ok(Ok(())) => "it closed the connection".to_owned(),
                    Ok(Err(error)) => describe(&error),
                    Err(_) => "its certificate expired".to_owned(),
                };
                tracing::info!(node = name, reason, "disconnected");
            }
        }
    }

    /// Answers the connection's one request.
    async fn converse(&self, call: Call) -> Option<(OnUpgrade, Use)> {
        let own = call.stream.get_ref().0.local_addr().ok()?;
        let granted = Mutex::new(None);
        let (caller, slot) = (&call.caller, &granted);
        let service = service_fn(move |request| async move {
            Ok::<_, Infallible>(match self.answer(caller, own, &request).await {
                Ok((response, purpose)) => {
                    *slot.lock() = Some((hyper::upgrade::on(request), purpose));
                    response
                }
                Err(refusal) => {
                    let mut response = refusal.into_response();
                    let headers = response.headers_mut();
                    headers.insert(header::CONNECTION, HeaderValue::from_static("close"));
                    response
                }
            })
        });
        let connection = http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(self.limits.greeting)
            .max_buf_size(wire::MAX_HEAD_BYTES as usize)
            .serve_connection(TokioIo::new(call.stream), service);
        connection.with_upgrades().await.ok()?;
        granted.into_inner()
    }

    async fn answer(
        &self,
        caller: &Caller,
        own: SocketAddr,
        request: &Request<Incoming>,
    ) -> Result<(Response<NoBody>, Use), Refusal> {
        if let Caller::Node(name) = caller {
            let (response, address) = welcome(request)?;
            // A node that has just registered may call before the watch has brought its Node.
            let mut members = self.members.clone();
            let admitted = timeout(
                self.limits.wait_for_node,
                members.wait_for(|it| it.admit(name)),
            );
            if !admitted.await.is_ok_and(|found| found.is_ok()) {
                let reason = format!("the cluster has no Node {name}");
                return Err(Refusal::new(StatusCode::FORBIDDEN, reason));
            }
            return Ok((response, Use::Node(name.clone(), address)));
        }
        let router = Router {
            server: self,
            nodes: &self.nodes,
            own,
            target: &wire::target_of(request)?,
        };
        let owner_only = request.headers().contains_key(wire::OWNER_ONLY);
        let opening = async {
            match caller {
                Caller::Replica => router.here(owner_only).await,
                _ => router.anywhere().await,
            }
        };
        let stream = timeout(self.limits.opening, opening)
            .await
            .map_err(|_| Refusal::new(StatusCode::GATEWAY_TIMEOUT, "no node answered"))??;
        Ok((Response::default(), Use::Splice(stream)))
    }
}

/// A node may offer itself, and ask for nothing else.
fn welcome(request: &Request<Incoming>) -> Result<(Response<NoBody>, IpAddr), Refusal> {
    let text = |name: &str| request.headers().get(name)?.to_str().ok();
    let is_upgrade =
        request.method() == http::Method::GET && text("upgrade") == Some(wire::PROTOCOL);
    let address = text(wire::NODE_ADDRESS).and_then(|address| address.parse().ok());
    let address = address.filter(|_| is_upgrade).ok_or_else(|| {
        let reason = format!("a node can only upgrade to {}", wire::PROTOCOL);
        Refusal::new(StatusCode::FORBIDDEN, reason)
    })?;
    let mut response = Response::default();
    *response.status_mut() = StatusCode::SWITCHING_PROTOCOLS;
    let headers = response.headers_mut();
    headers.insert(header::CONNECTION, HeaderValue::from_static("upgrade"));
    headers.insert(header::UPGRADE, HeaderValue::from_static(wire::PROTOCOL));
    Ok((response, address))
}
