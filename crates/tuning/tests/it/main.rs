#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod flow;
mod offline;
mod world;
