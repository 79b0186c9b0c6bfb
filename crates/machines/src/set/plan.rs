//! Decides which Machines a MachineSet creates, updates and deletes.

use std::cmp::Reverse;

use std::collections::HashMap;

use hostel_api::capi::{
    CLUSTER_NAME_LABEL, DELETE_MACHINE_ANNOTATION, DeletionOrder, Machine, MachineSet,
    MachineSetStatus, SET_NAME_LABEL,
};
use hostel_api::conditions::Conditions;
use hostel_api::keys::{self, RELEASE_VERSION};
use jiff::Timestamp;
use kube::ResourceExt;
use kube::api::ObjectMeta;

use crate::machine;
use crate::objects::{
    child_name, child_of, count, counter, created, flag_paused, is_deleting, is_paused,
    label_value, leaves_orphans, propagate,
};
use crate::summary::{self, how_many, is_available, is_ready};
use crate::unsupported;
use hostel_api::capi::CLONED_FROM_ANNOTATION;

/// Annotation on a set that must not replace the Machines it loses.
pub const NO_CREATE_ANNOTATION: &str = "cluster.x-k8s.io/disable-machine-create";
/// Annotation on a set whose MachineDeployment has moved on to another template.
pub const SUPERSEDED_ANNOTATION: &str = keys::SUPERSEDED;
/// Annotation with the number that the next Machine's name derives from. It only grows, so no
/// node name is used twice.
const SERIAL_ANNOTATION: &str = "hostel.dev/next-serial";
/// Machines created in one reconcile, so that a huge set delays no other.
const BATCH: usize = 50;
const RECENT_SERIALS: u32 = 1000;

#[derive(Debug, Default)]
pub struct Plan<'a> {
    pub create: Vec<Machine>,
    /// The set with its serial number advanced, or its empty places given up; to be stored after
    /// `create` and before `delete`.
    pub set: Option<MachineSet>,
    /// Each Machine as it is and as it should be.
    pub update: Vec<(&'a Machine, Machine)>,
    pub delete: Vec<&'a Machine>,
    /// `delete` would be wrong if a Machine had changed unseen: see [`misses_a_mark`].
    pub chooses: bool,
    pub status: MachineSetStatus,
}

/// Annotation on a Machine whose Spot instance has been given notice.
pub const INTERRUPTED_ANNOTATION: &str = "hostel.dev/interrupted";

/// `machines` are the set's own; `taken` knows the name of every Machine in the namespace.
pub fn plan<'a>(
    set: &MachineSet,
    machines: &[&'a Machine],
    taken: impl Fn(&str) -> bool,
    now: Timestamp,
) -> Plan<'a> {
    let desired = if is_deleting(set) {
        0
    } else {
        count(set.spec.replicas)
    };
    let mut plan = Plan {
        status: status(set, desired, machines, now),
        ..Plan::default()
    };
    if is_paused(set) || leaves_orphans(set) {
        return plan;
    }

    // Machines that are being deleted still hold a host, so they keep their place until gone.
    // One that EC2 is taking back does not. A hosted cluster can claim that of any, so a set at most doubles.
    let is_interrupted =
        |it: &&&Machine| is_deleting(**it) && it.annotations().contains_key(INTERRUPTED_ANNOTATION);
    let interrupted = machines.iter().filter(is_interrupted).count().min(desired);
    let may_create = !set.annotations().contains_key(NO_CREATE_ANNOTATION);
    let missing = if may_create {
        desired
            .saturating_sub(machines.len() - interrupted)
            .min(BATCH)
    } else {
        0
    };
    let stored = set
        .annotations()
        .get(SERIAL_ANNOTATION)
        .and_then(|text| text.parse().ok());
    let mut serial: u32 = stored.unwrap_or(0);
    loop {
        let name = child_name(set, &serial.to_string());
        if !taken(&name) {
            if plan.create.len() == missing {
                break;
            }
            plan.create.push(new_machine(set, name));
        }
        serial = serial.wrapping_add(1);
    }
    if serial != stored.unwrap_or(0) {
        let set = plan.set.insert(set.clone());
        set.annotations_mut()
            .insert(SERIAL_ANNOTATION.to_owned(), serial.to_string());
    }

    let members = members(set, machines);
    let superseded = set.annotations().contains_key(SUPERSEDED_ANNOTATION);
    // Only the set knows that it is making no Machine. If its deployment took a place that looks
    // empty, the Machine that was on its way there would be deleted.
    if superseded && !may_create && members.len() < desired {
        plan.set.get_or_insert_with(|| set.clone()).spec.replicas = counter(members.len());
    }

    plan.update = machines
        .iter()
        .map(|machine| (*machine, following(set, (*machine).clone())))
        .filter(|(old, new)| *old != new)
        .collect();
    plan.delete = members.into_iter().skip(desired).collect();
    // A rollout replaces all of an old set, so there the order is not worth a request.
    plan.chooses =
        desired > 0 && !superseded && !plan.delete.iter().all(|machine| is_marked(machine));
    plan.chooses |= is_deleting(set) && !plan.delete.is_empty();
    plan
}

