//! What the management cluster's objects say about themselves, boiled down to a state and what each waits for.

mod dump;
mod feed;
pub mod logs;
mod plane_logs;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use hostel_api::capi::{self, AddressType, Machine};
use hostel_api::conditions::{self, Condition};
use hostel_api::hosted_cluster::{
    HostedCluster,
    policies::{BackupStatus, FINAL_BACKUP, UpgradeState, UpgradeStatus, WAITING_FOR_WAVE},
    recovery,
    sleep::{ASLEEP, SleepState, SleepStatus},
};
use hostel_api::keys;
use hostel_api::node_pool::{AutoScaling, NodePool, PlatformType};
use hostel_api::version::Release;
use hostel_reconcile::ObjectKey;
use hostel_scaler::Claim;
use jiff::{Timestamp, tz::TimeZone};
use kube::api::ObjectMeta;
use serde::Serialize;

pub use self::{
    dump::{Dump, connect},
    feed::{Feed, Look, watch},
    plane_logs::{AUDIT, PlaneLogs},
};

const NOT_SEEN: &str = "waiting for the operator";
/// When one of these is False, only the user can help.
const VERDICTS: &[&str] = &[
    "SupportedVersionSkew",
    "ValidArchPlatform",
    "ValidConfiguration",
    "ValidMachineConfig",
    "ValidPlatformConfig",
    "ValidReleaseImage",
    "ValidTuningConfig",
];
/// Reasons for which a pool that has all its nodes is not Ready.
const DEGRADED: &[&str] = &["InplaceUpgradeFailed", "MachineStuck", "TuningNotApplied"];
/// Conditions worth showing when they have this status, whatever the state.
const WARNINGS: &[(&str, &str)] = &[
    ("ClusterNetworkCIDRConflict", "True"),
    ("ReconciliationActive", "False"),
    ("ReconciliationSucceeded", "False"),
    ("RefreshAvailable", "True"),
    ("RolloutBlocked", "True"),
    (hostel_api::hosted_cluster::controls::ROTATING, "True"),
    (recovery::UNKNOWN_HOSTS, "True"),
    ("SizeSpecified", "False"),
    ("TuningApplied", "False"),
    ("UnsupportedFields", "True"),
    ("ValidGeneratedPayload", "False"),
];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub enum State {
    Ready,
    Asleep,
    /// For its wave.
    Waiting,
    Pending,
    Updating,
    Degraded,
    Blocked,
    Deleting,
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Standing {
    pub namespace: String,
    pub name: String,
    pub state: State,
    pub waiting_for: Option<String>,
    pub warnings: Vec<String>,
}

#[derive(Debug, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Overview {
    pub clusters: Vec<ClusterView>,
    pub pools_without_cluster: Vec<PoolView>,
}

#[derive(Debug, Serialize)]
pub struct ClusterView {
    #[serde(flatten)]
    pub standing: Standing,
    pub platform: PlatformType,
    pub version: Option<String>,
    pub endpoint: Option<String>,
    pub sleep: Option<SleepStatus>,
    pub backup: Option<BackupStatus>,
    pub upgrade: Option<UpgradeStatus>,
    pub pools: Vec<PoolView>,
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct PoolView {
    #[serde(flatten)]
    pub standing: Standing,
    pub version: Option<String>,
    pub simulated: bool,
    #[serde(skip)]
    pub makes_machines: bool,
    pub replicas: Option<i32>,
    pub auto_scaling: Option<AutoScaling>,
    pub ready_replicas: i32,
    /// The workload that the scaler keeps the pool's nodes for.
    pub workload: Option<WorkloadView>,
    /// Since when the scaler keeps them for the next workload.
    pub warm_since: Option<Timestamp>,
    pub machines: Vec<MachineView>,
}

#[derive(Debug, Serialize)]
pub struct WorkloadView {
    pub kind: String,
    pub namespace: String,
    pub name: String,
}

#[derive(Debug, Serialize)]
pub struct MachineView {
    #[serde(flatten)]
    pub standing: Standing,
    pub node: Option<String>,
    pub address: Option<String>,
    /// The revision that it booted from.
    pub revision: Option<String>,
    pub version: Option<String>,
}

/// One object's conditions.
struct Reported<'a> {
    meta: &'a ObjectMeta,
    conditions: &'a [Condition],
}

