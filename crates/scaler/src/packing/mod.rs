//! Which nodes a set of pods needs. No I/O.
//!
//! A [`PodShape`] is what the scheduler sees of a pod and a [`NodeShape`] what it sees of a node,
//! live or yet to be made. [`pack`] chooses new nodes, and [`fill`] uses those that exist.

mod constraints;
mod node;
mod pack;
mod pod;
#[cfg(test)]
mod tests;

pub(crate) use constraints::selects;
pub use hostel_api::node_model::{BadQuantity, NodeSettings, Resources};
pub(crate) use hostel_api::node_model::{CPU, GPU, MEMORY};
pub use node::{Misfit, NodeShape, fill, free_room};
pub(crate) use node::{NOT_READY_TAINT, is_ready, occupants};
pub use pack::{Packing, Unfit, lower_bound, pack, pack_within};
pub use pod::{PodGroup, PodShape, daemons};

/// One figure for comparing unlike amounts, in thousandths of a CPU. The ratios are roughly
/// those of cloud prices: 8 GiB count as one CPU, and a GPU as ten.
pub(crate) fn worth(resources: &Resources) -> f64 {
    let worth = |(name, amount): (&str, u64)| match name {
        CPU => amount as f64,
        _ if name == MEMORY || name.starts_with(hostel_api::node_model::HUGE_PAGES) => {
            amount as f64 * 1000.0 / (8_u64 << 30) as f64
        }
        _ if name.ends_with("/gpu") => amount as f64 * 10_000.0,
        _ => 0.0,
    };
    resources.iter().map(worth).sum()
}
