//! Decides, from plain data and the time, what each workload is told and what happens to each pool.
//!
//! A workload's record is written before its pools are touched. So one that is told Failed or
//! Released never gets a pool again, and one that is told Provisioning keeps its place, wherever
//! the scaler is killed.

mod admission;
mod check;
mod sizing;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    time::Duration,
};

use hostel_api::node_pool::Taint;
use jiff::Timestamp;

pub(crate) use self::sizing::Catalog;
use crate::{
    Claim, Holder, Terms,
    backend::{Pool, PoolSpec},
    claim,
    demand::{Fault, Kind, PodSet, Workload},
    packing::NodeShape,
    record::{Record, State, reason},
};

/// How long a request's nodes wait for its first pod, as with Cluster Autoscaler.
const BOOKING: Duration = Duration::from_secs(600);
/// How long they wait after the last pod has ended.
const AFTER_FINISHING: Duration = Duration::from_secs(10);
/// How long they wait after the pods were deleted, which is also how workloads restart.
const AFTER_VANISHING: Duration = Duration::from_secs(120);
/// How long a request waits for its PodTemplates, which reach us through another watch.
const TEMPLATE_GRACE: Duration = Duration::from_secs(10);
/// The most workloads that are sized in one reconcile.
const MAX_QUEUE: usize = 200;

/// The Nodes of one pool.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Nodes {
    pub present: u32,
    /// Ready for pods, and marked as the pool now is.
    pub ready: u32,
    /// They run pods other than those of DaemonSets.
    pub busy: bool,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Input {
    pub now: Timestamp,
    pub terms: Terms,
    /// Why no pool can be made now.
    pub obstacle: Option<String>,
    /// Keeps the names of pools apart where clusters share a back end.
    pub scope: String,
    pub max_name_length: usize,
    pub workloads: Vec<Workload>,
    /// The IDs of workloads that hold pools and exist, but cannot be read.
    pub unreadable: HashSet<String>,
    pub pools: Vec<Pool>,
    /// By pool name.
    pub nodes: HashMap<String, Nodes>,
    /// The first of the back end's current run of errors, by workload ID.
    pub errors: HashMap<String, String>,
    pub catalog: Catalog,
    /// What is free on the cluster's nodes; needed only for requests that check capacity.
    pub room: Vec<NodeShape>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Change {
    Create(PoolSpec),
    Update(PoolSpec),
    Delete(Pool),
}

/// For one workload: write the record and finalizer, then make the changes in order until one fails.
/// No step depends on another's success.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Step {
    /// An index into [`Input::workloads`].
    pub workload: usize,
    pub record: Option<Record>,
    pub finalizer: bool,
    pub changes: Vec<Change>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Plan {
    pub steps: Vec<Step>,
    /// Pools to delete that no workload holds, and why.
    pub sweep: Vec<(Pool, &'static str)>,
    /// When the plan changes although nothing else does.
    pub wake: Option<Timestamp>,
}

pub(crate) fn plan(input: &Input) -> Plan {
    let mut planner = Planner {
        input,
        held: BTreeMap::new(),
        warm: Vec::new(),
        plan: Plan::default(),
    };
    planner.sort_pools();
    let mut order: Vec<_> = (0..input.workloads.len()).collect();
    order.sort_by_key(|index| {
        let workload = &input.workloads[*index];
        // Creation times are whole seconds; within one, who was seen first comes first.
        let seen = workload.record.as_ref().map_or(input.now, |it| it.since);
        let rank = match workload.state() {
            Some(State::Provisioning) => 0,
            Some(State::Failed) => 2,
            _ => 1,
        };
        (rank, workload.created, seen, &workload.key)
    });
    order.retain(|index| planner.follow(*index));
    let queue = (order.into_iter())
        .filter_map(|index| Some((index, planner.pod_sets(index)?)))
        .collect::<Vec<_>>();
    let (mut checks, mut queue): (Vec<_>, Vec<_>) = queue
        .into_iter()
        .partition(|(index, _)| matches!(input.workloads[*index].kind, Kind::Check { .. }));
    checks.truncate(MAX_QUEUE);
    queue.truncate(MAX_QUEUE);
    planner.admit(&queue);
    planner.check(&checks);
    planner.plan
}

struct Planner<'a> {
    input: &'a Input,
    /// By workload ID, those being deleted included.
    held: BTreeMap<&'a str, Vec<(&'a Pool, Holder)>>,
    warm: Vec<&'a Pool>,
    plan: Plan,
}

