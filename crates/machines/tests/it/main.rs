//! The machine controllers against a real API server, which plays both management and hosted cluster.
#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod certificates;
mod cluster_api;
mod conformance;
mod draining;
mod fake;
mod lifecycle;
mod repair;
mod rig;
mod rollouts;
