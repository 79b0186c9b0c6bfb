//! The built binary, used as a user would, each test with a home and a network namespace of its own.
#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod accidents;
#[cfg(feature = "aws")]
mod aws;
mod backup;
mod bombs;
mod cluster_api;
mod commands;
mod dashboard;
mod docs;
mod failures;
mod faults;
mod harness;
mod in_place;
mod life_cycle;
mod misbehaving;
mod node_network;
mod numa;
mod own_machine;
mod plan;
mod policies;
mod production;
mod replacement;
mod scaling;
mod shards;
mod simulated;
mod standalone_scaler;
mod team;
mod tuning;
mod tunnel;
mod two_clusters;
mod vm;
mod workload;
