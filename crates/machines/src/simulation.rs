//! The planners, for the simulation to drive.

pub use crate::deployment::FINALIZER as DEPLOYMENT_FINALIZER;
pub use crate::deployment::orphans::{Recovery, plan as plan_recovery};
pub use crate::deployment::plan::{Owned, plan as plan_deployment};
pub use crate::health::is_replaced_by;
pub use crate::health::plan::{Candidate, plan as plan_health};
pub use crate::host::{Task, built_in_task};
pub use crate::machine::FINALIZER as MACHINE_FINALIZER;
pub use crate::machine::deletion::Stage;
pub use crate::machine::node::{Sighting, belongs_to, expected_name};
pub use crate::machine::status::{HostReport, Observed, is_provisioned, status as machine_status};
pub use crate::objects::{controller_name, controls, is_deleting, is_staying};
pub use crate::set::FINALIZER as SET_FINALIZER;
pub use crate::set::orphans::plan as plan_adoptions;
pub use crate::set::plan::{SUPERSEDED_ANNOTATION, misses_a_mark, plan as plan_set};
pub use crate::world::{children, has_finalizer};
