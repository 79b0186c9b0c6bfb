//! The writes that carry the autoscaler's decisions out.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use hostel_api::{capi::DELETE_MACHINE_ANNOTATION, node_pool::NodePool};
use hostel_reconcile::{Event, Severity, Write};
use kube::ResourceExt;

use super::{
    fleet::Fleet,
    plan::{Plan, World},
    survey::{OURS, taints_for},
};

/// By pool name.
pub(super) type Targets = BTreeMap<String, (Arc<NodePool>, Fleet)>;

pub(super) fn writes(plan: &Plan, world: &World, targets: &Targets) -> hostel_reconcile::Plan {
    let marking = |names: &BTreeSet<String>, mark: Option<&str>| {
        let chosen = world
            .machines
            .iter()
            .filter(|it| names.contains(&it.name_any()));
        let writes = chosen.filter_map(|machine| {
            Write::edit(machine, |it| {
                let annotations = it.annotations_mut();
                annotations.remove(DELETE_MACHINE_ANNOTATION);
                annotations
                    .extend(mark.map(|it| (DELETE_MACHINE_ANNOTATION.to_owned(), it.to_owned())));
            })
        });
        Vec::from_iter(writes.map(Write::unconditional))
    };
    let tainting = world.nodes.iter().filter_map(|node| {
        let closes = plan.close.contains(&node.name_any());
        (closes || plan.reopen.contains(&node.name_any())).then_some(())?;
        let taints = Some(taints_for(node, closes));
        Write::edit(node, |it| it.spec.get_or_insert_default().taints = taints)
    });
    let resizing = world.pools.iter().filter_map(|state| {
        let (resize, (pool, fleet)) = plan.resize.get(&state.name).zip(targets.get(&state.name))?;
        let (from, to) = (state.replicas, resize.replicas);
        let reason = if to > from { "ScaledUp" } else { "ScaledDown" };
        let event = Event::new(
            &**pool,
            Severity::Normal,
            reason,
            format!("from {from} to {to}; {}", resize.why),
        );
        Some(fleet.resize(to)?.announcing([event]))
    });
    let mut all = hostel_reconcile::Plan {
        due: plan.wake,
        ..Default::default()
    };
    let ordered = &mut all.ordered.0;
    ordered.extend(marking(&plan.unmark, None));
    ordered.extend(tainting.map(Write::in_hosted_cluster));
    ordered.extend(marking(&plan.mark, Some(OURS)));
    ordered.extend(resizing);
    all
}
