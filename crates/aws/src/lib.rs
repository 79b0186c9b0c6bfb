//! Network, IAM and EC2 machines on AWS.

mod balancers;
mod bucket;
pub mod destroy;
mod error;
mod file;
pub mod iam;
mod images;
pub mod infra;
mod inventory;
pub mod machines;
mod objects;
mod permissions;
mod poller;
mod resource;
pub mod roles;
mod session;
mod site;
pub mod tags;
mod zones;

pub use bucket::IssuerBucket;
pub use error::{Class, Error, Result};
pub use images::check_pool;
pub use objects::Bucket;
pub use resource::{Entry, Kind, Preview, Progress, Task};
pub use session::{Aws, Caller};
pub use site::check_user_tags;
