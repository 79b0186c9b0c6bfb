//! The Ignition server: gives a machine that presents a pool's token that revision's payload.
//!
//! Requests are answered from memory. They cause no request to the API server, except to mark a
//! token as reached, once, for events, which are rate-limited, and to read the Machine of a valid token that names one.

mod body;
mod builder;
mod catalog;
mod connection_limit;
mod facts;
#[doc(hidden)]
pub mod fuzzing;
mod listener;
mod metrics;
mod programs;
mod protocol;

use std::sync::Arc;

use bytes::Bytes;
use hostel_api::{
    capi::Machine, hosted_cluster::HostedCluster, node_pool::NodePool, token_secret::MachineBearer,
};
use hostel_machine_config::PROGRAMS_URL_PATH;
use hostel_packages::Toolchain;
use hostel_reconcile::{
    Cache, Connection, Controller, Filter, ObjectKey, OfCluster, Queue, Referenced, Severity,
    plane_of,
};
use http::{HeaderMap, Response, request::Parts};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use tokio::net::TcpListener;

pub use self::listener::{Tls, TlsError, bind};

use self::{
    body::Body,
    catalog::{Catalog, Entry},
    connection_limit::ConnectionLimit,
    metrics::METRICS,
    programs::BinaryCache,
    protocol::Refusal,
};
use crate::{
    owner::PoolRef,
    tokens::{self, Credential, Token},
};

const WORKERS: usize = 4;

/// Serves the pools of all clusters, until dropped.
pub async fn serve(management: Connection, listener: TcpListener, tls: Tls) {
    serve_from(management, listener, tls, BinaryCache::new(None)).await;
}

/// [`serve`], with the agent and the Kubernetes programs for machines on AWS.
pub async fn serve_with_programs(
    management: Connection,
    listener: TcpListener,
    tls: Tls,
    toolchain: Toolchain,
) {
    serve_from(management, listener, tls, BinaryCache::new(Some(toolchain))).await;
}

async fn serve_from(
    management: Connection,
    listener: TcpListener,
    tls: Tls,
    binaries: BinaryCache,
) {
    let server = Arc::new(Server {
        binaries,
        tokens: management.cache_where(Filter::labels(tokens::SELECTOR)),
        pools: management.cache(),
        clusters: management.cache(),
        secrets: management.referenced(),
        config_maps: management.referenced(),
        management,
        catalog: Arc::default(),
        queue: Queue::new("ignition"),
    });
    server.subscribe();
    let answering = Arc::clone(&server);
    let listen = listener::listen(listener, tls, ConnectionLimit::default(), move |request| {
        Arc::clone(&answering).answer(request.into_parts().0)
    });
    tokio::join!(
        listen,
        Controller::on(server.queue.clone())
            .workers(WORKERS)
            .run(|key| server.reconcile(key))
    );
}

struct Server {
    management: Connection,
    tokens: Cache<Secret>,
    pools: Cache<NodePool>,
    clusters: Cache<HostedCluster>,
    secrets: Referenced<Secret>,
    config_maps: Referenced<ConfigMap>,
    catalog: Arc<Catalog>,
    binaries: BinaryCache,
    queue: Queue,
}

impl Server {
    fn subscribe(&self) {
        // Not left to the queue, so that a backlog never delays a revocation.
        let (secrets, catalog, queue) = (
            self.tokens.clone(),
            Arc::clone(&self.catalog),
            self.queue.clone(),
        );
        self.tokens.on_touch(move |secret| {
            let key = ObjectKey::of(secret);
            catalog.update(&key, || Token::from_secret(&*secrets.find(&key)?).ok());
            queue.push(key, "Secret");
        });

        let queue = self.queue.clone();
        let wake = move |keys: Vec<ObjectKey>| {
            keys.into_iter()
                .for_each(|key| queue.push(key, "payload input"))
        };
        let (catalog, on_pool) = (Arc::clone(&self.catalog), wake.clone());
        self.pools.on_change(move |old, new| {
            if let (None, Some(pool)) = (old, new) {
                let (plane, pool) = (plane_of(&pool.cluster()), PoolRef::of(&pool.metadata));
                on_pool(catalog.keys_in(&plane, |token| token.pool == pool));
            }
        });
        let (catalog, on_cluster) = (Arc::clone(&self.catalog), wake.clone());
        self.clusters.on_touch(move |cluster| {
            on_cluster(catalog.keys_in(&plane_of(&cluster.cluster()), |_| true));
        });
        let catalog = Arc::clone(&self.catalog);
        let on_input = move |input: &ObjectKey| wake(catalog.keys_reading(input));
        self.secrets.on_change(on_input.clone());
        self.config_maps.on_change(on_input);
    }

    fn owners(&self, token: &Token) -> Option<(Arc<NodePool>, Arc<HostedCluster>)> {
        let (pool, home) = self.pool_and_namespace(&token.pool)?;
        let cluster = self
            .clusters
            .get(&token.pool.namespace, &pool.spec.cluster_name)?;
        // Whoever may write Secrets in some other namespace must not get this cluster's pull secret.
        (home == token.namespace).then_some((pool, cluster))
    }

