//! What nodes and their host both ask of Linux, and what the two agree on at boot.

pub mod boot;
mod error;
pub mod file;
pub mod log;
pub mod netlink;
pub mod program;
pub mod resolver;

pub use error::{Attempt, Error, Result};
