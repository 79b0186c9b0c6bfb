//! The MachineDeployment and MachineSet planners together, under any order of events.

use std::collections::BTreeSet;

use hostel_api::capi::{Machine, MachineDeployment, MachineSet, condition};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::ResourceExt;
use proptest::prelude::*;
use serde_json::{Value, json};

use super::plan::{self, Owned};
use super::rollout::Strategy as Budgets;
use crate::fixtures::{at, machine_spec, parse, set_condition};
use crate::objects::{controls, count, is_deleting};
use crate::summary::is_available;

/// Machines of this version never come up.
const BROKEN: &str = "3";

#[derive(Clone, Debug)]
enum Event {
    /// A reconcile of the deployment controller that dies after so many writes.
    Deployment(usize),
    /// Likewise, for the set at this index.
    Set(usize, usize),
    /// A Machine comes up, or finishes being deleted.
    Progress(usize),
    Fail(usize),
    Delete(usize),
    Template(u8),
    Scale(i32),
}

struct Cluster {
    deployment: MachineDeployment,
    sets: Vec<MachineSet>,
    machines: Vec<Machine>,
    names_used: BTreeSet<String>,
    writes: i64,
}

impl Cluster {
    fn new(replicas: i32, strategy: &Value) -> Self {
        let deployment = parse(json!({
            "metadata": {"name": "pool", "uid": "pool"},
            "spec": {
                "clusterName": "infra",
                "replicas": replicas,
                "selector": {},
                "rollout": {"strategy": strategy},
                "template": {"spec": machine_spec()},
            },
        }));
        let mut cluster = Self {
            deployment,
            sets: vec![],
            machines: vec![],
            names_used: BTreeSet::new(),
            writes: 0,
        };
        cluster.settle();
        cluster
    }

    fn machines_of(&self, set: &MachineSet) -> Vec<&Machine> {
        self.machines
            .iter()
            .filter(|machine| controls(set, *machine))
            .collect()
    }

    /// Whether the process lives to make one more write.
    fn write(&mut self, left: &mut usize) -> bool {
        let alive = *left > 0;
        *left = left.saturating_sub(1);
        self.writes += i64::from(alive);
        alive
    }

    fn store(&mut self, mut new: MachineSet) {
        let old = self
            .sets
            .iter_mut()
            .find(|set| set.uid() == new.uid())
            .unwrap();
        new.metadata.generation = old
            .metadata
            .generation
            .map(|n| n + i64::from(old.spec != new.spec));
        *old = new;
    }

    fn run_deployment(&mut self, mut left: usize) {
        let sets = self.sets.clone();
        let machines = self.machines.clone();
        let own = |set| Owned {
            set,
            machines: machines.iter().filter(|m| controls(set, *m)).collect(),
        };
        let owned: Vec<_> = sets.iter().map(own).collect();
        let plan = plan::plan(
            &self.deployment,
            &owned,
            |name| sets.iter().any(|set| set.name_any() == name),
            at(0),
        );
        for (_, new) in plan.update {
            if self.write(&mut left) {
                self.store(new);
            }
        }
        if let Some(mut set) = plan.create.filter(|_| self.write(&mut left)) {
            set.metadata.uid = Some(self.writes.to_string());
            set.metadata.generation = Some(1);
            set.metadata.creation_timestamp = Some(Time(at(self.writes)));
            self.sets.push(set);
        }
        for gone in plan.delete {
            assert!(self.machines_of(gone).is_empty());
            if self.write(&mut left) {
                self.sets.retain(|set| set.uid() != gone.uid());
            }
        }
        if self.deployment.status.as_ref() != Some(&plan.status) && self.write(&mut left) {
            self.deployment.status = Some(plan.status);
        }
    }

