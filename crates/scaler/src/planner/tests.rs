//! The planner against a model of the cluster and the back end, in which any write may be the last.

use proptest::prelude::*;

use super::*;
use crate::{
    demand::pods::Usage,
    packing::{PodGroup, PodShape, Resources},
};

const SMALL: &str = "m5.large";
const GPU: &str = "g4dn.xlarge";

/// Pods that each fill a node of their type.
fn pods(instance_type: &str, count: u32) -> PodSet {
    let cpu = if instance_type == SMALL { 2000 } else { 4000 };
    let pod = PodShape::needing(Resources::from_iter([("cpu", cpu)]));
    PodSet {
        pods: PodGroup { pod, count },
        instance_type: Some(instance_type.to_owned()),
    }
}

#[derive(Clone)]
struct World(Input);

impl World {
    fn new(max_nodes: u32) -> Self {
        let shape = |name: &str| {
            let shape = NodeShape::simulated(name, hostel_api::shapes::lookup(name).unwrap());
            (name.to_owned(), shape)
        };
        Self(Input {
            now: "2026-01-01T00:00:00Z".parse().unwrap(),
            terms: Terms {
                max_nodes,
                ..Terms::default()
            },
            max_name_length: 15,
            catalog: Catalog {
                shapes: [shape(SMALL), shape(GPU)].into(),
                choices: vec![SMALL.to_owned(), GPU.to_owned()],
                daemons: Vec::new(),
            },
            ..Input::default()
        })
    }

    fn submit(&mut self, kind: Kind, sets: Vec<PodSet>) -> usize {
        self.wait(1);
        let index = self.0.workloads.len();
        let name = format!("work-{}", self.0.now.as_second());
        let meta = kube::api::ObjectMeta {
            uid: Some(name.clone()),
            name: Some(name),
            namespace: Some("ns".to_owned()),
            ..Default::default()
        };
        let mut workload = Workload::new(kind, &meta);
        (workload.created, workload.pod_sets) = (self.0.now, Ok(sets));
        self.0.workloads.push(workload);
        index
    }

    fn wrap(&mut self, sets: &[(&str, u32)]) -> usize {
        let sets = sets.iter().map(|(name, count)| pods(name, *count));
        self.submit(Kind::AppWrapper, sets.collect())
    }

    fn wait(&mut self, seconds: u64) {
        self.0.now += Duration::from_secs(seconds);
    }

    /// Makes at most `budget` of the plan's writes, and returns how many.
    fn pass(&mut self, budget: usize) -> usize {
        let plan = plan(&self.0);
        let mut left = budget;
        let mut may_write = || left.checked_sub(1).map(|less| left = less).is_some();
        for step in plan.steps {
            let workload = &mut self.0.workloads[step.workload];
            let differs =
                (&workload.record, workload.has_finalizer) != (&step.record, step.finalizer);
            if differs && may_write() {
                (workload.record, workload.has_finalizer) = (step.record, step.finalizer);
            }
            for change in step.changes.into_iter().filter(|_| may_write()) {
                self.change(change);
            }
        }
        for (pool, _) in plan.sweep.into_iter().filter(|_| may_write()) {
            self.change(Change::Delete(pool));
        }
        budget - left
    }

    fn change(&mut self, change: Change) {
        let (Change::Create(spec) | Change::Update(spec) | Change::Delete(Pool { spec, .. })) =
            change.clone();
        let found = self.0.pools.iter_mut().find(|it| it.spec.name == spec.name);
        match (change, found) {
            (Change::Create(_), None) => self.0.pools.push(Pool {
                spec,
                ..Pool::default()
            }),
            (Change::Update(_), Some(pool)) if !pool.deleting => {
                self.0.nodes.entry(spec.name.clone()).or_default().ready = 0;
                pool.spec = spec;
            }
            (Change::Delete(_), Some(pool)) => pool.deleting = true,
            (change, _) => panic!("impossible: {change:?}"),
        }
    }

    fn settle(&mut self) {
        assert!(
            (0..10).any(|_| self.pass(usize::MAX) == 0),
            "it never settles"
        );
    }

    /// Machines come and go.
    fn boot(&mut self) {
        self.0.pools.retain(|pool| !pool.deleting);
        let all = |count| Nodes {
            present: count,
            ready: count,
            busy: false,
        };
        let pools = self.0.pools.iter();
        self.0.nodes = pools
            .map(|it| (it.spec.name.clone(), all(it.spec.replicas)))
            .collect();
    }

