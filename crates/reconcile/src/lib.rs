//! What every controller needs: shared watch caches, a work queue, and writes that happen only on change.
//!
//! A controller subscribes its [`Queue`] to some [`Cache`]s, waits until they are ready, and runs a
//! pass for each key. Writes through a [`Connection`] reach its caches before they return, so a
//! pass always sees what the one before it did.

mod apply;
mod cache;
mod connection;
pub mod drain;
mod error;
mod events;
mod fence;
mod filter;
#[doc(hidden)]
pub mod fuzzing;
mod guests;
pub mod leader;
pub mod metrics;
mod neighbours;
pub mod node_problem;
mod object;
mod queue;
mod quote;
mod ration;
mod referenced;
mod request;
mod shard;
mod untrusted;
mod watch;
mod within_limit;

pub use apply::{is_applied, merge_patch};
pub use cache::{Cache, Changes, Index, Malformed, OfCluster, plane_of};
pub use connection::{ConnectError, Connection};
pub use error::{Error, Result, describe};
pub use events::Severity;
pub use filter::Filter;
pub use guests::{Guest, Guests};
pub use neighbours::Neighbours;
pub use object::{Object, ObjectKey};
pub use queue::{Next, Queue};
pub use quote::quote;
pub use ration::{Pace, Ration};
pub use referenced::Referenced;
pub use shard::{LabelSelector, SelectorError, Shard, Tenancy};
pub use within_limit::{Refusal, within_limit};
