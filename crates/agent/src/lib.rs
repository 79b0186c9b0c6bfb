//! What every node runs.
pub mod node;
pub mod payload;
pub mod update;
