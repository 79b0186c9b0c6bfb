//! What pools need inside their hosted cluster: bootstrap tokens, and labels and taints on Nodes.

mod bootstrap;
mod marks;
mod node_plan;

use std::{collections::HashSet, fmt, sync::Arc};

use hostel_api::{capi::Machine, keys, node_pool::NodePool};
use hostel_reconcile::{
    Cache, Connection, Controller, Filter, Guest, Guests, Next, OfCluster, Queue, merge_patch,
    plane_of,
};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Node, Secret};
use kube::ResourceExt;
use serde_json::json;

pub use self::marks::Marks;
pub(crate) use self::marks::new_taint;
use self::node_plan::{NodeMarks, Record, Step};
use crate::{
    owner::{PoolRef, annotation},
    queues::Queues,
    tokens::{self, Token},
};

/// Annotation on a Machine with its [`Record`].
const RECORD: &str = "hostel.dev/node-marks";
/// For each hosted cluster.
const WORKERS: usize = 4;

/// Serves every hosted cluster, until dropped.
pub async fn run(management: Connection, guests: Guests) {
    let sources = Sources {
        tokens: management.cache_where(Filter::labels(tokens::SELECTOR)),
        pools: management.cache(),
        machines: management.cache(),
        management,
    };
    let queues = Queues::new("nodepool-guest");
    sources.subscribe(&queues);
    sources.tokens.ready().await;
    sources.pools.ready().await;
    sources.machines.ready().await;
    let serve = |guest: Guest| {
        let queue = queues.open(&guest.control_plane_namespace);
        GuestSync::new(sources.clone(), guest).run(queue)
    };
    guests.for_each(serve).await;
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum Work {
    Tokens,
    Node(String),
}

impl fmt::Display for Work {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tokens => write!(f, "bootstrap tokens"),
            Self::Node(name) => write!(f, "Node {name}"),
        }
    }
}

