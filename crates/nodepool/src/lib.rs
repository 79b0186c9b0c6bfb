//! The NodePool controller and the Ignition server.
//!
//! Three parts know little of each other: [`config`] and [`revision`] say what nodes should run,
//! [`tokens`] lets machines fetch it, and [`capi`] asks for the machines. A pure planner joins
//! them, and [`run`] feeds it from caches and applies its writes.

pub mod capi;
pub mod changes;
pub mod checks;
pub mod condition;
pub mod config;
mod controller;
pub mod guest;
pub mod ignition;
pub mod in_place;
mod mirror;
mod owned;
mod owner;
pub mod planner;
mod queues;
#[cfg(test)]
mod released;
pub mod revision;
pub mod tokens;
mod tuning;

pub use controller::{run, run_with_programs};
pub use owned::Owned;
pub use owner::PoolRef;
