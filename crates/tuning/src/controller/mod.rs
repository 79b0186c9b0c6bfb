//! The operator's side of tuning.
//!
//! One queue judges pools and writes to the management cluster. Each hosted cluster has a queue
//! of its own for Tuneds and Profiles. The pool's stored record is all that passes between them.

mod access;
mod guest;
mod management;
mod pool;
mod profile;
mod stored;

use std::collections::HashMap;
use std::sync::Arc;

use hostel_api::conditions::{AS_EXPECTED, Conditions};
use hostel_api::hosted_cluster::HostedCluster;
use hostel_api::tuning_status::TUNING_SERVED;
use hostel_reconcile::{Connection, Controller, Guests, Next, ObjectKey, Queue};
use jiff::Timestamp;
use kube::api::ObjectMeta;
use parking_lot::Mutex;

use self::guest::Hosted;
use self::management::Management;

const MANAGER: &str = "hostel-tuning";
/// Value of the managed-by label on what is written to hosted clusters.
const OWNER: &str = "tuning";
const WORKERS: usize = 8;

#[derive(Debug, thiserror::Error)]
enum Error {
    #[error(transparent)]
    Api(#[from] hostel_reconcile::Error),
    #[error("ConfigMap {0} is from a later release of hostel; upgrade hostel to read it")]
    NewerRecord(ObjectKey),
    #[error("cannot evaluate the tuning: {0}")]
    Evaluation(#[from] tokio::task::JoinError),
    #[error("cannot encode or decode an object: {0}")]
    Encoding(#[from] serde_json::Error),
}

/// What both kinds of queue work with.
#[derive(Clone)]
struct Context {
    management: Management,
    /// Keyed by control plane namespace and pool name, which outlive the NodePool.
    pools: Queue,
    /// By control plane namespace: the hosted clusters whose caches are filled.
    hosted: Arc<Mutex<HashMap<String, Arc<Hosted>>>>,
}

impl Context {
    fn hosted(&self, namespace: &str) -> Option<Arc<Hosted>> {
        self.hosted.lock().get(namespace).cloned()
    }
}

/// Runs until it is dropped.
pub async fn run(management: Connection, guests: Guests) {
    let connection = management.as_manager(MANAGER);
    let context = Context {
        management: Management::new(&connection),
        pools: Queue::fair_by("tuning", |pool: &ObjectKey| pool.namespace.clone()),
        hosted: Arc::default(),
    };
    let clusters = connection.cache::<HostedCluster>();
    management::subscribe(&context);
    context.management.ready().await;

    let shard = connection.shard();
    let announcer = Controller::new("tuning-served")
        .reconciles(&clusters)
        .sharded(shard, clusters.tenancy())
        .workers(WORKERS);
    let judge = Controller::on(context.pools.clone())
        .sharded(shard, |key| context.management.tenancy(key))
        .rate_limited()
        .workers(WORKERS);
    tokio::join!(
        announcer.run(|key| announce(&connection, clusters.find(&key))),
        judge.run(|key| pool::reconcile(&context, key)),
        guests.for_each_intact(|guest| guest::serve(context.clone(), guest)),
    );
}

/// Lets the cluster's pools know that waiting for a verdict is not in vain.
async fn announce(
    connection: &Connection,
    cluster: Option<Arc<HostedCluster>>,
) -> Result<Next, Error> {
    if let Some(cluster) = cluster.filter(|cluster| cluster.metadata.deletion_timestamp.is_none()) {
        let mut status = cluster.status.clone().unwrap_or_default();
        let mut conditions = Conditions::new(&status.conditions, None, Timestamp::now());
        conditions.set(TUNING_SERVED, true, AS_EXPECTED, "");
        status.conditions = conditions.into_vec();
        connection.patch_status(&*cluster, &status).await?;
    }
    Ok(Next::Idle)
}

fn label<'a>(metadata: &'a ObjectMeta, key: &str) -> Option<&'a str> {
    metadata.labels.as_ref()?.get(key).map(String::as_str)
}

fn pairs<const N: usize>(pairs: [(&str, &str); N]) -> std::collections::BTreeMap<String, String> {
    pairs
        .into_iter()
        .map(|(key, value)| (key.to_owned(), value.to_owned()))
        .collect()
}
