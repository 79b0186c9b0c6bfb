//! What every node runs.
pub mod ec2;
pub mod node;
pub mod os;
pub mod payload;
pub mod update;