impl Reported<'_> {
    fn when(&self, kind: &str, status: &str) -> Option<String> {
        let found = conditions::find(self.conditions, kind)
            .filter(|condition| condition.status == status)?;
        Some(match found.message.as_str() {
            "" => format!("{kind} is {status} ({})", found.reason),
            message => message.to_owned(),
        })
    }

    fn unless(&self, kind: &str) -> Option<String> {
        self.when(kind, "False")
            .or_else(|| self.when(kind, "Unknown"))
    }

    /// `ready` is the condition that sums the object up. `if_ready` may still find it wanting.
    fn standing(
        &self,
        ready: &str,
        if_ready: impl FnOnce() -> Option<(State, String)>,
    ) -> Standing {
        let verdicts = VERDICTS.iter().filter_map(|kind| self.when(kind, "False"));
        let summary = conditions::find(self.conditions, ready);
        let is_current = summary.is_some_and(|summary| {
            summary
                .observed_generation
                .is_none_or(|seen| Some(seen) >= self.meta.generation)
        });
        let unsettled = if self.meta.deletion_timestamp.is_some() {
            let finalizers = || {
                format!(
                    "waiting for finalizers: {}",
                    self.meta
                        .finalizers
                        .as_deref()
                        .unwrap_or_default()
                        .join(", ")
                )
            };
            let explained = self
                .unless(ready)
                .filter(|_| summary.is_some_and(|summary| summary.reason == "Deleting"));
            Some((State::Deleting, explained.unwrap_or_else(finalizers)))
        } else if let Some(verdict) = verdicts
            .clone()
            .next()
            .filter(|_| is_current || summary.is_none())
        {
            Some((State::Blocked, verdict))
        } else if !is_current {
            Some((State::Pending, NOT_SEEN.to_owned()))
        } else {
            let state = match summary.is_some_and(|it| DEGRADED.contains(&&*it.reason)) {
                true => State::Degraded,
                false => State::Pending,
            };
            self.unless(ready).map(|why| (state, why)).or_else(if_ready)
        };
        let (state, waiting_for) =
            unsettled.map_or((State::Ready, None), |(state, why)| (state, Some(why)));
        let warnings = verdicts.chain(
            WARNINGS
                .iter()
                .filter_map(|(kind, status)| self.when(kind, status)),
        );
        let mut said = BTreeSet::from_iter(waiting_for.clone());
        let warnings = warnings
            .filter(|warning| said.insert(warning.clone()))
            .collect();
        let ObjectKey { namespace, name } = ObjectKey::from_meta(self.meta);
        Standing {
            namespace,
            name,
            state,
            waiting_for,
            warnings,
        }
    }
}

impl Standing {
    pub fn key(&self) -> ObjectKey {
        ObjectKey::new(&self.namespace, &self.name)
    }
}

impl Overview {
    pub fn of(
        clusters: &[Arc<HostedCluster>],
        pools: &[Arc<NodePool>],
        machines: &[Arc<Machine>],
    ) -> Self {
        let mut machines_of: BTreeMap<ObjectKey, Vec<MachineView>> = BTreeMap::new();
        for machine in machines {
            if let Some(pool) = ObjectKey::annotated(&**machine, keys::NODE_POOL) {
                machines_of
                    .entry(pool)
                    .or_default()
                    .push(machine_view(machine));
            }
        }
        let asleep = clusters
            .iter()
            .filter(|it| it.sleep_state() == SleepState::Asleep);
        let asleep = BTreeSet::from_iter(asleep.map(|it| ObjectKey::of(&**it)));
        let mut pools_of: BTreeMap<ObjectKey, Vec<PoolView>> = BTreeMap::new();
        for pool in pools {
            let key = ObjectKey::of(&**pool);
            let mut view = pool_view(pool, machines_of.remove(&key).unwrap_or_default());
            if asleep.contains(&ObjectKey::new(&key.namespace, &pool.spec.cluster_name))
                && view.machines.is_empty()
                && matches!(view.standing.state, State::Ready | State::Pending)
            {
                (view.standing.state, view.standing.waiting_for) = (State::Asleep, None);
            }
            pools_of
                .entry(ObjectKey::new(key.namespace, &pool.spec.cluster_name))
                .or_default()
                .push(view);
        }
        for (pool, machines) in machines_of {
            let plane = machines.first().map(|it| it.standing.namespace.clone());
            let cluster = clusters.iter().map(|it| ObjectKey::of(&**it)).find(|it| {
                it.namespace == pool.namespace && Some(hostel_reconcile::plane_of(it)) == plane
            });
            if let Some(cluster) = cluster {
                let view = abandoned_view(pool, machines);
                pools_of.entry(cluster).or_default().push(view);
            }
        }
        let view = |cluster: &Arc<HostedCluster>| {
            cluster_view(
                cluster,
                pools_of
                    .remove(&ObjectKey::of(&**cluster))
                    .unwrap_or_default(),
            )
        };
        let clusters = clusters.iter().map(view).collect();
        Self {
            clusters,
            pools_without_cluster: pools_of.into_values().flatten().collect(),
        }
    }

