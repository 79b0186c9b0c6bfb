//! Keeps etcd's files small.
//!
//! The API server compacts every five minutes, which frees pages inside the file. Only
//! defragmenting gives them back, and once the file has reached its quota the API server can no
//! longer compact at all.

use std::{collections::HashMap, sync::Arc, time::Duration};

use futures::future::join_all;
use hostel_reconcile::ObjectKey;
use parking_lot::Mutex;
use tokio::{sync::watch, task::JoinSet};

use super::{
    Etcd, EtcdError,
    etcd::Status,
    metrics::{self, Operation},
};
use crate::Keys;

const INTERVAL: Duration = Duration::from_secs(30);
/// After work on a member, so that an etcd which stays full is not stalled again and again.
const REST: Duration = Duration::from_secs(300);
/// A member stalls while it is defragmented, so that must win both this much and half of its file.
const LEAST_GAIN: i64 = 100 << 20;

#[derive(Clone)]
struct Access {
    members: Vec<String>,
    keys: Keys,
}

struct Keeper {
    access: watch::Sender<Arc<Access>>,
    /// Ends the task when it is dropped.
    _task: JoinSet<()>,
}

/// Looks after each cluster in a task of its own.
#[derive(Default)]
pub struct Upkeep(Mutex<HashMap<ObjectKey, Keeper>>);

impl Upkeep {
    /// Permits one more round, which starts when it is due. `members` are `host:port`.
    pub fn visit(&self, cluster: &ObjectKey, members: Vec<String>, keys: &Keys) {
        let keys = keys.clone();
        let access = Arc::new(Access { members, keys });
        let mut keepers = self.0.lock();
        let keeper = keepers.entry(cluster.clone()).or_insert_with(|| {
            let (access, visits) = watch::channel(Arc::clone(&access));
            let mut task = JoinSet::new();
            task.spawn(keep(cluster.clone(), visits));
            Keeper {
                access,
                _task: task,
            }
        });
        keeper.access.send_replace(access);
    }

    pub fn forget(&self, cluster: &ObjectKey) {
        if self.0.lock().remove(cluster).is_some() {
            metrics::forget(cluster);
        }
    }
}

async fn keep(cluster: ObjectKey, mut visits: watch::Receiver<Arc<Access>>) {
    let mut pause = INTERVAL;
    loop {
        tokio::time::sleep(pause).await;
        // Only a visit from now on counts: the cluster may have been paused since the last.
        visits.mark_unchanged();
        if visits.changed().await.is_err() {
            return;
        }
        let access = Arc::clone(&visits.borrow());
        pause = match round(&cluster, &access.members, &access.keys, LEAST_GAIN).await {
            Ok(false) => INTERVAL,
            Ok(true) => REST,
            Err(error) => {
                tracing::warn!("HostedCluster {cluster}: cannot free space in etcd: {error}");
                metrics::count(&cluster, Operation::Failure);
                REST
            }
        };
    }
}

/// Returns whether it changed anything. Members that are down are the controller's to report.
pub(super) async fn round(
    cluster: &ObjectKey,
    addresses: &[String],
    keys: &Keys,
    least_gain: i64,
) -> Result<bool, EtcdError> {
    let reach = async |address: &String| {
        let etcd = Etcd::connect(address, keys).await.ok()?;
        let status = etcd.status().await.ok()?;
        Some((etcd, status))
    };
    let mut members = join_all(addresses.iter().map(reach)).await;
    let statuses = |members: &[Option<(Etcd, Status)>]| -> Vec<_> {
        (members.iter().map(|member| Some(member.as_ref()?.1))).collect()
    };
    let full = match members.iter().flatten().next() {
        Some((etcd, _)) => etcd.full_members().await.ok(),
        None => None,
    };
    let is_full = full.as_ref().map(|full| !full.is_empty());
    metrics::observe(cluster, &statuses(&members), is_full);
    let Some(full) = full else {
        return Ok(false);
    };
    let due = to_defragment(&statuses(&members), !full.is_empty(), least_gain);
    if due.is_empty() {
        return Ok(false);
    }

    if let Some((etcd, status)) = members.iter().flatten().next().filter(|_| !full.is_empty()) {
        tracing::warn!("HostedCluster {cluster}: etcd is full; dropping its history");
        etcd.compact(status.header.revision).await?;
        metrics::count(cluster, Operation::Compaction);
    }
    for index in due {
        let Some((etcd, status)) = &mut members[index] else {
            continue;
        };
        etcd.defragment().await?;
        // It must have caught up before the next one stalls.
        etcd.extent().await?;
        let before = std::mem::replace(status, etcd.status().await?);
        metrics::count(cluster, Operation::Defragmentation);
        tracing::info!(
            "HostedCluster {cluster}: defragmented etcd member {index} from {} to {} MiB",
            before.db_size >> 20,
            status.db_size >> 20
        );
    }
    if let Some((etcd, _)) = members.iter().flatten().next() {
        // A member that is still full raises it again with the next write.
        for member in full {
            etcd.clear_alarm(member).await?;
        }
    }
    metrics::observe(cluster, &statuses(&members), Some(false));
    Ok(true)
}

/// The members to defragment, in order. `None` is one that does not answer.
fn to_defragment(members: &[Option<Status>], is_full: bool, least_gain: i64) -> Vec<usize> {
    // With one member down, stalling another stops the cluster; but a full one has stopped already.
    if !is_full && members.iter().any(Option::is_none) {
        return Vec::new();
    }
    let worth_it = |status: &Status| {
        let gain = status.db_size - status.db_size_in_use;
        gain >= least_gain && gain >= status.db_size / 2
    };
    let mut due: Vec<_> = (members.iter().enumerate())
        .filter_map(|(index, status)| Some((index, (*status)?)))
        .filter(|(_, status)| is_full || worth_it(status))
        .collect();
    // The leader goes last, since its stall may cause an election.
    due.sort_by_key(|(_, status)| status.header.member_id == status.leader);
    due.into_iter().map(|(index, _)| index).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Member 1 leads. Sizes are in MiB.
    fn member(id: u64, size: i64, in_use: i64) -> Option<Status> {
        let mut status = Status {
            db_size: size << 20,
            db_size_in_use: in_use << 20,
            leader: 1,
            ..Status::default()
        };
        status.header.member_id = id;
        Some(status)
    }

    #[test]
    fn only_a_large_gain_is_worth_a_stall() {
        let due = |size, in_use| to_defragment(&[member(1, size, in_use)], false, LEAST_GAIN);
        assert_eq!(due(200, 100), [0]);
        assert_eq!(due(99, 1), [0; 0]);
        assert_eq!(due(1000, 600), [0; 0]);
    }

    #[test]
    fn the_leader_is_last_and_quorum_is_never_risked() {
        let mut members = [member(1, 400, 10), member(2, 400, 10), member(3, 20, 10)];
        assert_eq!(to_defragment(&members, false, LEAST_GAIN), [1, 0]);
        assert_eq!(to_defragment(&members, true, LEAST_GAIN), [1, 2, 0]);
        members[1] = None;
        assert_eq!(to_defragment(&members, false, LEAST_GAIN), [0; 0]);
        assert_eq!(to_defragment(&members, true, LEAST_GAIN), [2, 0]);
    }
}