    /// A pool, and the control plane namespace that holds its tokens.
    fn pool_and_namespace(&self, pool: &PoolRef) -> Option<(Arc<NodePool>, String)> {
        let found = self.pools.get(&pool.namespace, &pool.name)?;
        let namespace = plane_of(&found.cluster());
        Some((found, namespace))
    }

    async fn answer(self: Arc<Self>, request: Parts) -> Response<Body> {
        if request.uri.path() == protocol::HEALTH_PATH {
            return Response::new(Body::Memory(Bytes::new()));
        }
        if let Some(sha256) = request.uri.path().strip_prefix(PROGRAMS_URL_PATH) {
            let outcome = self.program(sha256, &request.headers).await;
            if let Err(refusal) = outcome {
                self.note(None, Some(refusal));
            }
            return protocol::respond(outcome);
        }
        let bearer = protocol::bearer(request.uri.path(), &request.headers);
        let opened = async { self.open(&bearer?).await }.await;
        let (entry, outcome) = match opened {
            Ok((entry, credential)) => {
                let outcome = self.payload(&entry, &credential).await.map(Body::Memory);
                (Some(entry), outcome)
            }
            Err(Refusal::NoSuchPath) => (None, Err(Refusal::NoSuchPath)),
            Err(refusal) => (self.claimed(&request.headers), Err(refusal)),
        };
        self.note(entry.as_ref(), outcome.as_ref().err().copied());
        protocol::respond(outcome)
    }

    async fn open(&self, bearer: &[u8]) -> Result<(Entry, Credential), Refusal> {
        let Some(claim) = MachineBearer::claimed_by(bearer) else {
            return self.catalog.open(bearer).ok_or(Refusal::UnknownToken);
        };
        let opened = self
            .catalog
            .open_for(claim, bearer)
            .ok_or(Refusal::UnknownToken)?;
        // A cache might not know yet that the Machine has a Node, and so pods.
        let machine = self
            .management
            .get::<Machine>(claim.namespace, claim.name)
            .await
            .map_err(|_| Refusal::NotReady)?;
        let is_booting = |it: Machine| {
            it.metadata.uid.as_deref() == Some(claim.uid)
                && it.node_name().is_none()
                && it.metadata.deletion_timestamp.is_none()
        };
        machine
            .is_some_and(is_booting)
            .then_some(opened)
            .ok_or(Refusal::Spent)
    }

    /// Any pool's or booting machine's token opens every program: they are no secret, only large.
    async fn program(&self, sha256: &str, headers: &HeaderMap) -> Result<Body, Refusal> {
        let (entry, _) = self.open(&protocol::token(headers)?).await?;
        if entry.token.is_expired(Timestamp::now()) {
            return Err(Refusal::UnknownToken);
        }
        // A server that has just started may still be reading its programs.
        let path = self.binaries.file(sha256).ok_or(Refusal::NotReady)?;
        Body::of_file(&path).await.map_err(|_| Refusal::NotReady)
    }

    async fn payload(&self, entry: &Entry, credential: &Credential) -> Result<Bytes, Refusal> {
        if entry.token.is_expired(Timestamp::now()) {
            return Err(Refusal::UnknownToken);
        }
        let (pool, cluster) = self.owners(&entry.token).ok_or(Refusal::UnknownToken)?;
        let rendered = entry
            .state
            .lock()
            .rendered
            .clone()
            .ok_or(Refusal::NotReady)?;
        rendered
            .body(
                facts::registration(&pool, &cluster, &credential.bootstrap),
                &credential.bearer,
            )
            .await
            .ok_or(Refusal::NotReady)
    }

    fn claimed(&self, headers: &HeaderMap) -> Option<Entry> {
        let (pool, revision) = protocol::claim(headers)?;
        let (_, namespace) = self.pool_and_namespace(&pool)?;
        self.catalog.get(&ObjectKey::new(
            namespace,
            tokens::token_secret_name(&pool.name, revision),
        ))
    }

    /// Counts a request, and leaves its traces on the token Secret.
    fn note(&self, entry: Option<&Entry>, refusal: Option<Refusal>) {
        if let Some(refusal) = refusal {
            METRICS
                .refused
                .get_or_create(&[("code", refusal.status().as_str().to_owned())])
                .inc();
            METRICS
                .misses
                .inc_by(refusal.status().is_server_error().into());
        }
        let Some(Entry { token, state }) = entry else {
            return;
        };
        let key = ObjectKey::new(&token.namespace, &token.name);
        let mut state = state.lock();
        if refusal.is_none() {
            METRICS
                .served
                .get_or_create(&[("nodePool", token.pool.to_string())])
                .inc();
            if !std::mem::replace(&mut state.fetched, true) {
                self.queue.push(key.clone(), "payload fetched");
            }
        }
        let due = state.event_is_due(refusal);
        drop(state);
        if due && let Some(secret) = self.tokens.find(&key) {
            let (severity, reason, message) = match refusal {
                None => (
                    Severity::Normal,
                    "GetPayload",
                    "A machine fetched the payload".to_owned(),
                ),
                Some(refusal) => (
                    Severity::Warning,
                    "GetPayloadFailed",
                    format!("A request was refused: {refusal}"),
                ),
            };
            self.management.event(&*secret, severity, reason, message);
        }
    }
}
