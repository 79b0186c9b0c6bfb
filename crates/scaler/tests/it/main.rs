//! The scaler against a real API server.
#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod machine_set;
mod ocm;
mod ocm_fake;
mod permissions;
mod pool_specs;
mod workloads;
