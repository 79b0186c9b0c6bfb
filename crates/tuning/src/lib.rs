//! Node tuning: Tuneds and PerformanceProfiles become node configuration and one Profile a node.
//!
//! [`run`] is the operator's side and [`node::run`] the node's. [`preview`] and [`evaluate`] give
//! the same answers without a cluster.

mod accepted;
mod arguments;
mod catalog;
mod controller;
mod generated;
mod invalid;
mod judge;
pub mod node;
mod offline;
mod performance;
mod source;
mod target;
mod text;

pub use controller::run;
pub use invalid::Invalid;
pub use offline::{Evaluation, Preview, evaluate, preview};
