//! Resource types, CRDs and validated values.
pub mod conditions;
pub mod duration;
pub mod keys;
pub mod name_syntax;
pub mod names;
pub mod node_spec;
pub mod node_update;
pub mod quantity;
pub mod reported;
pub mod shapes;
pub mod share;
pub mod version;

pub mod aws_machine;
pub mod capacity_policy;
pub mod capi;
pub mod common;
pub mod crds;
pub mod hosted_cluster;
pub mod infra;
pub mod manifest;
pub mod node_pool;
pub mod numa;
pub mod pause;
pub mod performance;
mod schema;
pub mod tuned;
pub mod tuning_status;
