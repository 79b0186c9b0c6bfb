//! Lost state, slips and deletions: none may cost a cluster its data or its nodes.

mod deletions;
mod lost_state;
mod nodes;
mod slips;
pub mod table;
pub mod victim;
mod workload;