impl<'a> Planner<'a> {
    fn sort_pools(&mut self) {
        let workloads = self.input.workloads.iter();
        self.held = workloads.map(|it| (it.id.as_str(), Vec::new())).collect();
        for pool in &self.input.pools {
            match pool.claim() {
                Some(Claim::Held(holder)) => match self.held.get_mut(holder.id.as_str()) {
                    Some(held) => held.push((pool, holder)),
                    None if pool.deleting || self.input.unreadable.contains(&holder.id) => {}
                    None => self.sweep(pool, "its workload is gone"),
                },
                Some(Claim::Warm { since }) if !pool.deleting => {
                    if self.has_passed(since, self.input.terms.keep_warm) {
                        self.sweep(pool, "no workload took it within keepWarm");
                    } else {
                        self.warm.push(pool);
                    }
                }
                _ => {}
            }
        }
    }

    fn sweep(&mut self, pool: &Pool, why: &'static str) {
        self.plan.sweep.push((pool.clone(), why));
    }

    /// If not, the planner is asked again when it has.
    fn has_passed(&mut self, since: Timestamp, duration: Duration) -> bool {
        let deadline = since.checked_add(duration).unwrap_or(Timestamp::MAX);
        if deadline > self.input.now {
            self.plan.wake = Some(self.plan.wake.map_or(deadline, |it| it.min(deadline)));
        }
        deadline <= self.input.now
    }

    fn nodes(&self, pool: &Pool) -> Nodes {
        let nodes = self.input.nodes.get(&pool.spec.name);
        nodes.copied().unwrap_or_default()
    }

    fn claims(&self, index: usize) -> &[(&'a Pool, Holder)] {
        let held = self.held.get(self.input.workloads[index].id.as_str());
        held.map_or(&[], Vec::as_slice)
    }

    /// Its pools that are not being deleted.
    fn pools(&self, index: usize) -> Vec<&'a Pool> {
        let pools = self.claims(index).iter().map(|(pool, _)| *pool);
        pools.filter(|pool| !pool.deleting).collect()
    }

    /// The demand that its pools were made for, if none of them is missing.
    fn granted_demand(&self, index: usize) -> Option<&str> {
        let claims = self.claims(index).iter().filter(|(pool, _)| !pool.deleting);
        let holders: Vec<_> = claims.map(|(_, holder)| holder).collect();
        let demand = &holders.first()?.demand;
        let agree = |holder: &&Holder| holder.demand == *demand && holder.pools == holders.len();
        holders.iter().all(agree).then_some(demand)
    }

