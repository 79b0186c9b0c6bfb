//! How many nodes a pool has, and in how many waves a rollout goes through them.

use hostel_api::node_pool::{NodePool, UpgradeStrategy, UpgradeType};
use hostel_nodepool::capi::{desired_replicas, in_place_budget, replace_budget};

use crate::running::Running;

/// A pool's number of nodes. It is a range where an autoscaler chose it and nothing says what.
#[derive(Clone, Copy)]
pub(crate) struct Size {
    least: i32,
    pub most: i32,
    /// Offline, the pool has no size in its spec and so may have any.
    pub is_unbounded: bool,
}

impl Size {
    /// `planned` is the planner's answer for a pool that runs.
    pub fn of(pool: &NodePool, running: Option<&Running>, planned: Option<i32>) -> Self {
        let reported = pool.status.as_ref().map(|status| status.replicas);
        let observed = running.map(|it| planned.unwrap_or(it.machines().count() as i32));
        let (least, most) = match (observed, pool.spec.auto_scaling) {
            (None, Some(bounds)) if reported.is_none() => (bounds.min, bounds.max),
            _ => {
                let size = observed.unwrap_or_else(|| desired_replicas(pool, reported));
                (size, size)
            }
        };
        let is_unbounded = [observed, reported, pool.spec.replicas] == [None; 3]
            && pool.spec.auto_scaling.is_none()
            && pool.platform().makes_machines();
        Self {
            least,
            most,
            is_unbounded,
        }
    }

    pub fn is_known(self) -> bool {
        self.least == self.most
    }

    /// The most nodes that `new` adds, and removes. `planned` is as for [`Self::of`].
    pub fn change_to(self, new: &NodePool, planned: Option<i32>) -> (u32, u32) {
        if !new.platform().makes_machines() {
            return (0, 0);
        }
        let change = |size| planned.unwrap_or_else(|| desired_replicas(new, Some(size))) - size;
        (
            change(self.least).max(0).unsigned_abs(),
            change(self.most).min(0).unsigned_abs(),
        )
    }
}

/// Why hostel does not take the pool through a rollout by itself, if it does not.
pub(crate) fn left_to_user(pool: &NodePool) -> Option<&'static str> {
    let management = &pool.spec.management;
    match (
        management.upgrade_type,
        pool.platform().makes_machines(),
        management.strategy(),
    ) {
        (UpgradeType::InPlace, ..) => None,
        (_, false, _) => Some("on platform None, replacing the machines is up to you"),
        (.., UpgradeStrategy::OnDelete) => {
            Some("with strategy OnDelete, a machine is replaced only when you delete it")
        }
        _ => None,
    }
}

/// The steps in which `outdated` of a pool's `size` nodes are brought to `pool`'s revision.
pub(crate) fn waves(pool: &NodePool, size: Size, outdated: u32) -> u32 {
    let desired = desired_replicas(pool, Some(size.most));
    // Machines that users bring stay whatever `spec.replicas` says, but budgets go by it.
    let staying = if pool.platform().makes_machines() {
        desired
    } else {
        size.most
    };
    let at_once = match pool.spec.management.upgrade_type {
        _ if left_to_user(pool).is_some() => return 0,
        UpgradeType::InPlace => in_place_budget(pool, desired),
        UpgradeType::Replace => replace_budget(pool, desired),
    };
    outdated
        .min(staying.unsigned_abs())
        .div_ceil(at_once.unsigned_abs())
}
