//! Which HostedClusters a shard serves, by their labels and the time since those changed.

use std::{collections::HashMap, time::Duration};

use hostel_api::hosted_cluster::HostedCluster;
use jiff::Timestamp;
use tokio::time::Instant;

use super::LabelSelector;
use crate::{ObjectKey, plane_of};

#[derive(Clone, Copy, PartialEq)]
enum Standing {
    Served,
    /// Selected by a change of labels. The shard that had it has until then to notice.
    Due(Instant),
    NotSelected,
}

#[derive(PartialEq)]
struct Assignment {
    cluster: ObjectKey,
    /// Two names can map to one namespace. It is the cluster's with the lowest rank.
    rank: (bool, Option<Timestamp>),
    standing: Standing,
}

/// By control plane namespace.
#[derive(Default)]
pub(super) struct Roster(HashMap<String, Vec<Assignment>>);

impl Roster {
    /// `None` for a cluster that is not known.
    pub fn serves_cluster(&self, cluster: &ObjectKey) -> Option<bool> {
        let mut assignments = self.0.get(&plane_of(cluster))?.iter();
        Some(
            assignments
                .find(|assignment| assignment.cluster == *cluster)?
                .standing
                == Standing::Served,
        )
    }

    pub fn serves_plane(&self, namespace: &str) -> Option<bool> {
        let assignments = self.0.get(namespace)?.iter();
        let owner = assignments.min_by_key(|assignment| (assignment.rank, &assignment.cluster))?;
        Some(owner.standing == Standing::Served)
    }

    pub fn clusters(&self) -> impl Iterator<Item = (&ObjectKey, bool)> {
        let assignments = self.0.values().flatten();
        assignments.map(|assignment| (&assignment.cluster, assignment.standing == Standing::Served))
    }

    /// Records a cluster as it now is, or that it is gone. Returns whether that is news.
    pub fn note(
        &mut self,
        key: &ObjectKey,
        cluster: Option<&HostedCluster>,
        selector: &LabelSelector,
        handover: Duration,
    ) -> bool {
        let plane = plane_of(key);
        let mut assignments = self.0.remove(&plane).unwrap_or_default();
        let before = assignments
            .extract_if(.., |assignment| assignment.cluster == *key)
            .last();
        let after = cluster.map(|cluster| {
            let meta = &cluster.metadata;
            let standing = match before.as_ref().map(|assignment| assignment.standing) {
                _ if !selector.matches(meta.labels.as_ref()) => Standing::NotSelected,
                Some(Standing::NotSelected) => Standing::Due(Instant::now() + handover),
                Some(standing) => standing,
                None => Standing::Served,
            };
            let status = cluster.status.as_ref();
            let unpublished = status.is_none_or(|status| status.kubeconfig.is_none());
            Assignment {
                cluster: key.clone(),
                rank: (unpublished, meta.creation_timestamp.as_ref().map(|it| it.0)),
                standing,
            }
        });
        let is_news = before != after;
        assignments.extend(after);
        if !assignments.is_empty() {
            self.0.insert(plane, assignments);
        }
        is_news
    }

    pub fn next_due(&self) -> Option<Instant> {
        let due = |assignment: &Assignment| match assignment.standing {
            Standing::Due(at) => Some(at),
            _ => None,
        };
        self.0.values().flatten().filter_map(due).min()
    }

    pub fn take_over_due(&mut self) {
        for assignment in self.0.values_mut().flatten() {
            if matches!(assignment.standing, Standing::Due(at) if at <= Instant::now()) {
                assignment.standing = Standing::Served;
                tracing::info!("HostedCluster {} is taken over", assignment.cluster);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HANDOVER: Duration = Duration::from_secs(30);

    fn note(roster: &mut Roster, key: &ObjectKey, shard: &str, created: i64) -> bool {
        let mut cluster = HostedCluster::default();
        cluster.metadata.labels = Some([("shard".to_owned(), shard.to_owned())].into());
        cluster.metadata.creation_timestamp = Some(Timestamp::from_second(created).unwrap().into());
        roster.note(key, Some(&cluster), &"shard=a".parse().unwrap(), HANDOVER)
    }

    #[tokio::test(start_paused = true)]
    async fn a_cluster_is_let_go_at_once_and_taken_over_only_after_the_wait() {
        let (mut roster, key) = (Roster::default(), ObjectKey::new("n", "c"));
        assert!(note(&mut roster, &key, "a", 1) && !note(&mut roster, &key, "a", 1));
        assert_eq!(roster.serves_cluster(&key), Some(true));
        note(&mut roster, &key, "b", 1);
        assert_eq!(roster.serves_plane("n-c"), Some(false));

        // Each return starts the wait anew.
        for shard in ["a", "b", "a", "a"] {
            note(&mut roster, &key, shard, 1);
            tokio::time::advance(HANDOVER / 3).await;
            roster.take_over_due();
            assert_eq!(roster.serves_cluster(&key), Some(false));
        }
        assert_eq!(roster.next_due(), Some(Instant::now() + HANDOVER / 3));
        tokio::time::advance(HANDOVER / 3).await;
        roster.take_over_due();
        assert_eq!(roster.serves_plane("n-c"), Some(true));
    }

    #[test]
    fn a_later_cluster_with_the_same_namespace_does_not_get_the_machines_in_it() {
        let mut roster = Roster::default();
        let (first, later) = (ObjectKey::new("x-y", "z"), ObjectKey::new("x", "y-z"));
        note(&mut roster, &later, "a", 2);
        note(&mut roster, &first, "b", 1);
        assert_eq!(roster.serves_cluster(&later), Some(true));
        assert_eq!(roster.serves_plane("x-y-z"), Some(false));
    }
}
