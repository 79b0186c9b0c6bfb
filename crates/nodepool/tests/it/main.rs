//! Tests against real API servers.
#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod boot;
mod harness;
mod pools;
mod replay;
mod in_place;
