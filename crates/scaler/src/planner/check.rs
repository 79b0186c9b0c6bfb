//! Requests that add no nodes, and book room on those that are there.

use std::time::Duration;

use super::{BOOKING, Planner};
use crate::{
    demand::{Kind, PodSet},
    packing::{PodGroup, fill, fill_all},
    record::{Record, State, reason},
};

/// Room appears whenever any pod ends, which is too often to follow.
const RETRY: Duration = Duration::from_secs(5);

impl Planner<'_> {
    pub(super) fn keep_booking(&mut self, index: usize, record: &Record) {
        let workload = &self.input.workloads[index];
        let sets = workload.pod_sets.iter().flatten();
        let pods: u32 = sets.map(|set| set.pods.count).sum();
        if workload.usage.scheduled >= pods.max(1) {
            self.tell(
                index,
                State::Released,
                reason::CONSUMED,
                "its pods have nodes",
            );
        } else if self.has_passed(record.since, BOOKING) {
            self.tell(
                index,
                State::Released,
                reason::UNUSED,
                "its pods did not come",
            );
        } else {
            self.tell(index, record.state, &record.reason, &record.message);
        }
    }

    pub(super) fn check(&mut self, queue: &[(usize, &[PodSet])]) {
        if queue.is_empty() {
            return;
        }
        let mut room = self.input.room.clone();
        for workload in &self.input.workloads {
            let is_check = matches!(workload.kind, Kind::Check { .. });
            if is_check && workload.state().is_some_and(State::is_served) {
                // Those of its pods that have nodes are already taken off the room.
                let mut placed = workload.usage.scheduled;
                for set in workload.pod_sets.iter().flatten() {
                    let count = set.pods.count.saturating_sub(placed);
                    placed -= set.pods.count - count;
                    let pod = set.pods.pod.clone();
                    fill(&mut room, &PodGroup { pod, count });
                }
            }
        }
        for &(index, sets) in queue {
            let mut left = room.clone();
            let mut groups = Vec::from_iter(sets.iter().map(|set| set.pods.clone()));
            fill_all(&mut left, &mut groups);
            let lacking: u32 = groups.iter().map(|it| it.count).sum();
            let message = format!("the cluster has no room for {lacking} of its pods");
            if lacking == 0 {
                room = left;
                self.tell(
                    index,
                    State::Provisioned,
                    "CapacityIsFound",
                    "the cluster has room",
                );
            } else if self.input.workloads[index].kind == (Kind::Check { retry: true }) {
                self.has_passed(self.input.now, RETRY);
                self.tell(index, State::Waiting, reason::NOT_FOUND, &message);
            } else {
                self.tell(index, State::Failed, reason::NOT_FOUND, &message);
            }
        }
    }
}