    fn run_set(&mut self, index: usize, mut left: usize) {
        let mut set = self.sets[index].clone();
        let all = self.machines.clone();
        let own: Vec<_> = all
            .iter()
            .filter(|machine| controls(&set, *machine))
            .collect();
        let plan = crate::set::plan::plan(
            &set,
            &own,
            |name| all.iter().any(|m| m.name_any() == name),
            at(0),
        );
        for machine in plan.create {
            if self.write(&mut left) {
                self.machines.push(machine);
            }
        }
        if let Some(advanced) = plan.set.filter(|_| self.write(&mut left)) {
            set = advanced;
        }
        for doomed in plan.delete {
            if self.write(&mut left) {
                let machine = self
                    .machines
                    .iter_mut()
                    .find(|m| m.name_any() == doomed.name_any())
                    .unwrap();
                machine.metadata.deletion_timestamp = Some(Time(at(0)));
                assert!(
                    self.names_used.insert(machine.name_any()),
                    "a name came back"
                );
            }
        }
        assert!(plan.update.is_empty());
        if set.status.as_ref() != Some(&plan.status) && self.write(&mut left) {
            set.status = Some(plan.status);
        }
        self.store(set);
    }

    fn progress(&mut self, index: usize) {
        let machine = &mut self.machines[index];
        if is_deleting(machine) {
            self.machines.remove(index);
        } else if machine.spec.version.as_deref() != Some(BROKEN) {
            set_condition(machine, condition::AVAILABLE, true);
        }
    }

    /// Returns whether the event took an available Machine away by itself.
    fn apply(&mut self, event: &Event) -> bool {
        let (sets, machines) = (self.sets.len(), self.machines.len());
        let before = self.available();
        match *event {
            Event::Deployment(writes) => self.run_deployment(writes),
            Event::Set(index, writes) if sets > 0 => self.run_set(index % sets, writes),
            Event::Progress(index) if machines > 0 => self.progress(index % machines),
            Event::Fail(index) if machines > 0 => {
                set_condition(
                    &mut self.machines[index % machines],
                    condition::AVAILABLE,
                    false,
                );
            }
            Event::Delete(index) if machines > 0 => {
                self.machines[index % machines].metadata.deletion_timestamp = Some(Time(at(0)));
            }
            Event::Template(version) => {
                self.deployment.spec.template.spec.version = Some(version.to_string())
            }
            Event::Scale(replicas) => self.deployment.spec.replicas = Some(replicas),
            _ => {}
        }
        matches!(event, Event::Fail(_) | Event::Delete(_)) && self.available() < before
    }

    /// Runs everything in turn until a whole round writes nothing.
    fn settle(&mut self) {
        for _ in 0..200 {
            let before = (self.writes, self.machines.clone());
            self.run_deployment(usize::MAX);
            (0..self.sets.len()).for_each(|index| self.run_set(index, usize::MAX));
            (0..self.machines.len())
                .rev()
                .for_each(|index| self.progress(index));
            if before == (self.writes, self.machines.clone()) {
                return;
            }
        }
        panic!("the controllers never stop writing");
    }

    fn available(&self) -> usize {
        self.machines
            .iter()
            .filter(|machine| is_available(machine))
            .count()
    }

    fn sizes(&self) -> Vec<usize> {
        Vec::from_iter(self.sets.iter().map(|set| count(set.spec.replicas)))
    }

    fn of_version(&self, version: &str) -> usize {
        self.machines
            .iter()
            .filter(|machine| machine.spec.version.as_deref() == Some(version))
            .count()
    }

    /// The fewest available Machines and the most Machines that the spec allows.
    fn bounds(&self) -> (usize, usize) {
        let replicas = count(self.deployment.spec.replicas);
        match Budgets::of(&self.deployment.spec).unwrap() {
            Budgets::Rolling { surge, unavailable } => {
                (replicas.saturating_sub(unavailable), replicas + surge)
            }
            Budgets::OnDelete => (replicas, replicas),
        }
    }
}

fn rolling() -> impl Strategy<Value = Value> {
    let budget = || {
        prop_oneof![
            (0..4).prop_map(|n| json!(n)),
            (0..=100).prop_map(|n| json!(format!("{n}%")))
        ]
    };
    (budget(), budget()).prop_map(|(surge, unavailable)| {
        json!({"type": "RollingUpdate", "rollingUpdate": {"maxSurge": surge, "maxUnavailable": unavailable}})
    })
}