/// Whether this very set has given a Machine that name.
pub fn has_made(set: &MachineSet, name: &str) -> bool {
    let next = set.annotations().get(SERIAL_ANNOTATION);
    let next: u32 = next.and_then(|text| text.parse().ok()).unwrap_or(0);
    // Names have five hex digits of a hash, so among many serials one would match by chance.
    (next.saturating_sub(RECENT_SERIALS)..next)
        .any(|serial| child_name(set, &serial.to_string()) == name)
}

/// Whether one of the `cached` Machines is marked for deletion only among those `stored`. An
/// autoscaler marks a Machine and then shrinks its set, but the two come through different watches.
/// So do a Machine's loss of its owner and the end of its set's finalizer `orphan`, which also counts.
pub fn misses_a_mark(cached: &[ObjectMeta], stored: &[ObjectMeta]) -> bool {
    let cached: HashMap<_, _> = cached.iter().map(|it| (&it.uid, it)).collect();
    stored.iter().any(|stored| {
        cached.get(&stored.uid).is_some_and(|cached| {
            (has_mark(stored) && !has_mark(cached))
                || stored.owner_references != cached.owner_references
        })
    })
}

fn is_marked(machine: &Machine) -> bool {
    has_mark(&machine.metadata)
}

fn has_mark(machine: &ObjectMeta) -> bool {
    (machine.annotations.iter()).any(|it| it.contains_key(DELETE_MACHINE_ANNOTATION))
}

/// The Machines that are not being deleted, those that the set would give up first coming last.
pub fn members<'a>(set: &MachineSet, machines: &[&'a Machine]) -> Vec<&'a Machine> {
    let order = set
        .spec
        .deletion
        .as_ref()
        .and_then(|deletion| deletion.order);
    let mut members: Vec<_> = machines
        .iter()
        .copied()
        .filter(|machine| !is_deleting(*machine))
        .collect();
    members.sort_by_cached_key(|machine| {
        let born = created(*machine).as_second();
        (
            is_marked(machine),
            !is_available(machine),
            machine.node_name().is_none(),
            if order == Some(DeletionOrder::Oldest) {
                -born
            } else {
                born
            },
            Reverse(machine.name_any()),
        )
    });
    members
}

fn new_machine(set: &MachineSet, name: String) -> Machine {
    let template = &set.spec.template;
    let mut machine = Machine {
        metadata: child_of(set, name.clone()),
        spec: template.spec.clone(),
        status: None,
    };
    machine.finalizers_mut().push(machine::FINALIZER.to_owned());
    machine.spec.provider_id = None;

    let infrastructure = &mut machine.spec.infrastructure_ref;
    let cloned_from = std::mem::replace(&mut infrastructure.name, name);
    if let Some(kind) = infrastructure.kind.strip_suffix("Template") {
        infrastructure.kind = kind.to_owned();
    }
    let annotations = machine.annotations_mut();
    annotations.insert(CLONED_FROM_ANNOTATION.to_owned(), cloned_from);
    if let Some(release) = template.metadata.annotations.get(RELEASE_VERSION) {
        annotations.insert(RELEASE_VERSION.to_owned(), release.clone());
    }
    following(set, machine)
}

/// `machine` with those parts of the template that need no new host.
fn following(set: &MachineSet, mut machine: Machine) -> Machine {
    let template = &set.spec.template;
    let mut wanted = template.metadata.clone();
    wanted.annotations.remove(RELEASE_VERSION);
    wanted
        .labels
        .insert(CLUSTER_NAME_LABEL.to_owned(), set.spec.cluster_name.clone());
    wanted
        .labels
        .insert(SET_NAME_LABEL.to_owned(), label_value(&set.name_any()));
    propagate(&wanted, &mut machine.metadata);
    machine.spec.deletion.clone_from(&template.spec.deletion);
    machine.spec.min_ready_seconds = template.spec.min_ready_seconds;
    machine
}

fn status(
    set: &MachineSet,
    desired: usize,
    machines: &[&Machine],
    now: Timestamp,
) -> MachineSetStatus {
    let old = set.status.clone().unwrap_or_default();
    let mut conditions = Conditions::new(&old.conditions, set.metadata.generation, now);
    summary::set_conditions(&mut conditions, desired, machines, is_deleting(set));
    flag_paused(&mut conditions, is_paused(set));
    let template = unsupported::in_machine("spec.template.spec", &set.spec.template.spec);
    unsupported::report(
        &mut conditions,
        &[unsupported::under("spec", &set.spec.other), template],
    );
    let superseded = set.annotations().contains_key(SUPERSEDED_ANNOTATION);
    MachineSetStatus {
        conditions: conditions.into_vec(),
        replicas: counter(machines.len()),
        ready_replicas: counter(how_many(machines, is_ready)),
        available_replicas: counter(how_many(machines, is_available)),
        up_to_date_replicas: counter(how_many(if superseded { &[] } else { machines }, |m| {
            !is_deleting(m)
        })),
        selector: summary::selector_text(&set.spec.selector),
        observed_generation: set.metadata.generation,
        other: old.other,
    }
}

