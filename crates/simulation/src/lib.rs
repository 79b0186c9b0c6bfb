//! Drives the real planners through seeded histories of edits and faults.
//!
//! A `user` edits the `store`, an API server in memory. Each operator process has a `view` of it
//! that lags. `controllers` hand a view to a planner, and the real executor sends its plan through
//! `api`, which fails at random. `history` chooses what moves next, one request at a time, and `checks` judge each write
//! and each rest. Nothing reads a clock or starts a thread, so a seed is a history.

#![cfg(test)]
// Here a panic is how a test fails.
#![allow(clippy::panic, clippy::unwrap_used)]

mod api;
mod checks;
mod collector;
mod control_plane;
mod controllers;
mod fixtures;
mod history;
mod hosts;
mod jobs;
mod kinds;
mod random;
mod store;
mod tests;
mod user;
mod view;
mod world;