fn events(trouble: bool) -> impl Strategy<Value = Vec<Event>> {
    let writes = || prop_oneof![3 => Just(usize::MAX), 1 => 0..3usize];
    let calm = prop_oneof![
        5 => writes().prop_map(Event::Deployment),
        8 => (0..6usize, writes()).prop_map(|(set, writes)| Event::Set(set, writes)),
        8 => (0..60usize).prop_map(Event::Progress),
        1 => (1..4u8).prop_map(Event::Template),
    ];
    let rough = prop_oneof![
        (0..60usize).prop_map(Event::Fail),
        (0..60usize).prop_map(Event::Delete),
        (0..7).prop_map(Event::Scale)
    ];
    let event = if trouble {
        prop_oneof![8 => calm, 1 => rough].boxed()
    } else {
        calm.boxed()
    };
    proptest::collection::vec(event, 0..120)
}

proptest! {
    #![proptest_config(hostel_testkit::proptest_config(128))]

    #[test]
    fn budgets_hold_under_any_order_of_events(
        replicas in 0..7,
        strategy in rolling(),
        events in any::<bool>().prop_flat_map(events),
    ) {
        let mut cluster = Cluster::new(replicas, &strategy);
        let (mut floor, mut ceiling) = cluster.bounds();
        for event in &events {
            let lost = usize::from(cluster.apply(event));
            floor = floor.saturating_sub(lost).min(cluster.bounds().0);
            ceiling = ceiling.max(cluster.bounds().1);
            prop_assert!(cluster.available() >= floor, "{} available after {:?}", cluster.available(), event);
            prop_assert!(cluster.machines.len() <= ceiling, "{} after {:?}", cluster.machines.len(), event);
        }

        // Whatever went before, a revision that works takes over, and then nothing is written.
        cluster.apply(&Event::Template(1));
        cluster.settle();
        let replicas = count(cluster.deployment.spec.replicas);
        prop_assert_eq!((cluster.machines.len(), cluster.of_version("1"), cluster.sets.len()), (replicas, replicas, 1));
    }

    #[test]
    fn a_broken_revision_stops_within_the_budget_and_a_revert_keeps_the_survivors(
        replicas in 1..7,
        rescaled in 1..7,
        strategy in rolling(),
    ) {
        let mut cluster = Cluster::new(replicas, &strategy);
        let working = cluster.deployment.spec.template.clone();
        cluster.apply(&Event::Template(3));
        cluster.settle();
        let (floor, ceiling) = cluster.bounds();
        prop_assert!(cluster.available() >= floor && cluster.machines.len() <= ceiling);
        prop_assert!(cluster.of_version(BROKEN) > 0);

        cluster.apply(&Event::Scale(rescaled));
        cluster.settle();
        prop_assert!(cluster.available() >= floor.min(cluster.bounds().0));
        prop_assert!(cluster.machines.len() <= cluster.bounds().1);

        let survivors: Vec<_> = cluster.machines.iter().filter(|m| is_available(m)).cloned().collect();
        cluster.deployment.spec.template = working;
        cluster.settle();
        prop_assert_eq!((cluster.available(), cluster.of_version(BROKEN)), (count(Some(rescaled)), 0));
        prop_assert!(survivors.iter().all(|survivor| cluster.machines.contains(survivor)));
    }

    #[test]
    fn on_delete_never_surges_and_replaces_nothing_by_itself(replicas in 0..7, events in events(false), victim in 0..60usize) {
        let mut cluster = Cluster::new(replicas, &json!({"type": "OnDelete"}));
        let original = cluster.machines.clone();
        for event in events.iter().chain([&Event::Template(1)]) {
            cluster.apply(event);
        }
        cluster.settle();
        prop_assert_eq!(&cluster.machines, &original);

        cluster.apply(&Event::Delete(victim));
        for event in events.iter().filter(|event| !matches!(event, Event::Template(_))) {
            cluster.apply(event);
            prop_assert!(cluster.machines.len() <= original.len());
        }
        cluster.settle();
        prop_assert_eq!((cluster.machines.len(), cluster.of_version("1")), (original.len(), original.len().min(1)));
    }
}

