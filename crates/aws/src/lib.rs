//! Network, IAM and EC2 machines on AWS.

mod error;
pub mod machines;
mod patience;
mod permissions;
pub mod roles;
mod session;
pub mod tags;

pub use error::{Class, Error, Result};
pub use session::{Aws, Caller};
