//! Zones, labels, Kueue's Workloads, and what is done when the forecast fails.

use serde_json::json;

use super::*;
use crate::{demand::kueue::Owner, packing::PodGroup};

/// Pods of 2 CPUs that name no type.
fn any(count: u32) -> PodSet {
    PodSet {
        instance_type: None,
        ..pods(SMALL, count)
    }
}

fn places(world: &World) -> String {
    let pools = world.0.pools.iter().filter(|it| !it.deleting);
    describe(
        &pools
            .map(|it| (Offer::of(&it.spec, &world.0.terms), it.spec.replicas))
            .collect(),
    )
}

fn owned(world: &mut World, count: u32) -> usize {
    let index = world.submit(Kind::Provision, vec![any(count)]);
    world.0.workloads[index].owner = Some(Owner::default());
    index
}

#[test]
fn pods_get_the_zone_and_the_labels_that_they_select() {
    let mut world = World::new(9);
    world.0.terms.zones = vec!["a".to_owned(), "b".to_owned()];
    world.0.terms.node_labels = [(
        "tier".to_owned(),
        vec!["plain".to_owned(), "gold".to_owned()],
    )]
    .into();
    let selecting = |key, value| {
        let mut set = any(1);
        set.pods.pod = set.pods.pod.selecting(key, value);
        set
    };
    world.submit(
        Kind::Provision,
        vec![selecting(ZONE, "b"), selecting("tier", "gold")],
    );
    world.submit(Kind::Provision, vec![selecting("tier", "lead")]);
    world.run();
    assert_eq!(places(&world), "2 m5.large in b tier=gold");
    assert_eq!(world.states(), [Provisioned, Failed]);
}

