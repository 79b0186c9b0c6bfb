//! What the user has allowed since the last rest. A controller may be acting on any spec since
//! then, so the most lenient of them counts.

use std::collections::{BTreeMap, BTreeSet};

use hostel_api::node_pool::{IntOrString, NodePool};
use kube::ResourceExt;

use super::{forecast::Forecast, is_the_scalers};
use crate::fixtures::{Upgrade, upgrade_of};

#[derive(Default)]
pub struct Ledger {
    pub(super) pools: BTreeMap<String, Allowance>,
    /// The name of every Machine that has been made.
    pub(super) machines: BTreeSet<String>,
    /// The Machines that have been unwell for long enough to be repaired or given up on.
    pub(super) excused: BTreeSet<String>,
    /// By pool, what `hostel plan` said of each edit.
    pub(super) forecasts: BTreeMap<String, Vec<Forecast>>,
    pub foresees_restart: bool,
}

#[derive(Clone)]
pub(super) struct Allowance {
    pub upgrade: Upgrade,
    pub repairs: bool,
    pub is_the_scalers: bool,
    pub is_deleted: bool,
    /// An edit has changed what nodes should be.
    pub is_revised: bool,
    /// How many Machines have been scaled away and are yet to be deleted.
    pub removals: i32,
    pub unavailable: i32,
    surge: i32,
    /// The last `replicas` that the user wrote.
    size: i32,
    /// At some time the spec has had no size.
    was_unsized: bool,
    fewest: i32,
    most: i32,
    served_at_rest: i32,
    /// The Machines that were taken away by other means than a rollout.
    lost: BTreeSet<String>,
}

impl Allowance {
    /// For a pool of which `serving` nodes are ready.
    pub fn new(pool: &NodePool, serving: i32) -> Self {
        let (management, replicas) = (&pool.spec.management, pool.spec.replicas.unwrap_or(0));
        let bounds = pool.spec.auto_scaling;
        let count = |budget| match budget {
            IntOrString::Int(count) => count,
            IntOrString::String(share) => panic!("the user writes counts, not {share}"),
        };
        Self {
            upgrade: upgrade_of(pool),
            repairs: management.auto_repair,
            is_the_scalers: is_the_scalers(pool),
            is_deleted: pool.metadata.deletion_timestamp.is_some(),
            is_revised: false,
            removals: 0,
            unavailable: count(management.max_unavailable()),
            surge: count(management.max_surge()),
            size: replicas,
            was_unsized: false,
            fewest: bounds.map_or(replicas, |it| it.min),
            most: bounds.map_or(replicas, |it| it.max),
            served_at_rest: serving,
            lost: BTreeSet::new(),
        }
    }

    pub fn rolls(&self) -> bool {
        self.is_revised && self.upgrade == Upgrade::Rolling
    }

    /// The most Machines.
    pub fn ceiling(&self) -> i32 {
        self.most + if self.rolls() { self.surge } else { 0 }
    }

    /// The fewest ready nodes that a rolling pool's own deletions may leave.
    pub fn floor(&self) -> i32 {
        (self.fewest - self.unavailable).min(self.served_at_rest) - self.lost.len() as i32
    }
}

impl Ledger {
    pub(super) fn edit(&mut self, old: Option<&NodePool>, new: &NodePool, is_forced_out: bool) {
        let (name, now) = (new.name_any(), Allowance::new(new, 0));
        // A pool that was forced out and is created again goes on where it was.
        let known = (self.pools.get_mut(&name)).filter(|it| old.is_some() || !it.is_deleted);
        let Some(it) = known else {
            self.pools.insert(name, now);
            return;
        };
        it.is_deleted = now.is_deleted && !is_forced_out;
        it.is_revised |= old.is_some_and(|old| {
            old.spec.release != new.spec.release || old.spec.platform != new.spec.platform
        });
        it.unavailable = it.unavailable.max(now.unavailable);
        it.surge = it.surge.max(now.surge);
        if new.spec.replicas.is_some() || new.spec.auto_scaling.is_some() {
            it.removals += (it.size - now.most).max(0);
            it.size = now.size;
            it.fewest = it.fewest.min(now.fewest);
            it.most = it.most.max(now.most);
        } else {
            it.was_unsized = true;
        }
    }

    /// A pool that has lost both its size and its deployment cannot tell a rollout's surge from its
    /// other Machines, and keeps them all.
    pub(super) fn redeploy(&mut self, pool: &str, replicas: i32) {
        let it = self.pools.get_mut(pool).unwrap();
        if it.was_unsized && replicas <= it.ceiling() {
            it.most = it.most.max(replicas);
        }
    }

    pub(super) fn close(&mut self, pool: &str) {
        self.pools.get_mut(pool).unwrap().is_deleted = true;
    }

    pub fn last_size(&self, pool: &str) -> i32 {
        self.pools[pool].size
    }

    /// The pool's configuration says something else now.
    pub fn revise(&mut self, pool: &str) {
        self.pools.get_mut(pool).unwrap().is_revised = true;
    }

    pub fn lose(&mut self, pool: &str, machine: &str) {
        self.pools
            .get_mut(pool)
            .unwrap()
            .lost
            .insert(machine.to_owned());
    }
}
