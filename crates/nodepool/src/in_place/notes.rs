//! What the updater reads from a pool's MachineSet and Machines, and what it notes on them. Pure.

use std::sync::Arc;

use hostel_api::{
    capi::{Machine, MachineSet, PAUSED_ANNOTATION, SKIP_REMEDIATION_ANNOTATION},
    keys,
    node_update::{self, NodeUpdate},
};
use hostel_reconcile::{Event, Object, Severity, Write};
use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;

use super::{
    offer::{self, MANAGER},
    plan::{Member, Outcome, Plan, Pool},
};
use crate::{
    capi::{RELEASE_VERSION, handshake, is_open_invitation},
    owner::{annotate, annotation},
};

/// The objects behind a [`Member`].
pub type Objects = (Arc<Machine>, Option<Arc<Node>>);
/// An annotation, and its value if it is to have one.
type Note<'a> = (&'static str, Option<&'a str>);

/// `machines` are all of the namespace. `None` for a MachineSet that does not update in place.
pub fn observe(
    set: &MachineSet,
    machines: Vec<Arc<Machine>>,
    node_named: impl Fn(&str) -> Option<Arc<Node>>,
) -> Option<(Pool, Vec<Objects>)> {
    let noted = |key| annotation(&set.metadata, key);
    let (target, owner) = (noted(handshake::TARGET)?, noted(keys::NODE_POOL)?);
    // Membership is by the Machine's word: a Node can put any pool's name in its labels.
    let objects: Vec<Objects> = (machines.into_iter())
        .filter(|machine| annotation(&machine.metadata, keys::NODE_POOL) == Some(owner))
        .filter(|machine| machine.metadata.deletion_timestamp.is_none())
        .filter(|machine| !is_open_invitation(machine))
        .map(|machine| (machine.clone(), machine.node_name().and_then(&node_named)))
        .collect();
    let user_data = &set.spec.template.spec.bootstrap.data_secret_name;
    let member = |(machine, node): &Objects| Member {
        name: machine
            .node_name()
            .map_or_else(|| machine.name_any(), str::to_owned),
        boots_target: machine.spec.bootstrap.data_secret_name == *user_data,
        node: node.as_deref().map(NodeUpdate::of),
    };
    let budget = noted(handshake::MAX_UNAVAILABLE).and_then(|count| count.parse().ok());
    let pool = Pool {
        target: target.to_owned(),
        max_unavailable: budget.unwrap_or(1).max(1),
        replicas: set
            .spec
            .replicas
            .and_then(|count| count.try_into().ok())
            .unwrap_or(0),
        paused: noted(PAUSED_ANNOTATION).is_some(),
        members: objects.iter().map(member).collect(),
    };
    Some((pool, objects))
}

/// The writes that carry `plan` out: Machines are shielded from repair before their Nodes are told.
pub fn writes(
    set: &Arc<MachineSet>,
    pool: &Pool,
    objects: &[Objects],
    plan: &Plan,
) -> hostel_reconcile::Plan {
    let mut writes = hostel_reconcile::Plan {
        due: plan.review_at,
        ..Default::default()
    };
    for (index, (machine, _)) in objects.iter().enumerate() {
        let notes = machine_notes(set, pool, plan, (index, machine));
        writes.ordered.push(noting(machine, &notes));
    }
    let offer = offer::name(&set.name_any());
    let order = [
        (node_update::DESIRED, Some(&*pool.target)),
        (node_update::OFFER, Some(&*offer)),
    ];
    for node in plan
        .tell
        .iter()
        .filter_map(|index| objects.get(*index)?.1.as_ref())
    {
        writes
            .ordered
            .push(noting(node, &order).map(Write::in_hosted_cluster));
    }
    let halted = match &plan.outcome {
        Outcome::Halted(why) if annotation(&set.metadata, handshake::FAILED).is_none() => Some(
            Event::new(&**set, Severity::Warning, "InplaceUpgradeFailed", why),
        ),
        _ => None,
    };
    let report = noting(set, &set_notes(set, &pool.target, &plan.outcome));
    writes
        .ordered
        .push(report.map(|write| write.announcing(halted)));
    writes
}

fn noting<K: Object>(object: &Arc<K>, notes: &[Note<'_>]) -> Option<Write> {
    let differs = |(key, value): &Note<'_>| annotation(object.meta(), key) != *value;
    notes.iter().any(differs).then(|| {
        let mut wanted = K::clone(object);
        for (key, value) in notes {
            annotate(wanted.meta_mut(), key, value.map(str::to_owned));
        }
        Write::update(object, wanted)
    })
}

/// For `machine`, which is the member at `index`.
fn machine_notes<'a>(
    set: &'a MachineSet,
    pool: &Pool,
    plan: &Plan,
    (index, machine): (usize, &Machine),
) -> Vec<Note<'a>> {
    let mut notes = Vec::new();
    // One that somebody else has set stays as it is.
    if annotation(&machine.metadata, SKIP_REMEDIATION_ANNOTATION).is_none_or(|by| by == MANAGER) {
        let shield = plan.shielded.contains(&index).then_some(MANAGER);
        notes.push((SKIP_REMEDIATION_ANNOTATION, shield));
    }
    if let Some(version) = &set.spec.template.spec.version
        && (pool.members.get(index)).is_some_and(|member| member.runs(&pool.target))
    {
        notes.push((RELEASE_VERSION, Some(version.trim_start_matches('v'))));
    }
    notes
}

/// The updater's side of the handshake.
fn set_notes<'a>(set: &'a MachineSet, target: &'a str, outcome: &'a Outcome) -> [Note<'a>; 3] {
    let current = annotation(&set.metadata, handshake::CURRENT);
    let (current, in_progress, failed) = match outcome {
        Outcome::Finished => (Some(target), None, None),
        Outcome::InProgress(text) => (current, Some(text.as_str()), None),
        Outcome::Halted(text) => (current, None, Some(text.as_str())),
    };
    [
        (handshake::CURRENT, current),
        (handshake::IN_PROGRESS, in_progress),
        (handshake::FAILED, failed),
    ]
}