    /// Deals with a workload that needs no new pools, or returns true.
    fn follow(&mut self, index: usize) -> bool {
        let workload = &self.input.workloads[index];
        let Some(record) = &workload.record else {
            let is_new = workload.asking && workload.ended.is_none();
            if !is_new && workload.ended.is_none() && self.granted_demand(index).is_some() {
                // Replacing a running workload with its manifest drops the record, but not its pods.
                self.tell(
                    index,
                    State::Provisioned,
                    "CapacityIsProvisioned",
                    "its pools were found again",
                );
            } else if !is_new {
                self.settle(index, None, Vec::new());
            }
            return is_new;
        };
        let granted = self.granted_demand(index);
        let edited = workload.asking && granted.is_some_and(|it| it != workload.demand);
        let whole = granted.is_some();
        // Kueue retries with a new request; an AppWrapper stays, and may be mended.
        let may_recover = workload.kind == Kind::AppWrapper
            && workload.asking
            && workload.ended.is_none()
            && [reason::NEVER_FITS, reason::INVALID].contains(&record.reason.as_str());
        match (record.state, workload.ended) {
            (State::Unknown, _) => {}
            (State::Failed, _) if may_recover => return true,
            (State::Failed | State::Released, _) => {
                self.settle(index, Some(record.clone()), Vec::new());
            }
            (_, Some(how)) => {
                let message = format!("the {} {how}", workload.kind.name());
                self.tell(index, State::Released, "WorkloadEnded", &message);
            }
            (State::Waiting, _) if workload.asking => return true,
            (State::Waiting, _) => self.settle(index, None, Vec::new()),
            (State::Provisioning, _) => return self.await_nodes(index, record, whole && !edited),
            _ if matches!(workload.kind, Kind::Check { .. }) => self.keep_booking(index, record),
            _ if edited => return true,
            _ if whole => self.keep(index, record),
            _ => {
                let message = "one of its pools was deleted, so all are released";
                self.tell(index, State::Failed, reason::REVOKED, message);
            }
        }
        false
    }

    /// Returns true if there is still time, and pools have to be made.
    fn await_nodes(&mut self, index: usize, record: &Record, has_pools: bool) -> bool {
        let pools = self.pools(index);
        // While a pool shrinks, some of its ready nodes are about to go.
        let is_ready = |pool: &&Pool| {
            let nodes = self.nodes(pool);
            nodes.ready >= pool.spec.replicas && nodes.present <= pool.spec.replicas
        };
        if has_pools && pools.iter().all(is_ready) {
            let sizes = pools
                .iter()
                .map(|it| (&it.spec.instance_type, it.spec.replicas));
            let message = format!("ready: {}", describe(sizes));
            self.tell(index, State::Provisioned, "CapacityIsProvisioned", &message);
            return false;
        }
        let timeout = self.input.terms.provision_timeout;
        let progress = self.progress(index, has_pools);
        if self.has_passed(record.since, timeout) {
            let timeout = jiff::SignedDuration::try_from(timeout).unwrap_or_default();
            let message = format!("all nodes are released after {timeout:#}: {progress}");
            self.tell(index, State::Failed, "ProvisionTimeout", &message);
            return false;
        }
        if has_pools && !self.expire(index) {
            self.tell(index, State::Provisioning, "Provisioning", &progress);
        }
        !has_pools
    }

    fn progress(&self, index: usize, has_pools: bool) -> String {
        if !has_pools {
            let error = self.input.errors.get(&self.input.workloads[index].id);
            return match error {
                Some(error) => format!("its pools could not be made: {error}"),
                None => "its pools could not be made".to_owned(),
            };
        }
        let pools = self.pools(index);
        let wanted: u32 = pools.iter().map(|pool| pool.spec.replicas).sum();
        let ready: u32 = pools.iter().map(|pool| self.nodes(pool).ready).sum();
        let problems = (pools.iter())
            .filter_map(|it| Some(format!("; pool {}: {}", it.spec.name, it.problem.as_ref()?)));
        format!(
            "{ready} of {wanted} nodes are ready{}",
            problems.collect::<String>()
        )
    }

    /// A workload that has its nodes keeps them until it ends, or its pods have.
    fn keep(&mut self, index: usize, record: &Record) {
        let workload = &self.input.workloads[index];
        let (state, grace_period, why, message) = match record.state {
            _ if workload.kind == Kind::AppWrapper => {
                return self.tell(index, record.state, &record.reason, &record.message);
            }
            _ if workload.usage.active => {
                return self.tell(index, State::InUse, &record.reason, &record.message);
            }
            _ if workload.usage.finished => (
                State::Idle,
                AFTER_FINISHING,
                reason::CONSUMED,
                "its pods have ended",
            ),
            State::Provisioned => (
                State::Provisioned,
                BOOKING,
                reason::UNUSED,
                "no pod used the nodes",
            ),
            _ => (
                State::Idle,
                AFTER_VANISHING,
                reason::CONSUMED,
                "its pods are gone",
            ),
        };
        if state == record.state && self.has_passed(record.since, grace_period) {
            self.tell(index, State::Released, why, message);
        } else {
            self.tell(index, state, &record.reason, &record.message);
        }
    }