#[derive(Debug, thiserror::Error)]
enum Error {
    #[error(transparent)]
    Request(#[from] hostel_reconcile::Error),
    #[error("annotation {RECORD} of its Machine cannot be read: {0}")]
    Record(#[from] serde_json::Error),
}

impl Queues<Work> {
    fn push_node_of(&self, machine: &Machine, cause: &'static str) {
        if let Some(node) = machine.node_name() {
            self.push(
                machine.metadata.namespace.as_deref(),
                Work::Node(node.to_owned()),
                cause,
            );
        }
    }
}

/// The management cluster's side, which alone says what a Node should have.
#[derive(Clone)]
struct Sources {
    management: Connection,
    tokens: Cache<Secret>,
    pools: Cache<NodePool>,
    machines: Cache<Machine>,
}

impl Sources {
    fn subscribe(&self, queues: &Queues<Work>) {
        let on_token = queues.clone();
        self.tokens.on_touch(move |secret| {
            on_token.push(secret.metadata.namespace.as_deref(), Work::Tokens, "Secret")
        });
        let on_machine = queues.clone();
        self.machines
            .on_touch(move |machine| on_machine.push_node_of(machine, "Machine"));
        let (on_pool, machines) = (queues.clone(), self.machines.clone());
        self.pools.on_change(move |old, new| {
            let Some(pool) = new.filter(|new| old.is_none_or(|old| old.spec != new.spec)) else {
                return;
            };
            for machine in machines.in_namespace(&plane_of(&pool.cluster())) {
                on_pool.push_node_of(&machine, "NodePool");
            }
        });
    }
}

struct GuestSync {
    sources: Sources,
    guest: Guest,
    secrets: Cache<Secret>,
    nodes: Cache<Node>,
}

impl GuestSync {
    fn new(sources: Sources, guest: Guest) -> Self {
        let ours = Filter::labels(format!("{}={}", keys::MANAGED_BY, bootstrap::MANAGER));
        let secrets = guest
            .connection
            .cache_where(ours.in_namespace(bootstrap::NAMESPACE));
        Self {
            sources,
            secrets,
            nodes: guest.connection.cache(),
            guest,
        }
    }

    async fn run(self, queue: Arc<Queue<Work>>) {
        // A cluster whose Nodes cannot be listed still needs its tokens.
        queue.follow(&self.nodes, |old, new| {
            new.or(old).map(|it| Work::Node(it.name_any()))
        });
        Controller::on(Queue::clone(&queue))
            .watches(&self.secrets, |_| [Work::Tokens])
            .starts_with(Work::Tokens)
            .workers(WORKERS)
            .run(|work| self.reconcile(work))
            .await;
    }

    async fn reconcile(&self, work: Work) -> Result<Next, Error> {
        match work {
            Work::Tokens => self.sync_tokens().await,
            Work::Node(name) => self.sync_node(&name).await.map(|()| Next::Idle),
        }
    }

    async fn sync_tokens(&self) -> Result<Next, Error> {
        let now = Timestamp::now();
        let stored = self
            .sources
            .tokens
            .in_namespace(&self.guest.control_plane_namespace);
        let tokens = stored
            .iter()
            .filter_map(|secret| Token::from_secret(secret).ok());
        let tokens: Vec<_> = tokens.filter(|token| !token.is_expired(now)).collect();

        // One refused write must neither keep another pool out nor a revoked token in.
        let mut outcome = Ok(());
        let mut wanted = HashSet::new();
        for secret in tokens.iter().flat_map(bootstrap::secrets) {
            let live = self.secrets.get(bootstrap::NAMESPACE, &secret.name_any());
            outcome = outcome.and(
                self.guest
                    .connection
                    .apply(&secret, live.as_deref())
                    .await
                    .map(drop),
            );
            wanted.insert(secret.name_any());
        }
        for secret in self.secrets.all() {
            if !wanted.contains(&secret.name_any()) {
                outcome = outcome.and(self.guest.connection.delete(&*secret).await);
            }
        }
        outcome?;
        Ok(Next::at(
            tokens.iter().filter_map(|token| token.expires_at).min(),
        ))
    }

    async fn sync_node(&self, name: &str) -> Result<(), Error> {
        let Some(node) = self.nodes.get("", name) else {
            return Ok(());
        };
        let Some((machine, pool)) = self.origin_of(&node) else {
            return Ok(());
        };
        let programs = annotation(&node.metadata, keys::PROGRAMS).filter(|it| it.len() <= 64);
        if programs != annotation(&machine.metadata, keys::PROGRAMS) {
            let patch = json!({"metadata": {"annotations": {keys::PROGRAMS: programs}}});
            self.sources.management.patch(&*machine, patch).await?;
        }
        let record: Option<Record> = annotation(&machine.metadata, RECORD)
            .map(serde_json::from_str)
            .transpose()?;
        let current = NodeMarks {
            labels: node.labels().clone(),
            taints: node
                .spec
                .as_ref()
                .and_then(|spec| spec.taints.clone())
                .unwrap_or_default(),
        };
        let as_node = |marks: &NodeMarks| json!({"metadata": {"labels": marks.labels}, "spec": {"taints": marks.taints}});

        let uid = node.uid().unwrap_or_default();
        for step in node_plan::plan(&Marks::of(&pool), &uid, &current, record.as_ref()) {
            match step {
                Step::Record(record) => {
                    let patch = json!({"metadata": {"annotations": {RECORD: serde_json::to_string(&record)?}}});
                    self.sources.management.patch(&*machine, patch).await?;
                }
                Step::Node(target) => {
                    let patch =
                        merge_patch(&as_node(&current), &as_node(&target)).unwrap_or(json!({}));
                    self.guest.connection.patch_unchanged(&*node, patch).await?;
                }
            }
        }
        Ok(())
    }

    /// By the Machine's word: a Node can write any pool's name into its own labels.
    fn origin_of(&self, node: &Node) -> Option<(Arc<Machine>, Arc<NodePool>)> {
        let provider_id = node.spec.as_ref()?.provider_id.as_ref()?;
        let machines = self
            .sources
            .machines
            .in_namespace(&self.guest.control_plane_namespace);
        let machine = machines.into_iter().find(|machine| {
            machine.node_name() == node.metadata.name.as_deref()
                && machine.spec.provider_id.as_ref() == Some(provider_id)
        })?;
        let pool = PoolRef::owner_of(&machine.metadata)?;
        Some((
            machine,
            self.sources.pools.get(&pool.namespace, &pool.name)?,
        ))
    }
}
