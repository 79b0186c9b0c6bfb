//! What the planner decides, case by case. Faults and races are left to the simulation.

mod learning;
mod world;

use self::world::{GPU, SMALL, World, pods};
use super::{
    serving::{AFTER_FINISHING, AFTER_VANISHING},
    *,
};
use crate::demand::pods::Usage;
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
fn a_pool_whose_machines_are_still_coming_gives_no_room_away_by_shrinking() {
    let mut world = World::new(4);
    world.wrap(&[(SMALL, 3)]);
    world.settle();
    world.0.workloads[0].pod_sets = Ok(vec![pods(SMALL, 1)]);
    world.0.workloads[0].demand = "fewer".to_owned();
    world.wrap(&[(GPU, 3)]);
    world.settle();
    assert_eq!(world.states(), [Provisioning, Waiting]);
    world.run();
    assert_eq!(world.sizes(), [(SMALL, 1), (GPU, 3)]);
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
    assert!(world.told(3).message.contains("behind another workload"));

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
        scheduled: 1,
        ..Usage::default()
    };
    let finished = Usage {
        finished: true,
        ..Usage::default()
    };
    for (history, grace_period) in [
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
        world.wait(grace_period.as_secs() - 1);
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
