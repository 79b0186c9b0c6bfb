#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod differential;
mod fixtures;
mod gate;
mod live;
mod offline;
mod properties;
