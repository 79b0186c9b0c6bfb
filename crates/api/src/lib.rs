//! Resource types, CRDs and validated values.
pub mod conditions;
pub mod duration;
pub mod keys;
pub mod names;
pub mod node_spec;
pub mod quantity;
pub mod shapes;
pub mod version;

pub mod capi;
pub mod infra;
pub mod performance;
pub mod tuned;
pub mod tuning_status;
pub mod aws_machine;
pub mod common;
pub mod crds;
pub mod hosted_cluster;
pub mod node_pool;
pub mod numa;
mod schema;
pub mod manifest;
