//! Decides what a cluster's backups need now, from its ClusterPolicy, its status and the time.

use std::sync::Arc;

use croner::Cron;
use hostel_api::{
    cluster_policy::{BackupPolicy, ClusterPolicy, governing},
    deletion::{is_protected, leaves_orphans},
    hosted_cluster::{
        HostedCluster,
        policies::{BackupStatus, FINAL_BACKUP},
    },
};
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::ResourceExt;

#[derive(Debug, Default, PartialEq)]
pub(crate) struct Duty {
    pub status: Option<BackupStatus>,
    /// Whether a deletion is to wait for a final backup.
    pub holds_deletion: bool,
    pub backs_up: bool,
    /// `None` removes nothing.
    pub keep: Option<u32>,
}

fn next_run(schedule: &str, after: Timestamp) -> Result<Timestamp, String> {
    let refusal = |why: &dyn std::fmt::Display| {
        format!("spec.backup.schedule: write one such as \"0 * * * *\" ({why})")
    };
    let after = chrono::DateTime::from_timestamp(after.as_second(), 0).unwrap_or_default();
    let next = schedule
        .parse::<Cron>()
        .and_then(|it| it.find_next_occurrence(&after, false));
    Timestamp::from_second(next.map_err(|it| refusal(&it))?.timestamp()).map_err(|it| refusal(&it))
}

/// What is wrong with a policy's section that its CRD cannot tell.
pub fn check(policy: &BackupPolicy) -> Result<(), String> {
    if let Some(index) = policy
        .target
        .recipients
        .iter()
        .position(|it| crate::recipient(it).is_err())
    {
        return Err(format!(
            "spec.backup.recipients[{index}] is mistyped; copy it again from `age-keygen -y`"
        ));
    }
    policy
        .schedule
        .iter()
        .try_for_each(|it| next_run(it, Timestamp::UNIX_EPOCH).map(drop))
}

pub(crate) fn duty(
    cluster: &HostedCluster,
    policies: &[Arc<ClusterPolicy>],
    now: Timestamp,
) -> Duty {
    let policy = governing(policies, cluster, |it| &it.backup);
    let (before, has_served) = (
        cluster.backup(),
        cluster
            .status
            .as_ref()
            .is_some_and(|it| it.kubeconfig.is_some()),
    );
    // Deleting a folder of manifests takes the policy and the cluster at once, so a target is remembered.
    let remembered = before
        .filter(|_| cluster.awaits_final_backup())
        .map(|it| &it.target);
    let Some(target) = policy
        .map(|(_, it)| &it.target)
        .or(remembered)
        .filter(|_| has_served)
    else {
        return Duty::default();
    };
    let is_unmanaged = cluster
        .spec
        .etcd
        .as_ref()
        .is_some_and(|it| it.unmanaged.is_some());
    let is_declined = cluster
        .annotations()
        .get(FINAL_BACKUP)
        .is_some_and(|it| it == "false");
    let problem = policy.and_then(|(policy, it)| {
        Some(format!(
            "ClusterPolicy {}: {}",
            policy.name_any(),
            check(it).err()?
        ))
    });
    // A policy that has never worked must not hold up a deletion.
    let may_hold = !is_declined
        && !is_unmanaged
        && !cluster.has_moved()
        && (problem.is_none() || cluster.awaits_final_backup());
    // What another store has, or other keys open, does not count for this target.
    let mut status = before
        .filter(|it| it.target == *target)
        .cloned()
        .unwrap_or_default();
    (status.target, status.due) = (target.clone(), None);
    if let Some(deleted) = &cluster.metadata.deletion_timestamp {
        let is_done = status.last.as_ref().is_some_and(|it| it > deleted);
        let has_data_to_lose =
            cluster.data_loss().is_none() && !cluster.is_restoring() && !leaves_orphans(cluster);
        let holds_deletion =
            cluster.awaits_final_backup() && may_hold && has_data_to_lose && !is_done;
        // Its time must tell it from one that began before the deletion.
        let backs_up = holds_deletion && now.as_second() > deleted.0.as_second();
        return Duty {
            status: Some(status),
            holds_deletion,
            backs_up,
            keep: None,
        };
    }
    let schedule = policy
        .and_then(|(_, it)| it.schedule.as_deref())
        .filter(|_| problem.is_none() && !cluster.has_moved());
    match (schedule, &status.last) {
        (None, _) => status.failure = problem,
        (Some(schedule), Some(last)) => status.due = next_run(schedule, last.0).ok().map(Time),
        // The first one is due at once.
        (Some(_), None) => {
            status.due = before
                .and_then(|it| it.due.clone())
                .filter(|it| it.0 <= now)
                .or(Some(Time(now)))
        }
    }
    Duty {
        holds_deletion: may_hold
            && (cluster.awaits_final_backup() || schedule.is_some() || is_protected(cluster)),
        backs_up: status.due.as_ref().is_some_and(|it| it.0 <= now) && !cluster.is_restoring(),
        keep: policy.map(|(_, it)| it.keep),
        status: Some(status),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    fn at(time: &str) -> Timestamp {
        format!("2027-01-01T{time}Z").parse().unwrap()
    }

    fn target() -> Value {
        json!({"destination": "/backups", "recipients": ["age1ukvx92klp69dwv9pw4rnujdwy4s7wvvun8k2at95vrtja4f6f5ss2x8eqa"]})
    }

    fn policy(schedule: &str) -> [Arc<ClusterPolicy>; 1] {
        let mut backup = target();
        backup["schedule"] = json!(schedule);
        [Arc::new(ClusterPolicy::new(
            "p",
            from_value(json!({"backup": backup})).unwrap(),
        ))]
    }

    fn cluster(metadata: Value) -> HostedCluster {
        let status = json!({"kubeconfig": {"name": "k"}, "backup": {"target": target(), "last": at("10:00:03")}});
        HostedCluster {
            metadata: from_value(metadata).unwrap(),
            status: from_value(status).unwrap(),
            ..Default::default()
        }
    }

    #[test]
    fn a_backup_is_due_at_the_first_run_after_the_last_good_one() {
        let backs_up =
            |schedule, time| duty(&cluster(json!({})), &policy(schedule), at(time)).backs_up;
        assert!(
            !backs_up("0 * * * *", "10:59:59")
                && backs_up("0 * * * *", "11:00:00")
                && backs_up("0 * * * *", "15:30:00")
        );
        let refused = duty(&cluster(json!({})), &policy("hourly"), at("11:00:00"));
        assert!(
            refused
                .status
                .unwrap()
                .failure
                .unwrap()
                .starts_with("ClusterPolicy p: spec.backup.schedule")
        );
    }

    #[test]
    fn a_deletion_waits_for_a_backup_even_if_the_policy_went_first() {
        let deleted = |time, value| {
            let metadata = json!({"deletionTimestamp": at(time), "finalizers": [FINAL_BACKUP], "annotations": {FINAL_BACKUP: value}});
            let duty = duty(&cluster(metadata), &[], at("12:00:00"));
            (duty.holds_deletion, duty.backs_up, duty.keep)
        };
        assert_eq!(deleted("11:00:00", "true"), (true, true, None));
        assert_eq!(deleted("11:00:00", "false"), (false, false, None));
        assert_eq!(deleted("10:00:02", "true"), (false, false, None));
    }
}
