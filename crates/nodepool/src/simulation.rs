//! The planners, for the simulation to drive.

pub use crate::in_place::notes::{Note, machine_notes, observe, set_notes};
pub use crate::in_place::plan::plan as plan_in_place;
pub use crate::owned::Owned;
pub use crate::planner::teardown::plan as teardown;
pub use crate::planner::{Inputs, Observed, plan};
pub use crate::write::{Change, Write};
use crate::{owned::boots_from, tokens::lifecycle, write::Writes};

/// What the controller removes of a pool that has gone without its finalizer.
pub fn leftovers(owned: &Owned) -> Writes {
    let in_use = owned.machines.iter().filter_map(|it| boots_from(&it.spec));
    let mut writes = Writes::default();
    lifecycle::revoke(&owned.secrets, &in_use.collect(), &mut writes);
    writes.delete(&owned.health_checks);
    writes
}
