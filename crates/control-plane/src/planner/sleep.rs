//! When a cluster falls asleep and wakes, and what keeps it awake.

use std::{sync::Arc, time::Duration};

use hostel_api::{
    cluster_policy::governing,
    conditions::{self, Conditions},
    duration,
    hosted_cluster::sleep::{SLEEP, SleepState, SleepStatus},
    node_pool::NodePool,
    pause::Pause,
};
use hostel_reconcile::{Event, Severity, Write};
use jiff::Timestamp;
use kube::ResourceExt;

use super::{Observed, status};

/// The reason of `Available=False` while the components end.
pub(super) const FALLING_ASLEEP: &str = "FallingAsleep";
const OBSTACLES_NAMED: usize = 10;

/// What only the running controller can tell.
#[derive(Default)]
pub struct Signs {
    /// A user's request is being held.
    pub is_called: bool,
    /// No user has made a request for as long as [`idle_limit`] says.
    pub is_idle: bool,
    /// What in the hosted cluster stands in the way. It is looked for only if [`is_tired`].
    pub obstacles: Option<Vec<String>>,
    /// Whether it has Machines, or is about to. It is asked only if it is tired or draining.
    pub has_machines: bool,
}

fn wanted_nodes(pools: &[Arc<NodePool>]) -> i32 {
    let least = |it: &Arc<NodePool>| it.spec.auto_scaling.map(|it| it.min).or(it.spec.replicas);
    pools
        .iter()
        .filter_map(least)
        .fold(0, |sum, it| sum.saturating_add(it.max(0)))
}

fn nodes_of(pool: &NodePool) -> i32 {
    pool.status.as_ref().map_or(0, |it| it.replicas)
}

/// What the annotation asks for, if that is new: `true` for sleep.
fn new_request(observed: &Observed) -> Option<bool> {
    let value = observed.cluster.annotations().get(SLEEP);
    let handled = observed.cluster.sleep().and_then(|it| it.request.as_ref());
    (value != handled).then(|| value.is_some_and(|it| !it.to_lowercase().starts_with("false")))
}

/// Whether it is awake and in order, so that it can be asked what stands in the way.
fn is_up(observed: &Observed) -> bool {
    let cluster = &observed.cluster;
    cluster.sleep_state() == SleepState::Awake
        && cluster.metadata.deletion_timestamp.is_none()
        && !cluster.is_recovering()
        && (cluster.status.iter()).any(|it| conditions::is_true(&it.conditions, "Available"))
}

/// After how long without requests it falls asleep. `None` unless a policy says so and it has no nodes.
pub fn idle_limit(observed: &Observed) -> Option<Duration> {
    let (_, policy) = governing(&observed.policies, &observed.cluster, |it| &it.sleep)?;
    let is_empty =
        wanted_nodes(&observed.pools) == 0 && observed.pools.iter().all(|it| nodes_of(it) == 0);
    duration::parse(&policy.after_idle)
        .ok()
        .filter(|_| is_empty && is_up(observed))
}

pub fn is_tired(observed: &Observed) -> bool {
    is_up(observed) && (observed.signs.is_idle || is_asked(observed))
}

/// Whether a user, and not a policy, wants it to sleep.
pub fn is_asked(observed: &Observed) -> bool {
    new_request(observed) == Some(true)
}

/// The pools whose nodes would not go, or not come back.
fn pools_in_the_way(observed: &Observed, now: Timestamp) -> Vec<String> {
    let obstacle = |pool: &Arc<NodePool>| {
        let spec = &pool.spec;
        let why = if !pool.platform().makes_machines() {
            "has machines that you brought, which hostel cannot bring back"
        } else if Pause::of(spec.paused_until.as_deref(), now).is_active() {
            "is paused"
        } else if spec.auto_scaling.is_none() && spec.replicas.is_none_or(|it| it < 0) {
            "has no spec.replicas to come back to"
        } else {
            return None;
        };
        let has_nodes = nodes_of(pool) > 0
            || pool
                .status
                .iter()
                .flat_map(|it| &it.nodes_info)
                .any(|it| !it.node_versions.is_empty());
        has_nodes.then(|| format!("NodePool {} {why}", pool.name_any()))
    };
    observed.pools.iter().filter_map(obstacle).collect()
}

/// The write that moves the cluster to its next state, or records the answer to a request.
pub fn transition(observed: &Observed, now: Timestamp) -> Option<Write> {
    let (cluster, signs) = (&observed.cluster, &observed.signs);
    if cluster.has_moved() || Pause::of(cluster.spec.paused_until.as_deref(), now).is_active() {
        return None;
    }
    let (before, request) = (
        cluster.sleep().cloned().unwrap_or_default(),
        new_request(observed),
    );
    let mut status = cluster.status.clone()?;
    let mut next = SleepStatus {
        request: cluster.annotations().get(SLEEP).cloned(),
        ..before.clone()
    };
    next.nodes = next.nodes.min(wanted_nodes(&observed.pools));
    let must_wake = request == Some(false)
        || cluster.is_restoring()
        || wanted_nodes(&observed.pools) > before.nodes;
    match (before.state, &signs.obstacles) {
        (SleepState::Awake, Some(found)) if request == Some(true) || !signs.has_machines => {
            let mut all = [pools_in_the_way(observed, now), found.clone()].concat();
            if all.len() > OBSTACLES_NAMED {
                let more = all.split_off(OBSTACLES_NAMED).len();
                all.push(format!("and {more} more"));
            }
            next.refusal = (!all.is_empty()).then(|| all.join("; "));
            if all.is_empty() {
                (next.state, next.nodes) = (SleepState::Draining, wanted_nodes(&observed.pools));
            }
        }
        // The request stands until the cluster can be looked into.
        (SleepState::Awake, _) if request == Some(true) => return None,
        (SleepState::Awake, _) if request == Some(false) => next.refusal = None,
        (SleepState::Draining, _) if must_wake => next.state = SleepState::Awake,
        (SleepState::Draining, _) if !signs.has_machines => {
            next.state = SleepState::Asleep;
            // So that a later Available=True is known to be about the control plane that has woken.
            let mut list = Conditions::new(&status.conditions, cluster.metadata.generation, now);
            list.set(
                "Available",
                false,
                FALLING_ASLEEP,
                "its components are ending",
            );
            status.conditions = list.into_vec();
        }
        (SleepState::Asleep, _) if must_wake || signs.is_called => next.state = SleepState::Waking,
        (SleepState::Waking, _) => {
            next.request.clone_from(&before.request);
            if conditions::is_true(&status.conditions, "Available") {
                next.state = SleepState::Awake;
            }
        }
        _ => {}
    }
    if next == before {
        return None;
    }
    let event = match &next.refusal {
        Some(why) => Some((Severity::Warning, "SleepRefused", why.as_str())),
        None if next.state == before.state => None,
        None if next.state == SleepState::Asleep => {
            Some((Severity::Normal, "Asleep", "a request wakes it"))
        }
        None if next.state == SleepState::Waking => Some((
            Severity::Normal,
            "Waking",
            if signs.is_called {
                "a request has come"
            } else {
                "it was asked to"
            },
        )),
        None => None,
    };
    let event =
        event.map(|(severity, reason, message)| Event::new(&**cluster, severity, reason, message));
    status.sleep = Some(next);
    Some(status::write(cluster, status)?.announcing(event))
}
