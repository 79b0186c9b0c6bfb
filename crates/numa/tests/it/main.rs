//! The operator against a real API server. The tests play the controllers of DaemonSets and Deployments.
#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod groups;
mod install;
mod scheduler;
mod world;
