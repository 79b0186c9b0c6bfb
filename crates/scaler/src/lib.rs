//! Node pools for workloads that wait.
//!
//! `demand` reads workloads, `planner` decides with the help of [`packing`], and `controller` carries
//! that out on a [`backend`]. [`autoscaler`] resizes existing pools for pods that are pending.

mod admission;
mod applicants;
pub mod autoscaler;
pub mod backend;
pub mod claim;
mod controller;
mod demand;
#[doc(hidden)]
pub mod fuzzing;
mod names;
mod optional_kind;
pub mod packing;
mod planner;
mod policy;
pub mod pool_nodes;
mod record;
#[cfg(test)]
mod released;
#[doc(hidden)]
pub mod simulation;
mod surroundings;
mod terms;

pub use applicants::{Applicant, applicants};
pub use claim::{Claim, Holder};
pub use controller::serve;
use hostel_reconcile::{Connection, Guests};
pub use names::pool_name;
pub use terms::Terms;

/// Scales for the workloads and the pending pods of every hosted cluster, until it is dropped.
pub async fn run(management: Connection, guests: Guests) {
    let workloads = policy::serve_hosted(management.clone(), guests.clone());
    tokio::join!(workloads, autoscaler::run(management, guests));
}
