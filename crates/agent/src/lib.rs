//! What every node runs.
pub mod payload;
pub mod node;
pub mod update;
