//! What runs on each node: it publishes the node's NodeResourceTopology.

mod config;
mod fingerprint;
#[doc(hidden)]
pub mod fuzzing;
mod kubelet;
mod machine;
mod report;
pub(crate) mod simulated;
#[cfg(test)]
mod tests;

use std::{convert::Infallible, future::pending, path::PathBuf, time::Duration};

use hostel_api::{
    keys::MANAGED_BY,
    numa::{NodeResourceTopology, Topology},
};
use hostel_reconcile::{Cache, Connection, Filter, ObjectKey, is_applied};
use k8s_openapi::{api::core::v1::Node, apimachinery::pkg::apis::meta::v1::OwnerReference};
use kube::{Resource, ResourceExt, api::ObjectMeta};
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep, sleep_until};

pub(crate) use self::config::{PodPattern, TopologyManager};
pub use self::{
    config::Config,
    fingerprint::{Fingerprinting, fingerprint},
};
use self::{kubelet::Kubelet, machine::Machine};
use crate::objects::OWNER;
pub use hostel_api::numa::{POLICY_ATTRIBUTE, SCOPE_ATTRIBUTE};

pub const FINGERPRINT_ATTRIBUTE: &str = "nodeTopologyPodsFingerprint";

/// Label on an exporter's objects and on its reports.
pub const POOL_LABEL: &str = "hostel.dev/numa-pool";
const FINGERPRINT_ANNOTATION: &str = "topology.node.k8s.io/fingerprint";
const MANAGER: &str = "hostel-numa-exporter";

/// The kubelet announces nothing, and its checkpoint files lie among the pods' secrets. So changes
/// are noticed by asking its socket this often, which also bounds the rate of writes.
const GLANCE: Duration = Duration::from_millis(250);
const RETRY: Duration = Duration::from_secs(1);
const LONGEST_PERIOD: Duration = Duration::from_secs(365 * 24 * 3600);

