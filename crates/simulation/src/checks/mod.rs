//! What must hold. The checks read the store and the provider, never a view, and work their limits
//! out from what the user wrote.

mod forecast;
mod ledger;
mod rest;
mod writes;

use hostel_api::capacity_policy;
use hostel_api::node_pool::NodePool;
use kube::ResourceExt;

pub use self::ledger::Ledger;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Check {
    /// A pool has at most `replicas` Machines, and `maxSurge` more while it rolls.
    Surge,
    /// No more nodes are taken away, or update at once, than `maxUnavailable` allows.
    Unavailable,
    /// The scaler's pools have at most `maxNodes` Machines.
    Cap,
    /// No Machine's name comes back, none gets two hosts, no workload two pools of a type.
    NothingDoubles,
    /// Nothing outlives what it belongs to.
    NothingLeaks,
    /// A node is deleted or updated only for an edit that asks for it, or as a repair.
    NothingUnasked,
    /// What happens to nodes and components is what `hostel plan` said.
    AsPlanned,
    /// A cluster keeps its keys and its data until it is deleted.
    NothingLost,
    /// No component is newer than the API server, or goes back a minor version.
    Skew,
    /// Once faults end, writes end, and what exists is what was asked for.
    Settles,
}

pub fn is_the_scalers(pool: &NodePool) -> bool {
    pool.labels().contains_key(capacity_policy::LABEL)
}
