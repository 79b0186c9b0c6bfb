//! Decides, from plain data and the time, what each workload is told and what happens to each pool.
//!
//! A workload's record is written before its pools are touched. So one that is told Failed or
//! Released never gets a pool again, and one that is told Provisioning keeps its place, wherever
//! the scaler is killed.

mod admission;
mod check;
mod provisioning;
mod serving;
mod sizing;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    time::Duration,
};

use hostel_api::{
    node_model::ZONE,
    node_pool::{Taint, TaintEffect},
};
use jiff::Timestamp;

pub(crate) use self::sizing::Catalog;
use self::sizing::{Need, Offer, Sizer};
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
    /// Ready, but for devices that they should offer.
    pub without_devices: u32,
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
    /// The cluster's nodes with their pods, whenever a workload may be sized.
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
    /// Its nodes are changed for a reason that deserves an event.
    pub has_learnt: bool,
    pub changes: Vec<Change>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Plan {
    pub steps: Vec<Step>,
    /// What becomes of the pools that no workload holds, and why.
    pub sweep: Vec<(Change, &'static str)>,
    /// When the plan changes although nothing else does.
    pub wake: Option<Timestamp>,
}

pub(crate) fn plan(input: &Input) -> Plan {
    let mut planner = Planner {
        input,
        held: BTreeMap::new(),
        warm: Vec::new(),
        used: 0,
        is_warming: false,
        avoided: HashMap::new(),
        lessons: HashMap::new(),
        plan: Plan::default(),
    };
    planner.used = input.pools.iter().map(|pool| planner.size(pool)).sum();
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
        (
            rank,
            std::cmp::Reverse(workload.priority.unwrap_or_default()),
            workload.created,
            seen,
            &workload.key,
        )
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
    /// Of the cap. What this reconcile deletes or shrinks still counts: its machines go later, if the call succeeds.
    used: u64,
    /// A pool is being made warm, and may be just what a waiting workload needs.
    is_warming: bool,
    /// These two are by workload, and are what this reconcile has learnt.
    avoided: HashMap<usize, BTreeSet<String>>,
    lessons: HashMap<usize, String>,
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
                    None => {
                        let change = self.release(pool);
                        self.plan.sweep.push((change, "its workload is gone"));
                    }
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
        self.plan.sweep.push((Change::Delete(pool.clone()), why));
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

    fn held_offers(&self, index: usize) -> Need {
        let pools = self.pools(index).into_iter();
        pools
            .map(|it| (Offer::of(&it.spec, &self.input.terms), it.spec.replicas))
            .collect()
    }

    fn avoided(&self, index: usize) -> BTreeSet<String> {
        let recorded = self.input.workloads[index]
            .record
            .as_ref()
            .map(|it| &it.avoided);
        self.avoided
            .get(&index)
            .or(recorded)
            .cloned()
            .unwrap_or_default()
    }

    fn sizer(&self, index: usize) -> Sizer<'a> {
        let (input, workload) = (self.input, &self.input.workloads[index]);
        Sizer {
            catalog: &input.catalog,
            terms: &input.terms,
            around: &input.room,
            labels: workload.node_labels("", 1),
            taints: self.taints(Some(workload)),
            avoided: self.avoided(index),
        }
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
            if !is_new
                && workload.ended.is_none()
                && !workload.is_evicted()
                && self.granted_demand(index).is_some()
            {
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
            // Kueue may give it quota again, and then reads the same request.
            _ if workload.is_evicted() => self.tell(
                index,
                State::Waiting,
                reason::EVICTED,
                "its Workload has no quota",
            ),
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
        let message = self
            .lessons
            .get(&index)
            .map_or(message.to_owned(), |lesson| format!("{lesson}; {message}"));
        Record {
            avoided: self.avoided(index),
            ..Record::new(state, reason, &message, since.unwrap_or(self.input.now))
        }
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
            let may_stay = state == Some(State::Released) || workload.is_evicted();
            for pool in self.pools(index) {
                changes.push(if may_stay {
                    self.release(pool)
                } else {
                    Change::Delete(pool.clone())
                });
            }
        }
        self.plan.steps.push(Step {
            workload: index,
            has_learnt: self.lessons.contains_key(&index),
            record,
            finalizer: workload.kind == Kind::AppWrapper
                && (holds || workload.has_finalizer && !self.claims(index).is_empty()),
            changes,
        });
    }

    /// Keeps the pool warm, if the terms allow that and all of its nodes are there.
    fn release(&mut self, pool: &Pool) -> Change {
        if self.input.terms.keep_warm.is_zero() || self.nodes(pool).ready < pool.spec.replicas {
            return Change::Delete(pool.clone());
        }
        self.is_warming = true;
        let mut labels = Claim::Warm {
            since: self.input.now,
        }
        .to_labels(&pool.spec.name);
        labels.extend(
            pool.spec
                .labels
                .get(ZONE)
                .map(|zone| (ZONE.to_owned(), zone.clone())),
        );
        Change::Update(PoolSpec {
            labels,
            taints: self.taints(None),
            ..pool.spec.clone()
        })
    }

    /// Of a workload's pool, or of a warm one.
    fn taints(&self, holder: Option<&Workload>) -> Vec<Taint> {
        let is_topology_aware = holder
            .and_then(|it| it.owner.as_ref())
            .is_some_and(|it| it.is_topology_aware);
        vec![Taint {
            key: claim::WORKLOAD.to_owned(),
            value: Some(holder.map_or("warm", |it| &it.id).to_owned()),
            effect: if is_topology_aware {
                TaintEffect::PreferNoSchedule
            } else {
                self.input.terms.taint_effect
            },
        }]
    }
}

/// Such as "2 m5.xlarge, 1 g4dn.xlarge".
fn describe(need: &Need) -> String {
    Vec::from_iter(need.iter().map(|(offer, count)| format!("{count} {offer}"))).join(", ")
}