#[test]
fn an_outage_of_all_old_machines_does_not_hand_them_to_a_broken_revision() {
    let mut cluster = Cluster::new(3, &json!({"type": "RollingUpdate"}));
    (0..3).for_each(|index| assert!(cluster.apply(&Event::Fail(index))));
    cluster.apply(&Event::Template(3));
    for step in 0..20 {
        cluster.apply(&Event::Deployment(usize::MAX));
        cluster.apply(&Event::Set(step, usize::MAX));
    }
    assert_eq!((cluster.machines.len(), cluster.of_version(BROKEN)), (4, 1));
    assert!(!cluster.machines.iter().any(is_deleting));
}

#[test]
fn a_revert_takes_no_machine_while_the_set_it_returns_to_may_still_be_shrinking() {
    let mut cluster = Cluster::new(2, &json!({"type": "RollingUpdate"}));
    let first = cluster.deployment.spec.template.clone();
    let reconcile = Event::Deployment(usize::MAX);
    let surge = [
        Event::Set(1, usize::MAX),
        Event::Progress(2),
        reconcile.clone(),
    ];
    for event in [Event::Template(1), reconcile.clone()].iter().chain(&surge) {
        cluster.apply(event);
    }
    assert_eq!(cluster.sizes(), [1, 1]);

    // The first set's reconcile has read its size of 1, and has yet to delete.
    cluster.deployment.spec.template = first;
    for _ in 0..3 {
        cluster.apply(&reconcile);
    }
    assert_eq!(cluster.sizes(), [2, 1]);
}

#[test]
fn a_scale_down_in_a_rollout_keeps_the_new_machine_that_is_booting() {
    let mut cluster = Cluster::new(10, &json!({"type": "RollingUpdate"}));
    let reconcile = Event::Deployment(usize::MAX);
    let (old_set, new_set) = (Event::Set(0, usize::MAX), Event::Set(1, usize::MAX));
    let first = [
        &Event::Template(1),
        &reconcile,
        &new_set,
        &Event::Progress(10),
    ];
    for event in first.into_iter().chain([&reconcile, &old_set]) {
        cluster.apply(event);
    }
    cluster.machines.retain(|machine| !is_deleting(machine));
    for event in [&reconcile, &new_set, &Event::Scale(8), &reconcile] {
        cluster.apply(event);
    }
    assert_eq!(cluster.sizes(), [7, 2]);

    // The old set has yet to act on its size of 7.
    for event in [&Event::Scale(5), &reconcile, &old_set, &reconcile] {
        cluster.apply(event);
    }
    assert_eq!(cluster.sizes(), [4, 2]);
}

#[test]
fn on_delete_leaves_a_place_to_the_machine_that_is_being_made_for_it() {
    let mut cluster = Cluster::new(1, &json!({"type": "OnDelete"}));
    let reconcile = Event::Deployment(usize::MAX);
    for event in [
        &Event::Scale(2),
        &reconcile,
        &Event::Template(1),
        &reconcile,
    ] {
        cluster.apply(event);
    }
    assert_eq!(cluster.sets[0].spec.replicas, Some(2));
    cluster.settle();
    assert_eq!((cluster.machines.len(), cluster.of_version("1")), (2, 1));
}

#[test]
fn a_pause_or_an_invalid_budget_changes_no_set() {
    for change in [
        json!({"paused": true}),
        json!({"rollout": {"strategy": {"type": "RollingUpdate", "rollingUpdate": {"maxSurge": "lots"}}}}),
    ] {
        let mut cluster = Cluster::new(2, &json!({"type": "RollingUpdate"}));
        let mut spec = json!(cluster.deployment.spec);
        spec.as_object_mut()
            .unwrap()
            .extend(change.as_object().unwrap().clone());
        cluster.deployment.spec = parse(spec);
        let sets = cluster.sets.clone();
        cluster.apply(&Event::Template(1));
        cluster.settle();
        assert_eq!(cluster.sets, sets);
        let status = json!(cluster.deployment.status).to_string();
        assert!(
            status.contains(r#""reason":"Paused""#) || status.contains("maxSurge"),
            "{status}"
        );
    }
}
