//! A pool's Cluster API objects. To them a revision is a Secret's name and a version.

mod aws;
pub(crate) mod fleet;
pub(crate) mod health;
mod local;
pub(crate) mod marks;
pub(crate) mod platform;
pub(crate) mod size;

use std::collections::BTreeMap;

use hostel_api::capi::Machine;
use hostel_api::hosted_cluster::HostedCluster;
use hostel_api::infra::UserMachine;
pub use hostel_api::keys::{RELEASE_VERSION, handshake};
use hostel_api::names;
use hostel_api::node_pool::NodePool;
use kube::Resource;
pub(crate) use size::share;
pub use size::{desired_replicas, in_place_budget, kept_size, replace_budget};

use crate::owned::Owned;
use crate::owner::PoolRef;
use platform::Platform;

/// Label on Machines that their platform may take away at any time.
const INTERRUPTIBLE: &str = "hypershift.openshift.io/interruptible-instance";

/// The name of the pool's machine template, which changes exactly when its machines would differ.
/// `None` where hostel makes no machines.
pub fn template(cluster: &HostedCluster, pool: &NodePool) -> Option<String> {
    platform::of(cluster, pool)
        .template()
        .map(|template| template.name)
}

/// A Machine that waits for its user to join it. Nobody may ever do so, so it counts as no node.
pub fn is_open_invitation(machine: &Machine) -> bool {
    machine.node_name().is_none() && machine.spec.infrastructure_ref.kind == UserMachine::kind(&())
}

/// What the builders of Cluster API objects read.
#[derive(Clone, Copy)]
pub(crate) struct Scope<'a> {
    pub cluster: &'a HostedCluster,
    pub pool: &'a NodePool,
    pub owner: &'a PoolRef,
    /// The control plane namespace.
    pub namespace: &'a str,
    pub platform: &'a dyn Platform,
    pub owned: &'a Owned,
}

impl Scope<'_> {
    /// False where users bring the machines.
    pub fn makes_machines(&self) -> bool {
        self.pool.platform().makes_machines()
    }

    /// The name by which Cluster API knows the cluster.
    fn cluster_name(&self) -> &str {
        infra_id(self.cluster)
    }

    /// Selects this pool's Machines and no others.
    fn selector(&self) -> BTreeMap<String, String> {
        let cluster = format!("{}-{}", self.cluster_name(), self.pool.spec.cluster_name);
        let label = names::shorten(&cluster, &self.owner.name, 43);
        [(label.clone(), label)].into()
    }
}

/// Empty until the control plane has chosen one.
pub(crate) fn infra_id(cluster: &HostedCluster) -> &str {
    cluster.spec.infra_id.as_deref().unwrap_or_default()
}

/// A duration in whole seconds, rounded up: 0 would mean "for ever".
fn seconds(text: &str) -> Option<i32> {
    let seconds = hostel_api::duration::parse(text)
        .ok()?
        .as_nanos()
        .div_ceil(1_000_000_000);
    Some(i32::try_from(seconds).unwrap_or(i32::MAX))
}
