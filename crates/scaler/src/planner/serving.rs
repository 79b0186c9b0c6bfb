//! A workload that has its nodes keeps them until it ends, or its pods have.

use std::time::Duration;

use super::{BOOKING, Change, Planner, describe, sizing::Offer};
use crate::{
    backend::PoolSpec,
    claim,
    demand::Kind,
    packing::fill_all,
    record::{Record, State, reason},
};

/// How long a request's nodes wait after the last pod has ended.
pub(super) const AFTER_FINISHING: Duration = Duration::from_secs(10);
/// How long they wait after the pods were deleted, which is also how workloads restart.
pub(super) const AFTER_VANISHING: Duration = Duration::from_secs(120);

impl Planner<'_> {
    pub(super) fn keep(&mut self, index: usize, record: &Record) {
        let workload = &self.input.workloads[index];
        let usage = workload.usage;
        let is_request = workload.kind != Kind::AppWrapper;
        let goes_on = usage.active || workload.owner.as_ref().is_some_and(|it| it.is_admitted);
        let has_had_pods = record.state != State::Provisioned
            || usage.scheduled > 0
            || usage.pending_since.is_some();
        if let Some(since) = usage.pending_since.filter(|_| usage.scheduled == 0)
            && self.has_passed(since.max(record.since), self.input.terms.provision_timeout)
        {
            let said = workload
                .denial
                .as_ref()
                .map(|it| format!("; the scheduler says: {it}"));
            let message = format!(
                "none of its pods got a node within provisionTimeout{}",
                said.unwrap_or_default()
            );
            return self.tell(index, State::Failed, reason::REVOKED, &message);
        }
        if !is_request || goes_on && has_had_pods {
            let changes = self.top_up(index).unwrap_or_default();
            let message = if changes.is_empty() {
                record.message.clone()
            } else {
                format!("it had {}", describe(&self.held_offers(index)))
            };
            let state = if is_request {
                State::InUse
            } else {
                record.state
            };
            let record = self.record(index, state, &record.reason, &message);
            return self.settle(index, Some(record), changes);
        }
        let (state, grace_period, why, message) = match record.state {
            _ if usage.finished && !goes_on => (
                State::Idle,
                AFTER_FINISHING,
                reason::CONSUMED,
                "its pods have ended",
            ),
            State::Provisioned => (
                State::Provisioned,
                BOOKING,
                reason::UNUSED,
                "no pod used the nodes",
            ),
            _ => (
                State::Idle,
                AFTER_VANISHING,
                reason::CONSUMED,
                "its pods are gone",
            ),
        };
        if state != record.state || !self.has_passed(record.since, grace_period) {
            self.tell(index, state, &record.reason, &record.message);
        } else if goes_on {
            // Kueue ignores an expired booking once it has admitted a workload.
            self.tell(index, State::Failed, reason::REVOKED, message);
        } else {
            self.tell(index, State::Released, why, message);
        }
    }

    /// More nodes for pods that it asked for and that are left without room. The scheduler does not
    /// always find the arrangement that the pools were sized by, and pods can differ from their template.
    fn top_up(&mut self, index: usize) -> Option<Vec<Change>> {
        let (workload, pools) = (&self.input.workloads[index], self.pools(index));
        let asked: u32 = workload
            .pod_sets
            .iter()
            .flatten()
            .map(|it| it.pods.count)
            .sum();
        let mut unmet = asked.saturating_sub(workload.usage.running);
        if unmet == 0
            || workload.stuck.is_empty()
            || pools
                .iter()
                .any(|it| self.nodes(it).ready < it.spec.replicas)
        {
            return None;
        }
        let mut groups = workload.stuck.clone();
        groups.retain(|it| it.pod.unfollowed.is_none());
        for group in &mut groups {
            group.count = group.count.min(unmet);
            unmet -= group.count;
        }
        let mut nodes = self.input.room.clone();
        for node in nodes
            .iter_mut()
            .filter(|it| it.labels.get(claim::WORKLOAD) == Some(&workload.id))
        {
            node.taints.retain(|it| it.key != claim::WORKLOAD);
        }
        fill_all(&mut nodes, &mut groups);
        let offers = Vec::from_iter(
            pools
                .iter()
                .map(|it| Offer::of(&it.spec, &self.input.terms)),
        );
        let room = u64::from(self.input.terms.max_nodes).saturating_sub(self.used);
        let need = self
            .sizer(index)
            .choose(&offers, &groups, &nodes, room as u32)
            .ok()?;
        let growth = u64::from(need.values().sum::<u32>());
        if growth == 0 || growth > room {
            return None;
        }
        self.used += growth;
        let grown = pools.iter().zip(&offers).filter_map(|(pool, offer)| {
            Some(Change::Update(PoolSpec {
                replicas: pool.spec.replicas + need.get(offer)?,
                ..pool.spec.clone()
            }))
        });
        self.lessons.insert(
            index,
            format!("{} added for pods that found no room", describe(&need)),
        );
        Some(grown.collect())
    }
}
