//! Runs the domains' planners over files or a live cluster, and explains the difference.
//!
//! An [`Input`] is applied, in memory, to a [`Baseline`] read from files or from the API server.
//! [`plan`] then asks the operator's planners about each pool and cluster, before and after.

pub mod admission;
mod apply;
mod baseline;
mod cluster;
mod fields;
mod input;
mod live;
mod pool;
mod proposal;
mod report;
mod running;
mod side;
mod size;
mod text;
mod waves;

use jiff::Timestamp;

pub use self::{
    baseline::Baseline,
    input::Input,
    report::{Action, ClusterPlan, Plan, PoolPlan, Reason, Restart, Wave},
    running::PlaneObjects,
};
use self::{pool::Planner, proposal::Proposal};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Manifest(#[from] hostel_api::manifest::Error),
    #[error(transparent)]
    Server(#[from] hostel_reconcile::Error),
    #[error("cannot read {what}: {why}")]
    Read { what: String, why: String },
}

/// What applying `input` to `baseline` would do. `now` decides which pauses have ended.
pub fn plan(input: &Input, baseline: &Baseline, now: Timestamp) -> Result<Plan, Error> {
    let proposal = Proposal::new(input, baseline)?;
    let mut planner = Planner::new(baseline, &proposal, now);
    let pools = proposal.concerned_pools(input).into_iter();
    let clusters = proposal.concerned_clusters(input).into_iter();
    let lacking = (proposal.unlisted.iter()).filter(|_| input.prunes || !baseline.is_live);
    let lacking = lacking.map(|(kind, key)| format!("{kind} {key}")).collect();
    let (pruned, unlisted) = if input.prunes {
        (lacking, Vec::new())
    } else {
        (Vec::new(), lacking)
    };
    Ok(Plan {
        pools: pools.map(|key| planner.plan(key)).collect(),
        clusters: (clusters.map(|key| cluster::plan(key, baseline, &proposal))).collect(),
        waves: waves::plan(baseline, &proposal, now),
        waves_unknown: baseline
            .unread_policies
            .clone()
            .filter(|_| !waves::upgraded(baseline, &proposal).is_empty()),
        skipped: input.skipped.clone(),
        unlisted,
        pruned,
    })
}