#[derive(Debug, thiserror::Error)]
enum Error {
    #[error(transparent)]
    Sysfs(#[from] machine::SysfsError),
    #[error(transparent)]
    Kubelet(#[from] kubelet::KubeletError),
    #[error(transparent)]
    Api(#[from] hostel_reconcile::Error),
    #[error("the kubelet does not list pod {0}, so it has yet to learn of its pods")]
    KubeletIsStarting(ObjectKey),
    #[error("there is no Node {0}")]
    NoNode(String),
}

pub struct Options {
    pub node: String,
    /// The operator removes the reports of a pool that it no longer serves.
    pub pool: Option<String>,
    /// The pod that the exporter runs in. A list of pods that lacks it is not believed.
    pub pod: Option<ObjectKey>,
    pub sysfs: PathBuf,
    pub socket: PathBuf,
    /// Zero for no periodic reports.
    pub period: Duration,
    pub on_change: bool,
    pub fingerprinting: Fingerprinting,
    pub publish: bool,
    pub config: Config,
}

/// Decoding a whole Node would bring the code for all its fields into memory.
#[derive(Clone, Resource, Serialize, Deserialize)]
#[resource(inherit = Node)]
struct NodeName {
    metadata: ObjectMeta,
}

struct Exporter {
    options: Options,
    cluster: Connection,
    published: Cache<NodeResourceTopology>,
    kubelet: Kubelet,
    owner: Option<OwnerReference>,
}

/// Runs until it is dropped. `healthy` is told whether each attempt at a report succeeded.
pub async fn run(cluster: Connection, options: Options, healthy: impl Fn(bool)) -> Infallible {
    let mut exporter = Exporter {
        published: cluster.cache_where(Filter::name(&options.node)),
        cluster: cluster.as_manager(MANAGER),
        kubelet: Kubelet::new(options.socket.clone()),
        owner: None,
        options,
    };
    exporter.published.ready().await;
    let mut logged = String::new();
    let mut log = |state: String, is_good: bool| {
        match is_good {
            _ if state == logged => {}
            true => tracing::info!("{state}"),
            false => tracing::warn!("{state}"),
        }
        logged = state;
        healthy(is_good);
    };
    loop {
        let began = Instant::now();
        match exporter.refresh().await {
            Ok((machine, report)) => {
                log(format!("NUMA zones: {}", machine.len()), true);
                exporter.wait(began, &machine, &report).await;
            }
            Err(error) => {
                log(error.to_string(), false);
                sleep(RETRY).await;
            }
        }
    }
}

impl Exporter {
    async fn refresh(&mut self) -> Result<(Machine, NodeResourceTopology), Error> {
        let machine = machine::read(&self.options.sysfs)?;
        let topology = observe(&mut self.kubelet, &machine, &self.options).await?;
        tracing::trace!("{topology:?}");
        let node = &self.options.node;
        let mut report = NodeResourceTopology::new(node, topology);
        // The constructor adds one that is meant for the definition.
        report.metadata.annotations = None;
        if !self.options.publish {
            return Ok((machine, report));
        }
        let live = self.published.get("", node);
        // A report goes with its Node, and a later Node of that name has another UID.
        if live.is_none() || self.owner.is_none() {
            let found = self.cluster.get::<NodeName>("", node).await?;
            let found = found.ok_or_else(|| Error::NoNode(node.clone()))?;
            self.owner = found.owner_ref(&());
        }
        mark(&mut report, self.owner.clone(), self.options.pool.clone());
        if self
            .cluster
            .apply(&report, live.as_deref())
            .await?
            .is_some()
        {
            tracing::debug!("published a report");
        }
        Ok((machine, report))
    }

    /// Returns when there is a reason for another report.
    async fn wait(&mut self, last: Instant, machine: &Machine, report: &NodeResourceTopology) {
        let Self {
            options,
            published,
            kubelet,
            ..
        } = self;
        let options = &*options;
        sleep(GLANCE).await;
        let changed = async {
            while (observe(kubelet, machine, options).await).is_ok_and(|now| now == report.spec) {
                sleep(GLANCE).await;
            }
        };
        let disturbed = async {
            let mut changes = published.changes();
            while (published.get("", &options.node)).is_some_and(|live| is_applied(report, &live)) {
                changes.next().await;
            }
        };
        tokio::select! {
            () = sleep_until(last + options.period.min(LONGEST_PERIOD)), if !options.period.is_zero() => {}
            () = changed, if options.on_change => {}
            () = disturbed, if options.publish => {}
            else => pending().await,
        }
    }
}

async fn observe(
    kubelet: &mut Kubelet,
    machine: &Machine,
    options: &Options,
) -> Result<Topology, Error> {
    let pods = kubelet.pods().await?;
    // Just after a restart the kubelet answers as if everything were free.
    if let Some(own) = &options.pod
        && !pods
            .iter()
            .any(|pod| pod.name == own.name && pod.namespace == own.namespace)
    {
        return Err(Error::KubeletIsStarting(own.clone()));
    }
    let allocatable = kubelet.allocatable().await?;
    Ok(report::report(
        machine,
        &allocatable,
        &pods,
        &options.config,
        options.fingerprinting,
    ))
}

fn mark(report: &mut NodeResourceTopology, owner: Option<OwnerReference>, pool: Option<String>) {
    report.owner_references_mut().extend(owner);
    let labels = report.labels_mut();
    labels.insert(MANAGED_BY.to_owned(), OWNER.to_owned());
    labels.extend(pool.map(|pool| (POOL_LABEL.to_owned(), pool)));
    let mut attributes = report.spec.attributes.iter();
    if let Some(found) = attributes.find(|it| it.name == FINGERPRINT_ATTRIBUTE) {
        let value = found.value.clone();
        report
            .annotations_mut()
            .insert(FINGERPRINT_ANNOTATION.to_owned(), value);
    }
}