    fn run(&mut self) {
        for _ in 0..4 {
            self.settle();
            self.boot();
        }
        self.settle();
    }

    fn end(&mut self, index: usize) {
        self.0.workloads[index].ended = Some("completed");
    }

    fn told(&self, index: usize) -> &Record {
        self.0.workloads[index].record.as_ref().unwrap()
    }

    fn states(&self) -> Vec<State> {
        self.0
            .workloads
            .iter()
            .filter_map(Workload::state)
            .collect()
    }

    fn sizes(&self) -> Vec<(&str, u32)> {
        let pools = self.0.pools.iter().filter(|pool| !pool.deleting);
        pools
            .map(|it| (it.spec.instance_type.as_str(), it.spec.replicas))
            .collect()
    }

    fn held_by(&self, workload: &Workload) -> impl Iterator<Item = &Pool> {
        (self.0.pools.iter()).filter(|it| it.spec.labels.get(claim::WORKLOAD) == Some(&workload.id))
    }
}

use State::{Failed, Provisioned, Provisioning, Released, Waiting};

#[test]
fn a_running_app_wrapper_that_loses_its_record_keeps_its_pools() {
    let mut world = World::new(4);
    let index = world.wrap(&[(SMALL, 2)]);
    world.run();
    let workload = &mut world.0.workloads[index];
    (workload.asking, workload.record, workload.has_finalizer) = (false, None, false);
    world.run();
    assert_eq!(world.told(index).state, State::Provisioned);
    assert_eq!(world.0.pools.len(), 1);
    world.end(index);
    world.run();
    assert!(world.0.pools.is_empty());
}

#[test]
fn a_repeated_type_adds_up_and_an_unknown_one_gets_a_node_a_pod() {
    let mut world = World::new(20);
    world.wrap(&[(SMALL, 2), ("odd.type", 3), (SMALL, 4)]);
    world.run();
    assert_eq!(world.sizes(), [(SMALL, 6), ("odd.type", 3)]);
    assert_eq!(world.states(), [Provisioned]);
}

#[test]
fn a_changed_count_resizes_the_pool() {
    let mut world = World::new(10);
    world.wrap(&[(SMALL, 2)]);
    world.run();
    let name = world.0.pools[0].spec.name.clone();
    for count in [10, 9] {
        world.0.workloads[0].pod_sets = Ok(vec![pods(SMALL, count)]);
        world.0.workloads[0].demand = count.to_string();
        world.settle();
        assert_eq!(world.states(), [Provisioning]);
        world.run();
        assert_eq!(
            (world.sizes(), &world.0.pools[0].spec.name),
            (vec![(SMALL, count)], &name)
        );
    }
}

#[test]
fn a_pool_whose_machines_will_not_go_cannot_grow_back_past_the_cap() {
    // The cluster may show the Nodes of those machines, or hide them.
    for (present, machines) in [(10, 0), (1, 10)] {
        let mut world = World::new(10);
        world.wrap(&[(SMALL, 1)]);
        world.run();
        world.0.pools[0].machines = machines;
        world
            .0
            .nodes
            .values_mut()
            .for_each(|it| it.present = present);
        world.0.workloads[0].pod_sets = Ok(vec![pods(SMALL, 10)]);
        world.0.workloads[0].demand = "more".to_owned();
        world.settle();
        assert_eq!((world.states(), world.sizes()), (vec![Waiting], vec![]));
        world.run();
        assert_eq!(world.sizes(), [(SMALL, 10)]);
    }
}

#[test]
fn a_workload_that_cannot_be_read_is_not_taken_for_gone() {
    let mut world = World::new(2);
    world.wrap(&[(SMALL, 2)]);
    world.run();
    world.0.unreadable.insert(world.0.workloads.remove(0).id);
    world.run();
    assert_eq!(world.sizes(), [(SMALL, 2)]);
    world.0.unreadable.clear();
    world.run();
    assert_eq!(world.sizes(), []);
}

#[test]
fn workloads_wait_in_order_and_one_that_never_fits_blocks_nobody() {
    let mut world = World::new(4);
    for count in [5, 3, 2, 1] {
        world.wrap(&[(SMALL, count)]);
    }
    world.run();
    assert_eq!(world.states(), [Failed, Provisioned, Waiting, Waiting]);
    assert_eq!(
        world.told(0).message,
        "it needs 5 nodes, and the limit is 4"
    );
    assert!(world.told(3).message.contains("behind an earlier workload"));

    world.end(1);
    world.settle();
    assert_eq!(
        world.states()[2],
        Waiting,
        "machines that are going still count"
    );
    assert!(world.0.workloads[1].has_finalizer);
    world.run();
    assert_eq!(world.states(), [Failed, Released, Provisioned, Provisioned]);
    assert!(!world.0.workloads[1].has_finalizer);

    world.0.terms.max_nodes = 8;
    world.run();
    assert_eq!(world.states()[0], Provisioned);
}