    pub fn cluster(&self, key: &ObjectKey) -> Option<&ClusterView> {
        self.clusters
            .iter()
            .find(|cluster| cluster.standing.key() == *key)
    }

    pub fn pool(&self, key: &ObjectKey) -> Option<&PoolView> {
        let mut pools = self
            .clusters
            .iter()
            .flat_map(|cluster| &cluster.pools)
            .chain(&self.pools_without_cluster);
        pools.find(|pool| pool.standing.key() == *key)
    }
}

impl PoolView {
    /// What the pool waits for, with one machine's reason as an example.
    pub fn explain(&self) -> Option<String> {
        let waits = self.standing.waiting_for.as_ref()?;
        let example = self.machines.iter().find_map(|machine| {
            Some((
                &machine.standing.name,
                machine.standing.waiting_for.as_ref()?,
            ))
        });
        let example = example
            .filter(|(name, _)| !waits.contains(*name))
            .map(|(name, why)| format!(" (machine {name}: {why})"));
        Some(format!(
            "pool {}: {waits}{}",
            self.standing.name,
            example.unwrap_or_default()
        ))
    }
}

fn cluster_view(cluster: &HostedCluster, pools: Vec<PoolView>) -> ClusterView {
    let status = cluster.status.clone().unwrap_or_default();
    let reported = Reported {
        meta: &cluster.metadata,
        conditions: &status.conditions,
    };
    let mut standing = reported.standing("Available", || {
        let degraded = reported
            .when("Degraded", "True")
            .map(|why| (State::Degraded, why));
        degraded.or_else(|| Some((State::Updating, reported.when("Progressing", "True")?)))
    });
    if (cluster.data_loss().is_some() || cluster.has_moved()) && standing.state == State::Pending {
        standing.state = State::Blocked;
    }
    add_policies(&mut standing, cluster);
    // A local cluster runs the pinned packages, for which there is nothing later.
    if let Ok(Release { version, .. }) = cluster.spec.release.image.parse()
        && version.has_ended(TimeZone::UTC.to_datetime(Timestamp::now()).date())
        && cluster.spec.platform.type_ != PlatformType::Local
    {
        let warning =
            format!("Kubernetes {version} is past its end of life and gets no fixes; upgrade it");
        standing.warnings.push(warning);
    }
    ClusterView {
        standing,
        platform: cluster.spec.platform.type_,
        sleep: status.sleep,
        backup: status.backup,
        upgrade: status.upgrade,
        version: status
            .version
            .as_ref()
            .map(|version| version.current().to_owned()),
        endpoint: status
            .control_plane_endpoint
            .map(|at| format!("https://{}:{}", at.host, at.port)),
        pools,
    }
}

/// What sleep, waves and backups make of a cluster's standing.
fn add_policies(standing: &mut Standing, cluster: &HostedCluster) {
    let available = cluster
        .status
        .as_ref()
        .and_then(|it| conditions::find(&it.conditions, "Available"));
    let sleep = match (cluster.sleep_state(), standing.state) {
        (SleepState::Asleep, State::Pending) if available.is_some_and(|it| it.reason == ASLEEP) => {
            Some((State::Asleep, "a request or `hostel wake` wakes it"))
        }
        (SleepState::Asleep, State::Ready) => Some((
            State::Updating,
            "its control plane runs for an upgrade or a rotation",
        )),
        (SleepState::Draining, State::Ready) => {
            Some((State::Updating, "its nodes are being removed for sleep"))
        }
        (SleepState::Waking, State::Ready | State::Pending)
            if available.is_some_and(|it| it.reason == ASLEEP || it.status == "True") =>
        {
            Some((State::Pending, "it is waking"))
        }
        _ => None,
    };
    if let Some((state, why)) = sleep {
        (standing.state, standing.waiting_for) = (state, Some(why.to_owned()));
    }
    if let Some(upgrade) = cluster.upgrade() {
        let words = format!("upgrade in wave {}: {}", upgrade.wave, upgrade.message);
        match (upgrade.state, standing.state) {
            (UpgradeState::Waiting, State::Ready) => {
                (standing.state, standing.waiting_for) = (State::Waiting, Some(words))
            }
            (UpgradeState::Failed, State::Ready) => {
                (standing.state, standing.waiting_for) = (State::Degraded, Some(words))
            }
            (_, State::Ready) => {
                (standing.state, standing.waiting_for) = (State::Updating, Some(words))
            }
            (UpgradeState::Failed, _) => standing
                .warnings
                .push("its upgrade has failed, and halts the later waves".to_owned()),
            _ => {}
        }
    }
    if standing.state == State::Deleting && cluster.awaits_final_backup() {
        standing.waiting_for = Some(format!(
            "waiting for its final backup; the annotation {FINAL_BACKUP}=false gives that up"
        ));
    }
    let failure = cluster.backup().and_then(|it| it.failure.as_ref());
    let refusal = cluster.sleep().and_then(|it| it.refusal.as_ref());
    standing
        .warnings
        .extend(failure.map(|why| format!("the last backup failed: {why}")));
    standing
        .warnings
        .extend(refusal.map(|why| format!("it was not put to sleep: {why}")));
}

