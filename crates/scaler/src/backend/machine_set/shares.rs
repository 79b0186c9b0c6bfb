//! Which of a MachineSet's replicas and Machines belong to which pool.
//!
//! The record is an annotation of the MachineSet, so it changes in one write with `spec.replicas`:
//! however often a step is repeated, a pool's replicas are added once and taken away once.

use std::collections::{BTreeMap, BTreeSet};

use hostel_api::node_pool::Taint;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::backend::PoolSpec;

pub(super) const ANNOTATION: &str = "hostel.dev/scaler-pools";
const VERSION: u64 = 1;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Shares {
    pub pools: BTreeMap<String, Share>,
    /// Machines that were not made for a pool. They are never marked or deleted.
    others: BTreeSet<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Share {
    instance_type: String,
    replicas: u32,
    pub labels: BTreeMap<String, String>,
    pub taints: Vec<Taint>,
    pub deleting: bool,
    /// How much of `spec.replicas` is this pool's.
    added: u32,
    pub machines: Vec<String>,
    pub leaving: BTreeSet<String>,
}

/// A MachineSet's Machines, by name.
#[derive(Debug, Default)]
pub(crate) struct Present {
    pub live: BTreeSet<String>,
    pub deleting: BTreeSet<String>,
}

impl Share {
    pub fn set(&mut self, pool: &PoolSpec) {
        self.instance_type.clone_from(&pool.instance_type);
        self.replicas = pool.replicas;
        self.labels.clone_from(&pool.labels);
        self.taints.clone_from(&pool.taints);
    }

    pub fn spec(&self, name: &str) -> PoolSpec {
        PoolSpec {
            name: name.to_owned(),
            instance_type: self.instance_type.clone(),
            replicas: self.replicas,
            labels: self.labels.clone(),
            taints: self.taints.clone(),
        }
    }

    fn wanted(&self) -> u32 {
        if self.deleting { 0 } else { self.replicas }
    }
}

impl Shares {
    pub fn decode(text: &str) -> Result<Self, String> {
        let record: Value = serde_json::from_str(text).map_err(|error| error.to_string())?;
        if record["version"].as_u64() > Some(VERSION) {
            return Err("a newer hostel wrote it".to_owned());
        }
        serde_json::from_value(record).map_err(|error| error.to_string())
    }

    /// `None` when there is nothing to remember.
    pub fn encode(&self) -> Option<String> {
        let record = json!({"version": VERSION, "pools": self.pools, "others": self.others});
        (!self.pools.is_empty()).then(|| record.to_string())
    }

    /// Gives new Machines to pools that wait for some, picks those that must leave, and forgets
    /// the pools of which nothing is left.
    pub fn assign(&mut self, present: &Present) {
        self.others.retain(|name| present.live.contains(name));
        let mut new = &present.live - &self.others;
        for share in self.pools.values() {
            new.retain(|name| !share.machines.contains(name) && !share.leaving.contains(name));
        }
        for share in self.pools.values_mut() {
            let lost = (share.machines).extract_if(.., |name| !present.live.contains(name));
            share.leaving.extend(lost);
            (share.leaving)
                .retain(|name| present.live.contains(name) || present.deleting.contains(name));
            let missing = (share.added as usize).saturating_sub(share.machines.len());
            (share.machines).extend((0..missing).map_while(|_| new.pop_first()));
            let kept = share.machines.len().min(share.wanted() as usize);
            share.leaving.extend(share.machines.drain(kept..));
        }
        self.others.extend(new);
        (self.pools)
            .retain(|_, share| !share.deleting || share.added > 0 || !share.leaving.is_empty());
    }

    /// The MachineSet's next size, which must be written together with the record.
    pub fn resize(&mut self, replicas: u32) -> u32 {
        let (mut next, mut staying) = (i64::from(replicas), self.others.len());
        for share in self.pools.values_mut() {
            next += i64::from(share.wanted()) - i64::from(share.added);
            share.added = share.wanted();
            staying += share.machines.len();
        }
        // If someone has taken our replicas away already, theirs must not go instead.
        let floor = replicas.min(u32::try_from(staying).unwrap_or(u32::MAX));
        u32::try_from(next.max(floor.into())).unwrap_or(u32::MAX)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// A MachineSet with `base` Machines of its own, and a controller that only ever adds.
    struct World {
        shares: Shares,
        replicas: u32,
        present: Present,
        made: u32,
    }

    impl World {
        fn new(base: u32) -> Self {
            let live = (0..base).map(|index| format!("old-{index}")).collect();
            Self {
                shares: Shares::default(),
                replicas: base,
                present: Present {
                    live,
                    ..Present::default()
                },
                made: 0,
            }
        }

        fn want(&mut self, pool: &str, replicas: u32) {
            let share = self.shares.pools.entry(pool.to_owned()).or_default();
            share.replicas = replicas;
            share.deleting |= replicas == 0;
        }

        fn settle(&mut self) {
            self.shares.assign(&self.present);
            self.replicas = self.shares.resize(self.replicas);
            for name in self.shares.pools.values().flat_map(|share| &share.leaving) {
                self.present.live.remove(name);
            }
        }

        fn make_machines(&mut self) {
            while self.present.live.len() < self.replicas as usize {
                self.made += 1;
                self.present.live.insert(format!("new-{}", self.made));
            }
        }
    }

    proptest! {
        #![proptest_config(hostel_testkit::proptest_config(256))]

        #[test]
        fn pools_leave_a_machine_set_as_they_found_it(
            base in 0_u32..4,
            steps in prop::collection::vec(("[ab]", 0_u32..12, 0..4), 0..20),
        ) {
            let mut world = World::new(base);
            for (pool, replicas, then) in steps {
                world.want(&pool, replicas);
                match then {
                    0 => {}
                    1 => world.shares.assign(&world.present),
                    2 => world.settle(),
                    _ => { world.settle(); world.make_machines(); }
                }
            }
            world.want("a", 0);
            world.want("b", 0);
            world.settle();
            world.settle();
            prop_assert_eq!(world.replicas, base);
            prop_assert_eq!(&world.present.live, &World::new(base).present.live);
            prop_assert_eq!(world.shares.encode(), None);
        }
    }

    #[test]
    fn replicas_that_someone_else_took_away_are_not_taken_twice() {
        let mut world = World::new(3);
        world.want("a", 2);
        world.settle();
        world.replicas = 3;
        world.want("a", 0);
        world.settle();
        assert_eq!(world.replicas, 3);
    }

    #[test]
    fn a_newer_record_is_refused() {
        let refusal = Shares::decode(r#"{"version": 2, "pools": {}, "others": []}"#);
        assert_eq!(refusal, Err("a newer hostel wrote it".to_owned()));
    }
}
