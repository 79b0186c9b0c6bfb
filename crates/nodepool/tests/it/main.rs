//! Tests against real API servers.
#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod boot;
mod harness;
mod in_place;
mod pools;
mod replay;