/// Stands for a pool that was forced out without its machines.
fn abandoned_view(pool: ObjectKey, machines: Vec<MachineView>) -> PoolView {
    let ObjectKey { namespace, name } = pool;
    let remedy = format!(
        "the NodePool is gone and its machines run on; create it again to keep them, \
         or run `hostel destroy nodepool -n {namespace} --name {name}`"
    );
    let ready = machines
        .iter()
        .filter(|it| it.standing.state == State::Ready);
    PoolView {
        standing: Standing {
            namespace,
            name,
            state: State::Degraded,
            waiting_for: Some(remedy),
            warnings: Vec::new(),
        },
        version: None,
        simulated: false,
        makes_machines: true,
        replicas: i32::try_from(machines.len()).ok(),
        auto_scaling: None,
        ready_replicas: i32::try_from(ready.count()).unwrap_or(i32::MAX),
        workload: None,
        warm_since: None,
        machines,
    }
}

fn pool_view(pool: &NodePool, machines: Vec<MachineView>) -> PoolView {
    let status = pool.status.clone().unwrap_or_default();
    let reported = Reported {
        meta: &pool.metadata,
        conditions: &status.conditions,
    };
    let mut standing = reported.standing("Ready", || {
        let updates = [
            "UpdatingVersion",
            "UpdatingConfig",
            "UpdatingPlatformMachineTemplate",
        ];
        let updating = updates
            .iter()
            .find_map(|kind| reported.when(kind, "True"))
            .map(|why| (State::Updating, why));
        let wanted = pool
            .spec
            .replicas
            .filter(|&wanted| wanted > status.replicas);
        updating.or(wanted.map(|wanted| {
            (
                State::Pending,
                format!("{} of {wanted} nodes are ready", status.replicas),
            )
        }))
    });
    let hold = conditions::find(&status.conditions, "RolloutBlocked")
        .filter(|it| it.reason == WAITING_FOR_WAVE);
    if let Some(hold) = hold.filter(|_| standing.state == State::Ready) {
        standing.warnings.retain(|it| *it != hold.message);
        (standing.state, standing.waiting_for) = (State::Waiting, Some(hold.message.clone()));
    }
    let (workload, warm_since) = match Claim::from_labels(&pool.spec.node_labels) {
        Some(Claim::Held(holder)) => {
            let workload = WorkloadView {
                kind: holder.kind,
                namespace: holder.namespace,
                name: holder.name,
            };
            (Some(workload), None)
        }
        Some(Claim::Warm { since }) => (None, Some(since)),
        None => (None, None),
    };
    PoolView {
        standing,
        workload,
        warm_since,
        makes_machines: pool.platform().makes_machines(),
        version: status.version,
        simulated: pool
            .spec
            .platform
            .local
            .as_ref()
            .is_some_and(|local| local.simulated),
        replicas: pool.spec.replicas,
        auto_scaling: pool.spec.auto_scaling,
        ready_replicas: status.replicas,
        machines,
    }
}

fn machine_view(machine: &Machine) -> MachineView {
    let status = machine.status.as_ref();
    let reported = Reported {
        meta: &machine.metadata,
        conditions: status.map_or(&[], |status| &status.conditions),
    };
    let internal = machine
        .addresses()
        .iter()
        .find(|address| address.type_ == AddressType::InternalIP);
    MachineView {
        standing: reported.standing(capi::condition::READY, || None),
        node: machine.node_name().map(str::to_owned),
        revision: machine
            .spec
            .bootstrap
            .data_secret_name
            .as_ref()
            .and_then(|it| {
                Some(
                    it.strip_prefix("user-data-")?
                        .rsplit_once('-')?
                        .1
                        .to_owned(),
                )
            }),
        address: internal.map(|address| address.address.clone()),
        version: status.and_then(|status| Some(status.node_info.as_ref()?.kubelet_version.clone())),
    }
}
