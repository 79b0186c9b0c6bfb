//! Which nodes a set of pods needs. No I/O.
//!
//! A [`PodShape`] is what the scheduler sees of a pod and a [`NodeShape`] what it sees of a node,
//! live or yet to be made. [`pack`] chooses new nodes, and [`fill`] uses those that exist.

mod bins;
mod constraints;
mod context;
mod fill;
mod moving;
mod neighbours;
mod node;
mod pack;
mod pod;
mod terms;
#[cfg(test)]
mod tests;
mod volumes;

pub(crate) use constraints::selects;
pub use context::Context;
pub use fill::{fill, hosts_for};
pub(crate) use fill::{fill_all, fill_or_add};
pub use hostel_api::node_model::{BadQuantity, NodeSettings, Resources};
pub(crate) use hostel_api::node_model::{CPU, GPU, MEMORY};
pub(crate) use moving::can_move;
pub use node::{Misfit, NodeShape, live_nodes};
pub(crate) use node::{NOT_READY_TAINT, is_ready, occupants, reported_zones};
pub use pack::{Packing, Unfit, lower_bound, pack, pack_within};
pub(crate) use pod::alike;
pub use pod::{PodGroup, PodShape};

pub(crate) type Labels = std::collections::BTreeMap<String, String>;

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
