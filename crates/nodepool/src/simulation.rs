//! The planners, for the simulation to drive.

pub use crate::in_place::notes::{Note, machine_notes, observe, set_notes};
pub use crate::in_place::plan::plan as plan_in_place;
pub use crate::owned::Owned;
pub use crate::planner::teardown::plan as teardown;
pub use crate::planner::{Inputs, Observed, plan};
pub use crate::write::{Change, Write};
