//! Grows pools with `autoScaling` for pending pods, and drains away the nodes that they do not need.

mod controller;
mod fleet;
mod grow;
mod lessons;
mod plan;
mod pods;
pub(crate) mod settings;
mod shrink;
#[doc(hidden)]
pub mod simulation;
mod survey;
#[cfg(test)]
mod tests;
mod writes;

pub use controller::run;
