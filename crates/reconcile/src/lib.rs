//! What every controller needs: shared watch caches, a controller builder, and plans with their executor.
//!
//! A [`Controller`] watches some [`Cache`]s and reconciles each key that they wake: it hands what
//! the caches hold to a planner, and applies the [`Plan`]. Writes through a [`Connection`] reach
//! its caches before they return, so a reconcile always sees what the one before it did.

mod apply;
mod cache;
mod connection;
mod controller;
pub mod drain;
mod error;
mod events;
mod fence;
mod filter;
#[doc(hidden)]
pub mod fuzzing;
mod guests;
mod http2;
pub mod leader;
pub mod metrics;
mod neighbours;
pub mod node_problem;
mod object;
pub mod plan;
mod queue;
mod quote;
mod rate_limit;
pub mod rbac;
mod referenced;
mod request;
mod shard;
mod untrusted;
mod watch;
mod within_limit;

pub use apply::{is_applied, merge_patch};
pub use cache::{Cache, Changes, Index, Malformed, OfCluster, plane_of};
pub use connection::{ConnectError, Connection};
pub use controller::Controller;
pub use error::{Error, Result, describe};
pub use events::{Event, Severity};
pub use filter::Filter;
pub use guests::{Guest, Guests};
pub use neighbours::Neighbours;
pub use object::{Object, ObjectKey};
pub use plan::{AnyObject, Lookup, Plan, Server, Update, Write, Writes, named};
pub use queue::{Next, Queue, QueueKey};
pub use quote::{one_line, quote};
pub use rate_limit::RateLimiter;
pub use referenced::Referenced;
pub use shard::{LabelSelector, SelectorError, Shard, Tenancy};
pub use within_limit::{Refusal, within_limit};