#[cfg(test)]
mod tests {
    use hostel_api::capi::condition;
    use serde_json::json;

    use super::*;
    use crate::fixtures::{at, joined, machine_spec, parse, provisioned, set_condition};

    fn set(replicas: i32) -> MachineSet {
        parse(json!({
            "metadata": {"name": "a.pool", "uid": "1"},
            "spec": {"clusterName": "infra", "replicas": replicas, "selector": {}, "template": {"spec": machine_spec()}},
        }))
    }

    fn names<'a>(machines: impl IntoIterator<Item = &'a Machine>) -> Vec<String> {
        machines.into_iter().map(ResourceExt::name_any).collect()
    }

    #[test]
    fn marked_machines_go_first_then_those_without_a_node_then_unhealthy_ones() {
        let [mut marked, mut healthy] = [joined("marked"), joined("healthy")];
        set_condition(&mut marked, condition::AVAILABLE, true);
        set_condition(&mut healthy, condition::AVAILABLE, true);
        marked
            .annotations_mut()
            .insert(DELETE_MACHINE_ANNOTATION.to_owned(), "yes".to_owned());
        let machines = [&provisioned("booting"), &marked, &healthy, &joined("sick")];
        assert_eq!(
            names(plan(&set(1), &machines, |_| false, at(0)).delete),
            ["sick", "booting", "marked"]
        );
        assert_eq!(
            names(plan(&set(3), &machines, |_| false, at(0)).delete),
            ["marked"]
        );
    }

    #[test]
    fn a_choice_among_unmarked_machines_waits_for_a_mark_that_is_on_its_way() {
        let [mut idle, busy] = ["idle", "busy"].map(|name| {
            let mut machine = joined(name);
            machine.metadata.uid = Some(name.to_owned());
            machine
        });
        let cached = [&idle.clone(), &busy];
        assert!(plan(&set(1), &cached, |_| false, at(0)).chooses);
        assert!(!plan(&set(0), &cached, |_| false, at(0)).chooses);
        let before = cached.map(|it| it.metadata.clone());
        assert!(!misses_a_mark(&before, &before));

        (idle.annotations_mut()).insert(DELETE_MACHINE_ANNOTATION.to_owned(), "yes".to_owned());
        assert!(misses_a_mark(
            &before,
            &[&idle, &busy].map(|it| it.metadata.clone())
        ));
        assert!(!plan(&set(1), &[&idle, &busy], |_| false, at(0)).chooses);
    }

    #[test]
    fn a_repeated_pass_picks_the_same_names_and_a_later_one_fresh_names() {
        let set = set(2);
        let first = plan(&set, &[], |_| false, at(0));
        assert_eq!(
            names(&first.create),
            names(&plan(&set, &[], |_| false, at(9)).create)
        );
        let later = plan(&first.set.unwrap(), &[], |_| false, at(0));
        let all: std::collections::BTreeSet<_> = names(first.create.iter().chain(&later.create))
            .into_iter()
            .collect();
        assert_eq!(all.len(), 4);
    }

    #[test]
    fn a_new_template_leaves_hosts_alone_but_its_labels_and_timeouts_arrive() {
        let mut set = set(1);
        set.spec
            .template
            .metadata
            .annotations
            .insert(RELEASE_VERSION.to_owned(), "1.33.0".to_owned());
        let machine = plan(&set, &[], |_| false, at(0)).create.remove(0);
        set.spec
            .template
            .metadata
            .annotations
            .insert(RELEASE_VERSION.to_owned(), "1.34.0".to_owned());
        set.spec.template.spec.bootstrap.data_secret_name = Some("newer".to_owned());
        let untouched = plan(&set, &[&machine], |_| false, at(0));
        assert!(
            untouched.create.is_empty()
                && untouched.update.is_empty()
                && untouched.delete.is_empty()
        );

        set.spec
            .template
            .metadata
            .labels
            .insert("team".to_owned(), "a".to_owned());
        set.spec.template.spec.deletion = parse(json!({"nodeDrainTimeoutSeconds": 5}));
        let (_, updated) = plan(&set, &[&machine], |_| false, at(0)).update.remove(0);
        assert_eq!(
            (updated.labels()["team"].as_str(), &updated.spec.deletion),
            ("a", &set.spec.template.spec.deletion)
        );
        assert_eq!(updated.spec.bootstrap, machine.spec.bootstrap);
    }
}
