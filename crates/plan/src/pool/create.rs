//! The reasons, nodes and waves of a pool that does not exist yet.

use hostel_api::node_pool::{NodePool, UpgradeType};
use hostel_nodepool::capi;

use super::Target;
use crate::{
    report::{Action, PoolPlan},
    running::Running,
    size::{self, Size},
};

/// A new pool takes over the machines that an earlier one of its name has left.
pub(super) fn explain(pool: &NodePool, to: &Target, left: Option<&Running>, plan: &mut PoolPlan) {
    plan.reasons
        .push(Action::Create.because("the pool does not exist yet"));
    let Some(left) = left.filter(|it| it.machines().next().is_some()) else {
        plan.nodes = capi::desired_replicas(pool, None).unsigned_abs();
        plan.added = plan.nodes;
        return;
    };
    let size = Size::of(pool, Some(left), None);
    let all = size.most.unsigned_abs();
    (plan.added, plan.removed) = size.change_to(pool, to.size);
    plan.nodes = all + plan.added - plan.removed;
    plan.notes
        .push("it takes over the machines that an earlier pool of this name has left".to_owned());
    let (rollout, outdated) = match pool.spec.management.upgrade_type {
        UpgradeType::Replace => (
            Action::Replace,
            all - to.machines_on_it(pool, left, to.template.as_ref()),
        ),
        UpgradeType::InPlace => (
            Action::InPlace,
            if to.is_offered_to(pool, left) { 0 } else { all },
        ),
    };
    if outdated > 0 {
        plan.reasons
            .push(rollout.because("those machines have another configuration"));
        (plan.nodes, plan.waves) = (outdated, size::waves(pool, size, outdated));
    }
    plan.disruptive = plan.waves > 0 || plan.removed > 0;
}
