//! Decides everything about one pool from plain data and the time.

mod machines;
mod pass;
mod progress;
mod status;
pub(crate) mod teardown;
#[cfg(test)]
mod tests;

use hostel_reconcile::{OfCluster, plane_of};
use std::collections::BTreeSet;
use std::sync::Arc;

use hostel_api::hosted_cluster::HostedCluster;
use hostel_api::node_pool::{NodePool, NodePoolStatus};
use hostel_api::version::KubeVersion;
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;

use self::pass::Pass;
use crate::capi::{Scope, fleet, platform};
use crate::condition;
use crate::config::{Config, ConfigError, Sources};
use crate::mirror::{ConfigCopy, Mirror, Role};
use crate::owned::Owned;
use crate::owner::PoolRef;
use crate::tokens::Credential;
use crate::tuning::{self, TuningError};
use crate::write::Writes;

/// The user's ConfigMaps, parsed. This is the costly part, so it is kept between passes.
pub struct Inputs {
    pub(crate) config: Result<Config, ConfigError>,
    pub(crate) tuning: Result<Vec<ConfigCopy>, TuningError>,
}

impl Inputs {
    pub fn read(cluster: &HostedCluster, pool: &NodePool, sources: &Sources) -> Self {
        Self {
            config: Config::read(cluster, pool, sources),
            tuning: tuning::copies(pool, sources),
        }
    }

    pub(crate) fn copies(&self) -> impl Iterator<Item = &ConfigCopy> {
        self.config
            .iter()
            .flat_map(|config| &config.copies)
            .chain(self.tuning.iter().flatten())
    }
}

/// Whether nodes could get the programs of the version in a pool's spec.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Programs {
    #[default]
    Available,
    Fetching(KubeVersion),
    Unavailable(String),
}

pub struct Observed {
    pub pool: Arc<NodePool>,
    pub cluster: Arc<HostedCluster>,
    pub ignition_ca: Option<String>,
    pub programs: Programs,
    pub inputs: Arc<Inputs>,
    pub owned: Owned,
    /// The names of [`Inputs::copies`] that a ConfigMap of any pool has.
    pub taken_names: BTreeSet<String>,
}

/// What to do, in the order of the fields.
pub struct Plan {
    /// The pool's metadata. It comes first: nothing may exist before the finalizer does.
    pub metadata: ObjectMeta,
    /// Each needs the one before it to have worked.
    pub ordered: Writes,
    pub independent: Writes,
    pub status: NodePoolStatus,
    /// When to plan again although nothing has changed.
    pub due: Option<Timestamp>,
}

pub(crate) fn control_plane_namespace(pool: &NodePool) -> String {
    plane_of(&pool.cluster())
}

pub fn plan(observed: &Observed, now: Timestamp, mint: &mut dyn FnMut() -> Credential) -> Plan {
    let Observed {
        pool,
        cluster,
        inputs,
        owned,
        ..
    } = observed;
    if let Some(plan) = teardown::mismatch(pool, owned, now) {
        return plan;
    }
    let owner = &PoolRef::of(&pool.metadata);
    let namespace = &control_plane_namespace(pool);
    let platform = platform::of(cluster, pool);
    let scope = Scope {
        cluster,
        pool,
        owner,
        namespace,
        platform: &*platform,
        owned,
    };
    let pass = Pass::new(scope, observed, now);

    let (mut ordered, mut independent) = (Writes::default(), Writes::default());
    // Only the CA shows that the control plane's namespace exists.
    if observed.ignition_ca.is_some() {
        let taken = observed.taken_names.clone();
        let mut mirror = Mirror {
            pool: owner,
            namespace,
            live: &owned.config_maps,
            taken,
        };
        if let Ok(copies) = &inputs.tuning {
            mirror.reflect(Role::TUNING, copies, &mut independent);
        }
        if let Ok(config) = &inputs.config {
            mirror.reflect(Role::CONFIG, &config.copies, &mut independent);
        }
    }
    if pass.pause.active {
        fleet::set_paused(owned, &owner.name, true, &mut independent);
    }
    let tokens_due = pass.write_target(mint, &mut ordered, &mut independent);

    let metadata = pass.metadata();
    let (status, status_due) = pass.status(&metadata);
    let due = [tokens_due, status_due, pass.pause.ends]
        .into_iter()
        .flatten()
        .min();
    Plan {
        metadata,
        ordered,
        independent,
        status,
        due,
    }
}

/// The plan for a pool whose cluster is missing or being deleted: say so, and change nothing.
pub(crate) fn without_cluster(pool: &NodePool, now: Timestamp) -> Plan {
    let cluster = &pool.spec.cluster_name;
    let message = format!("HostedCluster {cluster} does not exist, or is being deleted");
    Plan {
        metadata: pool.metadata.clone(),
        ordered: Writes::default(),
        independent: Writes::default(),
        status: status::with(pool, now, condition::READY, "ClusterNotFound", &message),
        due: None,
    }
}

/// The pool's last status, with the news that a write did not work.
pub(crate) fn failed(pool: &NodePool, now: Timestamp, error: &str) -> NodePoolStatus {
    status::with(
        pool,
        now,
        condition::RECONCILIATION_SUCCEEDED,
        "WriteFailed",
        error,
    )
}
