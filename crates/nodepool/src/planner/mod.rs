//! Decides everything about one pool from plain data and the time.

mod choice;
mod deferral;
mod events;
mod machines;
mod progress;
mod status;
pub mod teardown;
#[cfg(test)]
mod tests;

use hostel_api::conditions;
use hostel_reconcile::{OfCluster, Write, Writes, plane_of};
use std::collections::BTreeSet;
use std::sync::Arc;

use hostel_api::hosted_cluster::HostedCluster;
use hostel_api::node_pool::{NodePool, NodePoolStatus};
use hostel_api::version::KubeVersion;
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;

use self::choice::Choice;
pub use self::choice::{Hold, Target};
use crate::capi::{Scope, fleet, platform};
use crate::checks::Consequence;
use crate::condition;
use crate::config::{Config, ConfigError, Sources};
use crate::mirror::{ConfigCopy, Mirror, Role};
use crate::owned::Owned;
use crate::owner::PoolRef;
use crate::revision::PackedRevision;
use crate::tokens::Credential;
use crate::tuning::{self, TuningError};

/// The user's ConfigMaps, parsed. This is the costly part, so it is kept between reconciles.
pub struct Inputs {
    pub(crate) config: Result<Config, ConfigError>,
    pub(crate) tuning: Result<Vec<ConfigCopy>, TuningError>,
    /// The names of the cluster's core ConfigMaps.
    core: BTreeSet<String>,
}

impl Inputs {
    pub fn read(cluster: &HostedCluster, pool: &NodePool, sources: &Sources) -> Self {
        Self {
            config: Config::read(cluster, pool, sources),
            tuning: tuning::copies(pool, sources),
            core: sources.core_names(),
        }
    }

    /// The revision that the pool asks for, if its configuration and release are valid.
    pub fn revision(&self) -> Option<&PackedRevision> {
        self.config.as_ref().ok()?.revision.as_ref()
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
    /// See [`HostedCluster::holds_back`].
    pub awaits_wave: bool,
    pub inputs: Arc<Inputs>,
    pub owned: Owned,
    /// The names of [`Inputs::copies`] that a ConfigMap of any pool has.
    pub taken_names: BTreeSet<String>,
}

pub type Plan = hostel_reconcile::Plan<Reasons>;

/// What the planner decided about a pool's nodes. `hostel plan` compares it before and after an edit.
#[derive(Clone, Default)]
pub struct Reasons {
    /// What is wrong with the pool's spec or configuration.
    pub refusals: Vec<String>,
    pub hold: Option<Hold>,
    pub is_paused: bool,
    /// What the spec asks new machines to get. `None` if that cannot be read.
    pub wanted: Option<Target>,
    /// What they do get: while the pool is held or paused, what they got before.
    pub target: Option<Target>,
    /// How many machines it is to have. `None` where users bring them.
    pub size: Option<i32>,
    /// Whether some node runs another revision than the target.
    pub has_outdated_nodes: bool,
    /// Why a rollout that has begun is not getting on.
    pub stuck: Option<String>,
    /// The fields that have no effect.
    pub unsupported: Vec<String>,
}

/// The plan that gives `pool` this metadata and status, and does nothing else.
fn settling(
    pool: &Arc<NodePool>,
    metadata: ObjectMeta,
    status: NodePoolStatus,
    now: Timestamp,
) -> Plan {
    let mut plan = Plan::default();
    if metadata != pool.metadata {
        plan.first
            .push(Write::edit(pool, |it| it.metadata = metadata));
    }
    plan.status = events::write_status(pool, status);
    let pool = pool.clone();
    plan.on_failure = Some(Box::new(move |error| {
        let (kind, error) = (condition::RECONCILIATION_SUCCEEDED, error.to_string());
        events::write_status(&pool, status::with(&pool, now, kind, "WriteFailed", &error))
    }));
    plan
}

/// The plan that changes nothing, and says why the pool is not Ready.
fn not_ready(pool: &Arc<NodePool>, now: Timestamp, reason: &str, message: &str) -> Plan {
    let status = status::with(pool, now, condition::READY, reason, message);
    settling(pool, pool.metadata.clone(), status, now)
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
    let choice = Choice::new(scope, observed, now);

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
    if choice.pause.active {
        fleet::set_paused(owned, &owner.name, true, &mut independent);
    }
    let tokens_due = choice.write_target(mint, &mut ordered, &mut independent);

    let metadata = choice.metadata();
    let (status, status_due) = choice.status(&metadata);
    let due = [tokens_due, status_due, choice.pause.ends]
        .into_iter()
        .flatten()
        .min();
    let refused = choice
        .findings
        .iter()
        .filter(|it| it.consequence == Consequence::Refuse);
    let mut refusals = Vec::from_iter(refused.map(|it| it.message.clone()));
    if let Programs::Unavailable(why) = &observed.programs {
        refusals.push(why.clone());
    }
    let blocked = conditions::find(&status.conditions, condition::ROLLOUT_BLOCKED);
    let reasons = Reasons {
        refusals,
        is_paused: choice.pause.active,
        size: scope.makes_machines().then(|| choice.wanted_replicas()),
        stuck: blocked
            .filter(|_| choice.hold.is_none())
            .map(|it| it.message.clone()),
        has_outdated_nodes: (choice.target.iter().flat_map(|it| &it.revision))
            .any(|it| choice.has_nodes_off(&it.id)),
        unsupported: choice.unsupported(),
        hold: choice.hold,
        wanted: choice.wanted,
        target: choice.target,
    };
    Plan {
        ordered,
        independent,
        due,
        reasons,
        ..settling(pool, metadata, status, now)
    }
}

/// The plan for a pool whose cluster is missing or being deleted: say so, and change nothing.
pub(crate) fn without_cluster(pool: &Arc<NodePool>, now: Timestamp) -> Plan {
    let cluster = &pool.spec.cluster_name;
    let message = format!("HostedCluster {cluster} does not exist, or is being deleted");
    not_ready(pool, now, "ClusterNotFound", &message)
}