#[test]
fn a_type_that_is_not_allowed_buys_nothing() {
    let mut world = World::new(4);
    world.0.terms.instance_types = Some(vec![SMALL.to_owned()]);
    world.wrap(&[(SMALL, 1), (GPU, 1)]);
    world.run();
    assert_eq!((world.states(), world.sizes()), (vec![Failed], vec![]));
    assert!(world.told(0).message.contains("g4dn.xlarge is not allowed"));
}

#[test]
fn one_late_pool_releases_all_for_good() {
    let mut world = World::new(9);
    world.wrap(&[(SMALL, 2), (GPU, 1)]);
    world.settle();
    world.boot();
    world.0.nodes.remove(&world.0.pools[0].spec.name);
    world.0.pools[0].problem = Some("no GPUs left".to_owned());
    world.wait(899);
    world.settle();
    assert_eq!(
        plan(&world.0).wake,
        Some(world.0.now + Duration::from_secs(1))
    );
    world.wait(1);
    world.run();
    assert_eq!((world.states(), world.sizes()), (vec![Failed], vec![]));
    let message = &world.told(0).message;
    assert!(
        message.contains("2 of 3 nodes") && message.contains("no GPUs left"),
        "{message}"
    );
}

#[test]
fn a_deleted_pool_revokes_the_rest_and_does_not_come_back() {
    let mut world = World::new(9);
    world.wrap(&[(SMALL, 2), (GPU, 1)]);
    world.run();
    world.0.pools.pop();
    world.run();
    assert_eq!(
        (world.told(0).reason.as_str(), world.sizes()),
        (reason::REVOKED, vec![])
    );
}

#[test]
fn warm_nodes_pass_on_make_room_and_expire() {
    let mut world = World::new(3);
    world.0.terms.keep_warm = Duration::from_secs(60);
    world.wrap(&[(GPU, 3)]);
    world.run();
    let name = world.0.pools[0].spec.name.clone();
    world.end(0);
    world.run();
    assert!(!world.0.workloads[0].has_finalizer);

    // Alone it would get the small type.
    let any = PodSet {
        instance_type: None,
        ..pods(SMALL, 1)
    };
    world.submit(Kind::Provision, vec![any]);
    world.run();
    assert_eq!(
        (world.sizes(), &world.0.pools[0].spec.name),
        (vec![(GPU, 1)], &name)
    );
    assert_eq!(world.held_by(&world.0.workloads[1]).count(), 1);
    assert!(
        !world.0.pools[0]
            .spec
            .labels
            .contains_key(&world.0.workloads[0].key.name)
    );

    world.end(1);
    world.wrap(&[(SMALL, 3)]);
    world.run();
    assert_eq!(world.sizes(), [(SMALL, 3)]);
    world.end(2);
    world.run();
    assert_eq!(world.sizes(), [(SMALL, 3)]);
    world.wait(60);
    world.run();
    assert_eq!(world.sizes(), []);
}

#[test]
fn a_request_keeps_its_nodes_while_they_are_used() {
    let active = Usage {
        active: true,
        ..Usage::default()
    };
    let finished = Usage {
        finished: true,
        ..Usage::default()
    };
    for (history, patience) in [
        (&[][..], BOOKING),
        (&[active, finished], AFTER_FINISHING),
        (
            &[active, finished, active, Usage::default()],
            AFTER_VANISHING,
        ),
    ] {
        let mut world = World::new(1);
        world.submit(Kind::Provision, vec![pods(SMALL, 1)]);
        world.run();
        for usage in history {
            world.0.workloads[0].usage = *usage;
            world.run();
            world.wait(if usage.active { 9999 } else { 0 });
        }
        world.wait(patience.as_secs() - 1);
        world.run();
        assert_eq!(world.sizes(), [(SMALL, 1)]);
        world.wait(1);
        world.run();
        assert_eq!((world.states(), world.sizes()), (vec![Released], vec![]));
    }
}

