//! The planners, for the simulation to drive.

pub use crate::deployment::plan as plan_deployment;
pub use crate::health::{Observed as HealthObserved, plan as plan_health};
pub use crate::host::{Task, built_in_task};
pub use crate::machine::node::{NodeObservation, belongs_to, expected_name};
pub use crate::machine::plan::{NodeRemoval, plan as plan_machine, prepare as prepare_machine};
pub use crate::machine::status::{HostReport, Observed, is_provisioned};
pub use crate::objects::{controller_name, is_deleting};
pub use crate::set::{plan as plan_set, plan::SUPERSEDED_ANNOTATION};