#[test]
fn offered_labels_are_combined_for_alternatives_and_for_anti_affinity() {
    let required = |terms| json!({"requiredDuringSchedulingIgnoredDuringExecution": terms});
    let either = [("class", "premium"), ("disk", "ssd")].map(|(key, value)| json!({"matchExpressions": [{"key": key, "operator": "In", "values": [value]}]}));
    for (kind, terms, expected) in [
        (
            "nodeAffinity",
            json!({"nodeSelectorTerms": either}),
            "1 m5.large class=plain disk=ssd",
        ),
        (
            "podAntiAffinity",
            json!([{"topologyKey": "class", "labelSelector": {}}]),
            "1 m5.large class=plain disk=hdd, 1 m5.large class=premium disk=hdd",
        ),
    ] {
        let mut world = World::new(9);
        world.0.terms.node_labels =
            serde_json::from_str(r#"{"class": ["plain", "premium"], "disk": ["hdd", "ssd"]}"#)
                .unwrap();
        let template = json!({"spec": {"containers": [], "affinity": {kind: required(terms)}}});
        let mut set = any(2);
        set.pods.pod =
            crate::packing::PodShape::of_template("ns", &serde_json::from_value(template).unwrap())
                .unwrap();
        world.submit(Kind::Provision, vec![set]);
        world.run();
        assert_eq!(places(&world), expected);
    }
}

#[test]
fn a_warm_pool_without_the_devices_of_its_type_is_not_handed_on() {
    let mut world = World::new(9);
    world.0.terms.keep_warm = Duration::from_secs(60);
    world.submit(Kind::Provision, vec![any(1)]);
    world.run();
    world.end(0);
    world.run();
    world
        .0
        .nodes
        .values_mut()
        .for_each(|it| it.without_devices = 1);
    world.submit(Kind::Provision, vec![any(1)]);
    world.settle();
    assert_eq!(world.0.pools.len(), 2);
}

#[test]
fn a_capacity_error_moves_on_to_the_next_zone_and_type_within_the_timeout() {
    let mut world = World::new(9);
    world.0.terms.zones = vec!["a".to_owned(), "b".to_owned()];
    world.submit(Kind::Provision, vec![any(1)]);
    for expected in [
        "m5.large in a",
        "m5.large in b",
        "g4dn.xlarge in a",
        "g4dn.xlarge in b",
        "g4dn.xlarge in b",
    ] {
        world.settle();
        world.0.pools.retain(|it| !it.deleting);
        assert_eq!(
            (places(&world), world.states()),
            (format!("1 {expected}"), vec![Provisioning])
        );
        world.0.pools[0].is_refused = true;
        world.wait(180);
    }
    world.settle();
    assert_eq!(world.told(0).reason, "ProvisionTimeout");
}

#[test]
fn nodes_that_offer_less_than_foreseen_are_exchanged_before_the_workload_starts() {
    let mut world = World::new(9);
    world.submit(Kind::Provision, vec![any(1)]);
    world.settle();
    world.boot();
    world
        .0
        .catalog
        .shapes
        .get_mut(SMALL)
        .unwrap()
        .free
        .set("cpu", 1900);
    world.0.catalog.corrected.insert(SMALL.to_owned());
    let step = plan(&world.0).steps.remove(0);
    assert!(step.has_learnt && step.record.unwrap().message.contains("m5.large offer less"));
    world.run();
    assert_eq!(
        (world.sizes(), world.states()),
        (vec![(GPU, 1)], vec![Provisioned])
    );
}

#[test]
fn pods_left_without_room_get_it_but_only_as_many_as_were_asked_for() {
    let mut world = World::new(9);
    world.submit(Kind::Provision, vec![pods(SMALL, 3)]);
    world.run();
    let workload = &mut world.0.workloads[0];
    workload.usage = Usage {
        active: true,
        scheduled: 2,
        running: 2,
        ..Usage::default()
    };
    workload.stuck = vec![PodGroup {
        count: 50,
        ..any(1).pods
    }];
    world.settle();
    assert_eq!(world.sizes(), [(SMALL, 4)]);
}

#[test]
fn a_workload_none_of_whose_pods_gets_a_node_is_revoked() {
    for kind in [Kind::Provision, Kind::AppWrapper] {
        let mut world = World::new(1);
        world.submit(kind, vec![any(1)]);
        world.run();
        world.0.workloads[0].usage = Usage {
            active: true,
            pending_since: Some(world.0.now),
            ..Usage::default()
        };
        world.0.workloads[0].denial = Some("0/1 nodes are available".to_owned());
        world.run();
        world.wait(899);
        world.run();
        assert_eq!(world.sizes(), [(SMALL, 1)]);
        world.wait(1);
        world.run();
        assert_eq!(
            (world.told(0).reason.as_str(), world.sizes()),
            (reason::REVOKED, vec![])
        );
        assert!(world.told(0).message.ends_with("0/1 nodes are available"));
    }
}

#[test]
fn an_admitted_workload_keeps_its_nodes_between_two_attempts() {
    let mut world = World::new(1);
    owned(&mut world, 1);
    world.run();
    world.0.workloads[0].owner.as_mut().unwrap().is_admitted = true;
    for usage in [
        Usage {
            finished: true,
            scheduled: 1,
            ..Usage::default()
        },
        Usage::default(),
    ] {
        world.0.workloads[0].usage = usage;
        world.run();
        world.wait(9999);
        world.run();
    }
    assert_eq!(
        (world.states(), world.sizes()),
        (vec![State::InUse], vec![(SMALL, 1)])
    );
    assert!(!world.0.workloads[0].has_finalizer);
}

#[test]
fn room_goes_by_priority_and_a_preemptor_gets_the_nodes_that_it_freed() {
    for request_is_deleted in [false, true] {
        let mut world = World::new(2);
        world.0.terms.keep_warm = Duration::from_secs(60);
        owned(&mut world, 2);
        world.run();
        let name = world.0.pools[0].spec.name.clone();
        owned(&mut world, 2);
        let urgent = owned(&mut world, 2);
        world.0.workloads[urgent].priority = Some(100);
        let urgent = world.0.workloads[urgent].clone();
        let victim = &mut world.0.workloads[0];
        (victim.owner.as_mut().unwrap().is_evicted, victim.asking) = (true, false);
        world.0.workloads.drain(..usize::from(request_is_deleted));
        world.run();
        assert_eq!(
            Vec::from_iter(world.held_by(&urgent).map(|it| &it.spec.name)),
            [&name]
        );
        assert!(world.states().iter().rev().skip(1).all(|it| *it == Waiting));
    }
}