#[test]
fn checks_book_room_once_and_buy_nothing() {
    let mut world = World::new(9);
    world.0.room = vec![world.0.catalog.shapes[SMALL].clone()];
    for retry in [true, true, false] {
        world.submit(Kind::Check { retry }, vec![pods(SMALL, 1)]);
    }
    world.run();
    assert_eq!(world.states(), [Provisioned, Waiting, Failed]);
    world.wait(BOOKING.as_secs());
    world.run();
    assert_eq!(
        (world.states(), world.sizes()),
        (vec![Released, Provisioned, Failed], vec![])
    );
}

#[test]
fn a_newer_format_is_counted_and_left_alone() {
    let mut world = World::new(2);
    let spec = PoolSpec {
        replicas: 2,
        ..PoolSpec::default()
    };
    world.0.pools.push(Pool {
        spec,
        ..Pool::default()
    });
    world.wrap(&[(SMALL, 1)]);
    world.run();
    assert_eq!(
        (world.states(), world.sizes()),
        (vec![Waiting], vec![("", 2)])
    );
}

#[derive(Clone, Debug)]
enum Event {
    Submit(u32, u32),
    Edit(usize, u32),
    End(usize),
    Vanish(usize),
    /// The scaler is killed after this many writes.
    Pass(usize),
    Boot,
    Wait(u64),
}

fn event() -> impl Strategy<Value = Event> {
    prop_oneof![
        3 => (1..5_u32, 0..3_u32).prop_map(|(small, gpu)| Event::Submit(small, gpu)),
        1 => (0..6_usize, 1..5_u32).prop_map(|(index, count)| Event::Edit(index, count)),
        2 => (0..6_usize).prop_map(Event::End),
        1 => (0..6_usize).prop_map(Event::Vanish),
        8 => (0..7_usize).prop_map(Event::Pass),
        3 => Just(Event::Boot),
        1 => (0..600_u64).prop_map(Event::Wait),
    ]
}

proptest! {
    #![proptest_config(hostel_testkit::proptest_config(300))]

    #[test]
    fn the_cap_holds_and_nothing_doubles_leaks_or_returns(
        cap in 1..9_u32,
        keep_warm in prop_oneof![Just(0), Just(300)],
        events in prop::collection::vec(event(), 0..60),
    ) {
        let mut world = World::new(cap);
        world.0.terms.keep_warm = Duration::from_secs(keep_warm);
        for event in events {
            let (before, count) = (world.clone(), world.0.workloads.len());
            match event {
                Event::Submit(small, 0) => drop(world.wrap(&[(SMALL, small)])),
                Event::Submit(small, gpu) => drop(world.wrap(&[(SMALL, small), (GPU, gpu)])),
                Event::Edit(index, gpus) if index < count => {
                    world.0.workloads[index].pod_sets = Ok(vec![pods(GPU, gpus)]);
                    world.0.workloads[index].demand = gpus.to_string();
                }
                Event::End(index) if index < count => world.end(index),
                Event::Vanish(index) if index < count => drop(world.0.workloads.remove(index)),
                Event::Pass(budget) => drop(world.pass(budget)),
                Event::Boot => world.boot(),
                Event::Wait(seconds) => world.wait(seconds),
                _ => {}
            }
            let present = |pool: &Pool| world.0.nodes.get(&pool.spec.name).map_or(0, |it| it.present);
            let machines: u32 = world.0.pools.iter().map(|it| it.spec.replicas.max(present(it))).sum();
            prop_assert!(machines <= cap, "{machines} machines");
            for workload in &world.0.workloads {
                let live = world.held_by(workload).filter(|pool| !pool.deleting);
                let mut types: Vec<_> = live.map(|pool| &pool.spec.instance_type).collect();
                types.sort();
                prop_assert!(types.windows(2).all(|pair| pair[0] != pair[1]), "doubled");
                let held = world.held_by(workload).count();
                prop_assert!(held == 0 || workload.has_finalizer, "the finalizer went early");
                prop_assert!(workload.ended.is_none() || held <= before.held_by(workload).count());
            }
        }
        world.run();
        for workload in world.0.workloads.iter().filter(|it| it.ended.is_none()) {
            let wanted: u32 = workload.pod_sets.iter().flatten().map(|it| it.pods.count).sum();
            let held: u32 = world.held_by(workload).map(|pool| pool.spec.replicas).sum();
            let expected = if workload.state() == Some(Provisioned) { wanted } else { 0 };
            prop_assert_eq!(held, expected, "{:?}", workload.record);
        }
        (0..world.0.workloads.len()).for_each(|index| world.end(index));
        world.run();
        world.wait(keep_warm);
        world.run();
        prop_assert_eq!(world.0.pools, []);
        prop_assert!(world.0.workloads.iter().all(|it| !it.has_finalizer));
    }
}
