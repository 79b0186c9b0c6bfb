//! The arithmetic of a rollout: how large each MachineSet should be next.

use hostel_api::capi::{MachineDeploymentSpec, StrategyType};
use hostel_api::share::{Rounding, scaled};

use crate::objects::count;

/// One MachineSet, reduced to what its size depends on.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Size {
    pub desired: usize,
    /// Whether each Machine is available, in the order in which the set would keep them.
    pub members: Vec<bool>,
    /// Machines that are being deleted. They hold a host until they are gone.
    pub leaving: usize,
    /// The set has not yet acted on `desired`, and may still be working towards an earlier value.
    pub unsettled: bool,
}

impl Size {
    /// The most hosts that the set can come to hold without a further change.
    fn footprint(&self) -> usize {
        self.desired.max(self.members.len() + self.leaving)
    }

    /// The available Machines that the set is sure to keep. One that is unsettled may be deleting
    /// some for an earlier, smaller size.
    fn available(&self) -> usize {
        self.members
            .iter()
            .take(if self.unsettled { 0 } else { self.desired })
            .filter(|available| **available)
            .count()
    }

    /// Gives up as many as `most` places from the end, but no available Machine beyond `spare`.
    fn shrink(&mut self, most: &mut usize, spare: &mut usize) {
        let empty = self.desired.saturating_sub(self.members.len()).min(*most);
        self.desired -= empty;
        *most -= empty;
        while *most > 0 && self.desired > 0 {
            if self.members.get(self.desired - 1) == Some(&true) {
                let Some(fewer) = spare.checked_sub(1) else {
                    return;
                };
                *spare = fewer;
            }
            self.desired -= 1;
            *most -= 1;
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Strategy {
    Rolling { surge: usize, unavailable: usize },
    OnDelete,
}

impl Strategy {
    pub fn of(spec: &MachineDeploymentSpec) -> Result<Self, String> {
        let strategy = spec
            .rollout
            .as_ref()
            .and_then(|rollout| rollout.strategy.clone());
        let strategy = strategy.unwrap_or_default();
        if strategy.type_ == StrategyType::OnDelete {
            return Ok(Self::OnDelete);
        }
        let budgets = strategy.rolling_update.unwrap_or_default();
        let replicas = count(spec.replicas);
        let read = |field, value: Option<_>, rounding, default| match value {
            Some(value) => scaled(&value, replicas, rounding)
                .map_err(|why| format!("spec.rollout.strategy.rollingUpdate.{field}: {why}")),
            None => Ok(default),
        };
        let surge = read("maxSurge", budgets.max_surge, Rounding::Up, 1)?;
        let unavailable = read("maxUnavailable", budgets.max_unavailable, Rounding::Down, 0)?;
        // With both at zero nothing could ever move.
        let unavailable = if surge == 0 {
            unavailable.max(1)
        } else {
            unavailable
        };
        Ok(Self::Rolling { surge, unavailable })
    }

    /// How many Machines must stay available.
    pub fn floor(self, replicas: usize) -> usize {
        match self {
            Self::Rolling { unavailable, .. } => replicas.saturating_sub(unavailable),
            Self::OnDelete => replicas,
        }
    }
}

/// Sets `desired` of the current set and of the old ones, which come oldest first.
pub fn resize(strategy: Strategy, replicas: usize, current: &mut Size, old: &mut [Size]) {
    let before: Vec<_> = old.iter().map(|set| set.desired).collect();
    current.desired = current.desired.min(replicas);
    let ceiling = match strategy {
        Strategy::Rolling { surge, .. } => {
            roll(strategy.floor(replicas), replicas + surge, current, old);
            replicas + surge
        }
        Strategy::OnDelete => {
            let mut excess = (current.desired + desired(old)).saturating_sub(replicas);
            shrink_all(old, &mut excess, usize::MAX);
            replicas
        }
    };
    // Room that an old set gives up is free only once that set has seen its new size.
    if are_settled(old) && old.iter().map(|set| set.desired).eq(before) {
        let room = ceiling.saturating_sub(old.iter().map(Size::footprint).sum());
        current.desired = current.desired.max(room.min(replicas));
    }
}

fn roll(floor: usize, ceiling: usize, current: &mut Size, old: &mut [Size]) {
    // Old Machines go only as far as working new ones stand in for them, even unhealthy ones:
    // they may recover, and a revision that never works must not use them up.
    let mut removable = (desired(old) + current.available()).saturating_sub(floor);
    let available = current.available() + old.iter().map(Size::available).sum::<usize>();
    shrink_all(old, &mut removable, available.saturating_sub(floor));

    // An unsettled set keeps the old ones larger for a moment, which must cost no new Machine.
    if current.unsettled || !are_settled(old) {
        return;
    }
    // After a scale-down, new Machines that never came up can be all that exceeds the ceiling.
    let mut excess = (current.desired + desired(old)).saturating_sub(ceiling);
    current.shrink(&mut excess, &mut 0);
}

/// Takes what is not available from all sets before anything that is.
fn shrink_all(sets: &mut [Size], most: &mut usize, mut spare: usize) {
    sets.iter_mut().for_each(|set| set.shrink(most, &mut 0));
    sets.iter_mut().for_each(|set| set.shrink(most, &mut spare));
}

fn are_settled(sets: &[Size]) -> bool {
    !sets.iter().any(|set| set.unsettled)
}

fn desired(sets: &[Size]) -> usize {
    sets.iter().map(|set| set.desired).sum()
}
