//! NetworkPolicies and host ports as one node's nftables. It does no I/O.
//!
//! [`plan`] gives the [`Rules`] for a node's pods, [`Table::of`] spells them in nft's language, and
//! [`Table::script`] gives the transaction that leads there from the table before.

mod plan;
mod pods;
mod rules;
mod select;
mod table;
#[cfg(test)]
mod tests;

pub use self::{
    plan::{Cluster, plan},
    pods::{Attachment, HostPort, Pod, Protocol},
    rules::Rules,
    table::{TABLE, Table},
};
