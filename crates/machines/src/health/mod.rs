//! The MachineHealthCheck controller.

mod plan;

use std::{collections::HashMap, sync::Arc};

use hostel_api::capi::{Machine, MachineDeployment, MachineHealthCheck, MachineSet};
use hostel_api::{aws_machine::TERMINATING, reported::node_condition};
use hostel_reconcile::{
    Cache, Controller, Event, Next, Object, ObjectKey, Plan, Queue, Result, Severity, Write, named,
};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;

use self::plan::Candidate;
use crate::deployment;
use crate::machine::node::{belongs_to, expected_name};
use crate::objects::{controller_name, controls, is_deleting, is_paused};
use crate::set::plan::INTERRUPTED_ANNOTATION;
use crate::world::{A_WORKER_EACH, World, tenancy};

/// All of a check's namespace, and its cluster's Nodes.
pub struct Observed<'a> {
    pub deployments: Vec<Arc<MachineDeployment>>,
    pub sets: Vec<Arc<MachineSet>>,
    pub machines: Vec<Arc<Machine>>,
    pub node_named: &'a dyn Fn(&str) -> Option<Arc<Node>>,
    /// `None` while the cluster does not answer, has lost its data or is being restored.
    pub reachable_since: Option<Timestamp>,
}

pub async fn run(world: &World) {
    let queue = Queue::new("machinehealthcheck");
    let checks = world.management.cache::<MachineHealthCheck>();
    let controller = Controller::on(queue.clone())
        .reconciles(&checks)
        .watches(&world.deployments, checks_beside(&checks))
        .watches(&world.sets, checks_beside(&checks))
        .watches(&world.machines, checks_beside(&checks))
        .sharded(world.shard(), tenancy(&checks))
        .rate_limited()
        .workers(A_WORKER_EACH);
    let all = checks.clone();
    let on_node = move |namespace: &str, _: Option<&str>| {
        (keys_in(&all, namespace).into_iter()).for_each(|check| queue.push(check, "Node"));
    };
    tokio::join!(
        world.follow_nodes(on_node),
        controller.run(|key| reconcile(world, &checks, key))
    );
}

fn keys_in(checks: &Cache<MachineHealthCheck>, namespace: &str) -> Vec<ObjectKey> {
    Vec::from_iter(
        checks
            .in_namespace(namespace)
            .iter()
            .map(|it| ObjectKey::of(&**it)),
    )
}

fn checks_beside<K: Object>(
    checks: &Cache<MachineHealthCheck>,
) -> impl Fn(&K) -> Vec<ObjectKey> + use<K> {
    let checks = checks.clone();
    move |object| keys_in(&checks, &object.namespace().unwrap_or_default())
}

async fn reconcile(
    world: &World,
    checks: &Cache<MachineHealthCheck>,
    key: ObjectKey,
) -> Result<Next> {
    let Some(check) = checks.find(&key).filter(|check| !is_deleting(&**check)) else {
        return Ok(Next::Idle);
    };
    let namespace = &key.namespace;
    let nodes = (world.live_nodes(namespace)).filter(|_| !world.is_recovering(namespace));
    if nodes.is_none()
        && let Some(grace_period) = world.grace_period(namespace)
    {
        return Ok(Next::After(grace_period));
    }
    let plan = {
        let observed = Observed {
            deployments: world.deployments.in_namespace(namespace),
            sets: world.sets.in_namespace(namespace),
            machines: world.machines.in_namespace(namespace),
            node_named: &|name| nodes.as_ref()?.get("", name),
            reachable_since: nodes.as_ref().and_then(Cache::live_since),
        };
        plan(&check, &observed, Timestamp::now())
    };
    let guest = world.guests.in_namespace(namespace);
    plan.apply_across(&world.management, guest.as_ref().map(|it| &it.connection))
        .await
}

pub fn plan(check: &Arc<MachineHealthCheck>, observed: &Observed, now: Timestamp) -> Plan {
    // Each is read once, so that what is confirmed below is what was judged.
    let name_of = |machine: &Machine| {
        expected_name(machine).map_or_else(|| machine.name_any(), str::to_owned)
    };
    let names = observed.machines.iter().map(|machine| name_of(machine));
    let nodes: HashMap<_, _> = names
        .filter_map(|name| Some((name.clone(), (observed.node_named)(&name)?)))
        .collect();
    let candidates = observed.machines.iter().map(|machine| Candidate {
        machine,
        node: (nodes.get(&name_of(machine)).map(Arc::as_ref))
            .filter(|node| belongs_to(node, machine)),
        replaceable: is_replaceable(machine, observed),
    });
    let candidates = Vec::from_iter(candidates);
    let decided = plan::plan(check, &candidates, observed.reachable_since, now);

    let mut plan = Plan::only(Write::status(check, decided.status));
    plan.due = decided.look_again;
    for (machine, why) in decided.replace {
        // A watch can stay open and silent, on a frozen API server or a broken connection, while the Node recovers.
        let name = name_of(machine);
        let judged = nodes.get(&name).map(|node| node.resource_version());
        let is_as_judged = Write::confirm::<Node>(ObjectKey::new("", name), move |stored| {
            stored.map(|it| it.resource_version.clone()) == judged
        });
        plan.ordered.push(is_as_judged.in_hosted_cluster());
        let notice = nodes
            .get(&name_of(machine))
            .and_then(|it| node_condition(it, TERMINATING));
        if notice.is_some_and(|it| it.status == "True") {
            plan.ordered
                .push(Write::edit(&Arc::new(machine.clone()), |it| {
                    it.annotations_mut()
                        .insert(INTERRUPTED_ANNOTATION.to_owned(), String::new());
                }));
        }
        let message = format!("replacing Machine {}: {why}", machine.name_any());
        let event = Event::new(
            &**check,
            Severity::Warning,
            "MachineMarkedUnhealthy",
            message,
        );
        plan.ordered
            .push(Write::delete(Arc::new(machine.clone())).map(|it| it.announcing([event])));
    }
    plan
}

/// Whether a set would make another Machine. The sets of a paused deployment carry no mark of the pause.
fn is_replaceable(machine: &Machine, observed: &Observed) -> bool {
    let set = controller_name::<MachineSet>(machine).and_then(|name| named(&observed.sets, name));
    set.filter(|set| controls(&***set, machine))
        .is_some_and(|set| {
            let deployment = controller_name::<MachineDeployment>(&**set)
                .and_then(|name| named(&observed.deployments, name));
            !is_paused(&**set) && !deployment.is_some_and(|it| deployment::plan::paused(it))
        })
}
