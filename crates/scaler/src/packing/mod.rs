//! Which nodes a set of pods needs. No I/O.
//!
//! A [`PodShape`] is what the scheduler sees of a pod and a [`NodeShape`] what it sees of a node,
//! live or yet to be made. [`pack`] chooses new nodes, and [`fill`] uses those that exist.

mod constraints;
mod kubelet;
mod node;
mod pack;
mod pod;
mod resources;
#[cfg(test)]
mod tests;

pub(crate) use constraints::selects;
pub use kubelet::NodeSettings;
pub use node::{Misfit, NodeShape, fill, free_room};
pub(crate) use node::{NOT_READY_TAINT, is_ready, occupants};
pub use pack::{Packing, Unfit, lower_bound, pack, pack_within};
pub use pod::{PodGroup, PodShape, daemons};
pub use resources::{BadQuantity, Resources};
pub(crate) use resources::{CPU, GPU, MEMORY};