    /// Fails a workload that would not wait this long.
    fn expire(&mut self, index: usize) -> bool {
        let valid_until = self.input.workloads[index].valid_until;
        let expired = valid_until.is_some_and(|until| self.has_passed(until, Duration::ZERO));
        if expired {
            let message = "the request was not met within ValidUntilSeconds, or 7 days without it";
            self.tell(index, State::Failed, reason::EXPIRED, message);
        }
        expired
    }

    /// The pods of a workload that asks, unless it has been told why it cannot have them.
    fn pod_sets(&mut self, index: usize) -> Option<&'a [PodSet]> {
        let workload = &self.input.workloads[index];
        match &workload.pod_sets {
            _ if self.expire(index) => {}
            Ok(sets) if sets.is_empty() => {
                let message =
                    "it asks for no pods; give the number of each kind, and their requests";
                self.tell(index, State::Failed, reason::INVALID, message);
            }
            Ok(sets) => return Some(sets),
            Err(Fault::Missing(what)) if !self.has_passed(workload.created, TEMPLATE_GRACE) => {
                self.tell(index, State::Waiting, reason::NOT_FOUND, what);
            }
            Err(Fault::Missing(what) | Fault::Invalid(what)) => {
                self.tell(index, State::Failed, reason::INVALID, what);
            }
        }
        None
    }

    fn record(&self, index: usize, state: State, reason: &str, message: &str) -> Record {
        let old = self.input.workloads[index].record.as_ref();
        let since = old.filter(|old| old.state == state).map(|old| old.since);
        Record::new(state, reason, message, since.unwrap_or(self.input.now))
    }

    fn tell(&mut self, index: usize, state: State, reason: &str, message: &str) {
        let record = self.record(index, state, reason, message);
        self.settle(index, Some(record), Vec::new());
    }

    /// Adds the workload's step. In a state that holds no nodes, it gives up all of its pools.
    fn settle(&mut self, index: usize, record: Option<Record>, mut changes: Vec<Change>) {
        let workload = &self.input.workloads[index];
        let state = record.as_ref().map(|record| record.state);
        let holds = !matches!(workload.kind, Kind::Check { .. })
            && state.is_some_and(|state| state == State::Provisioning || state.is_served());
        if !holds {
            let may_stay = state == Some(State::Released) && !self.input.terms.keep_warm.is_zero();
            changes.extend(self.pools(index).into_iter().map(|pool| {
                if may_stay && self.nodes(pool).ready >= pool.spec.replicas {
                    Change::Update(self.kept_warm(pool))
                } else {
                    Change::Delete(pool.clone())
                }
            }));
        }
        self.plan.steps.push(Step {
            workload: index,
            record,
            finalizer: holds || workload.has_finalizer && !self.claims(index).is_empty(),
            changes,
        });
    }

    fn kept_warm(&self, pool: &Pool) -> PoolSpec {
        let since = self.input.now;
        PoolSpec {
            labels: Claim::Warm { since }.to_labels(&pool.spec.name),
            taints: self.taints("warm"),
            ..pool.spec.clone()
        }
    }

    fn taints(&self, value: &str) -> Vec<Taint> {
        vec![Taint {
            key: claim::WORKLOAD.to_owned(),
            value: Some(value.to_owned()),
            effect: self.input.terms.taint_effect,
        }]
    }
}

/// Such as "2 m5.xlarge, 1 g4dn.xlarge".
fn describe<'a>(sizes: impl Iterator<Item = (&'a String, u32)>) -> String {
    let sizes = sizes.map(|(name, count)| format!("{count} {name}"));
    sizes.collect::<Vec<_>>().join(", ")
}
