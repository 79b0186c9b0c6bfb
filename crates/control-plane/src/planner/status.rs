//! Turns what a reconcile has found into the HostedCluster's status. Every condition of ours is set here.

use std::sync::Arc;

use hostel_api::{
    conditions::{self, AS_EXPECTED, Conditions},
    hosted_cluster::{
        ApiEndpoint, HostedCluster, HostedClusterStatus, LocalRef, ResolvedRelease, UpdateHistory,
        UpdateState, VersionStatus, controls, recovery, sleep::ASLEEP,
    },
    pause::Pause,
    version::KubeVersion,
};
use hostel_reconcile::{Event, Severity, Write};
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use super::{Progress, sleep::FALLING_ASLEEP};
use crate::{Role, checks};

const MAX_HISTORY: usize = 50;

pub(crate) fn is_published(cluster: &HostedCluster) -> bool {
    (cluster.status.as_ref()).is_some_and(|status| status.kubeconfig.is_some())
}

pub(crate) fn kubeconfig_name(cluster: &HostedCluster) -> String {
    format!(
        "{}-admin-kubeconfig",
        cluster.metadata.name.as_deref().unwrap_or_default()
    )
}

pub(crate) fn custom_kubeconfig_name(cluster: &HostedCluster) -> String {
    format!(
        "{}-custom-admin-kubeconfig",
        cluster.metadata.name.as_deref().unwrap_or_default()
    )
}

/// The conditions that get an event when they come to have this status.
const NOTABLE: [(&str, &str, Severity); 4] = [
    ("Available", "True", Severity::Normal),
    ("Degraded", "True", Severity::Warning),
    ("ValidReleaseImage", "False", Severity::Warning),
    ("ValidConfiguration", "False", Severity::Warning),
];

/// The write of `status`, with the events that it calls for.
pub(super) fn write(cluster: &Arc<HostedCluster>, status: HostedClusterStatus) -> Option<Write> {
    let before = cluster.status.as_ref().map_or(&[][..], |it| &it.conditions);
    let events = NOTABLE.into_iter().filter_map(|(kind, wanted, severity)| {
        let find = |all| conditions::find(all, kind).filter(|it| it.status == wanted);
        let new = find(&status.conditions).filter(|_| find(before).is_none())?;
        let reason = if wanted == "True" { kind } else { &new.reason };
        Some(Event::new(&**cluster, severity, reason, &new.message))
    });
    let events = Vec::from_iter(events);
    Some(Write::status(cluster, status)?.announcing(events))
}

pub(crate) fn status(
    cluster: &HostedCluster,
    seen: &Progress,
    now: Timestamp,
) -> HostedClusterStatus {
    let mut status = cluster.status.clone().unwrap_or_default();
    let lost = match &seen.data {
        Some(found) => found.clone().err(),
        None => cluster.data_loss().map(str::to_owned),
    };
    let available =
        seen.api_ready && lost.is_none() && (seen.add_ons_installed || status.kubeconfig.is_some());
    // The kubeconfig is what other controllers wait for, so it appears only once the cluster can be used.
    if available {
        status.kubeconfig = Some(LocalRef::new(kubeconfig_name(cluster)));
    }
    if let Some(has_one) = seen.has_custom_kubeconfig.filter(|_| available) {
        status.custom_kubeconfig = has_one.then(|| LocalRef::new(custom_kubeconfig_name(cluster)));
    }
    status.rotated.extend(seen.rotated.clone());
    if let Some(address) = &seen.api_server {
        status.control_plane_endpoint = Some(ApiEndpoint {
            host: address.host.clone(),
            port: address.port.into(),
        });
        status.ignition_endpoint.clone_from(&seen.ignition_endpoint);
        status.payload_arch = Some("Multi".to_owned());
    }
    if let Some(version) = seen.version {
        let complete = available
            && seen.all_started
            && seen.all_run(|role| role != Role::CloudControllerManager);
        record_version(
            status.version.get_or_insert_default(),
            cluster,
            seen.release_problem.is_none() && !seen.awaits_wave,
            version,
            complete,
            now,
        );
    }

    let mut list = Conditions::new(&status.conditions, cluster.metadata.generation, now);
    let mut check = |kind: &str, reason: &str, problem: Option<&String>| match problem {
        Some(problem) => list.set(kind, false, reason, problem),
        None => list.set(kind, true, AS_EXPECTED, ""),
    };
    let no_ignition =
        "the Ignition server has no address: Service hostel-ignition waits for a load balancer (install with --node-address if none comes), or the operator runs without the controller ignition".to_owned();
    let no_api = "the API server is not ready".to_owned();
    check(
        "ValidReleaseImage",
        "InvalidImage",
        seen.release_problem.as_ref(),
    );
    check(
        "ValidConfiguration",
        "InvalidConfiguration",
        seen.configuration_problem.as_ref(),
    );
    check(
        "ReconciliationSucceeded",
        "ReconcileError",
        seen.failure.as_ref(),
    );
    check(
        "KubeAPIServerAvailable",
        "WaitingForAvailable",
        (!seen.api_ready).then_some(&no_api),
    );
    if seen.api_server.is_some() {
        check(
            "IgnitionEndpointAvailable",
            "NotFound",
            seen.ignition_endpoint.is_none().then_some(&no_ignition),
        );
    }

    match &seen.infrastructure {
        Some(Ok(how)) => list.set("InfrastructureReady", true, AS_EXPECTED, how),
        Some(Err(why)) => list.set(
            "InfrastructureReady",
            false,
            "WaitingOnInfrastructureReady",
            why,
        ),
        None => {}
    }

    // The API server is ready only while etcd answers it.
    match (&lost, seen.down(|role| role == Role::Etcd)) {
        (Some(why), _) => list.set("EtcdAvailable", false, recovery::DATA_LOST, why),
        _ if seen.api_ready => list.set("EtcdAvailable", true, "QuorumAvailable", ""),
        (None, Some(why)) if !seen.has_quorum() => {
            list.set("EtcdAvailable", false, "EtcdWaitingForQuorum", why)
        }
        _ => list.set(
            "EtcdAvailable",
            None,
            "StatusUnknown",
            "no API server is ready to ask",
        ),
    }

    let expired = (seen.expired).map(|end| format!("its certificates expired at {end}"));
    let trouble = (expired.clone())
        .or_else(|| seen.down(|_| true))
        .or_else(|| seen.failure.clone());
    let pause = Pause::of(cluster.spec.paused_until.as_deref(), now);
    let paused = pause
        .is_active()
        .then(|| "spec.pausedUntil holds the cluster back".to_owned());
    let refused_release = seen
        .release_problem
        .clone()
        .filter(|_| seen.version.is_none());
    let moved = cluster
        .has_moved()
        .then(|| recovery::AFTER_MOVING.to_owned());
    let blocked = moved
        .or(lost)
        .or(refused_release)
        .or_else(|| seen.configuration_problem.clone())
        .or(paused)
        .map(|why| expired.map_or(why.clone(), |expired| format!("{expired}; {why}")));
    let serving = if seen.replicated {
        "several replicas of each component serve the cluster"
    } else {
        "one replica of each component serves the cluster"
    };
    match (&blocked, trouble.as_ref().or(seen.waiting.as_ref())) {
        _ if available => list.set("Available", true, AS_EXPECTED, serving),
        (Some(why), _) => list.set("Available", false, "Blocked", why),
        (None, None) if seen.is_asleep == Some(true) => list.set(
            "Available",
            false,
            ASLEEP,
            "it sleeps; a request or `hostel wake` wakes it",
        ),
        (None, None) if seen.is_asleep.is_some() => list.set(
            "Available",
            false,
            FALLING_ASLEEP,
            "its components are ending",
        ),
        (None, Some(why)) => list.set("Available", false, "WaitingForAvailable", why),
        _ if seen.components.is_empty() => list.set(
            "Available",
            false,
            "WaitingForAvailable",
            "getting the control plane's programs and keys",
        ),
        _ => list.set(
            "Available",
            false,
            "WaitingForAvailable",
            "waiting for the API server",
        ),
    }
    match &trouble {
        Some(why) => list.set("Degraded", true, "UnavailableComponents", why),
        None => list.set("Degraded", false, AS_EXPECTED, ""),
    }
    let newest = status
        .version
        .as_ref()
        .and_then(|version| version.history.first());
    match (&blocked, newest) {
        (Some(why), _) => list.set("Progressing", false, "Blocked", why),
        (None, Some(entry)) if entry.state == UpdateState::Completed => {
            list.set("Progressing", false, AS_EXPECTED, "")
        }
        (None, _) => list.set(
            "Progressing",
            true,
            AS_EXPECTED,
            format!("installing {}", cluster.spec.release.image),
        ),
    }
    if let Some(all) = &seen.rotating {
        let message = Vec::from_iter(all.values().map(|it| it.message.as_str())).join(". ");
        match all.values().min_by_key(|it| it.reason == controls::OVERLAP) {
            Some(busiest) => list.set(controls::ROTATING, true, busiest.reason, message),
            None => list.remove(controls::ROTATING),
        }
    }
    let (reason, message) = pause.explain("the cluster");
    if cluster.is_restoring() {
        list.set(
            "ReconciliationActive",
            false,
            "Restoring",
            recovery::WHILE_RESTORING,
        );
    } else {
        list.set("ReconciliationActive", !pause.is_active(), reason, message);
    }
    match checks::without_effect(cluster, seen.orchestrated).as_slice() {
        [] => list.set("UnsupportedFields", false, AS_EXPECTED, ""),
        fields => list.set(
            "UnsupportedFields",
            true,
            "FieldsIgnored",
            format!("kept, but not acted on: {}", fields.join(", ")),
        ),
    }
    status.conditions = list.into_vec();
    status
}

/// The status of a cluster that is being deleted and `waits` for something.
pub(crate) fn deleting(
    cluster: &HostedCluster,
    waits: &str,
    now: Timestamp,
) -> HostedClusterStatus {
    let mut status = cluster.status.clone().unwrap_or_default();
    let mut list = Conditions::new(&status.conditions, cluster.metadata.generation, now);
    list.set("Available", false, "Deleting", waits);
    list.set("HostedClusterDestroyed", false, "Deleting", waits);
    status.conditions = list.into_vec();
    status
}

fn record_version(
    status: &mut VersionStatus,
    cluster: &HostedCluster,
    accepted: bool,
    running: KubeVersion,
    complete: bool,
    now: Timestamp,
) {
    let now = Some(Time(conditions::whole_seconds(now)));
    let version = running.to_string();
    if accepted {
        status.desired = ResolvedRelease {
            image: cluster.spec.release.image.clone(),
            version: version.clone(),
        };
    }
    status.observed_generation = cluster.metadata.generation.unwrap_or_default();
    if status
        .history
        .first()
        .is_none_or(|entry| entry.version != version)
    {
        let image = status.desired.image.clone();
        status.history.insert(
            0,
            UpdateHistory {
                version,
                image,
                started_time: now.clone(),
                ..UpdateHistory::default()
            },
        );
        status.history.truncate(MAX_HISTORY);
    }
    if let Some(entry) = status
        .history
        .first_mut()
        .filter(|entry| complete && entry.state == UpdateState::Partial)
    {
        (entry.state, entry.completion_time) = (UpdateState::Completed, now);
    }
}

#[cfg(test)]
mod tests {
    use jiff::SignedDuration;
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;
    use crate::ComponentState;
    use crate::fixtures::{cluster, now, site};

    fn progress(api_ready: bool, add_ons_installed: bool, down: Option<Role>) -> Progress {
        let state = |role| {
            if down == Some(role) {
                ComponentState::Down("exited with 1".into())
            } else {
                ComponentState::Running
            }
        };
        Progress {
            version: Some(KubeVersion::new(1, 34, 3)),
            api_server: Some(site().api_server.published),
            all_started: true,
            ignition_endpoint: Some("10.0.0.1:9090".into()),
            components: Role::ALL.map(|role| (role, state(role))).into(),
            api_ready,
            add_ons_installed,
            ..Progress::default()
        }
    }

    #[test]
    fn an_available_cluster() {
        insta::assert_json_snapshot!(status(
            &cluster(json!({})),
            &progress(true, true, None),
            now()
        ));
    }

    #[test]
    fn a_cloud_controller_that_fails_holds_nothing_up() {
        let seen = progress(true, true, Some(Role::CloudControllerManager));
        let status = status(&cluster(json!({})), &seen, now());
        let kinds = ["Available", "Degraded", "Progressing"];
        assert_eq!(
            kinds.map(|kind| conditions::is_true(&status.conditions, kind)),
            [true, true, false]
        );
    }

    proptest! {
        #![proptest_config(hostel_testkit::proptest_config(128))]

        #[test]
        fn success_follows_the_facts_and_a_second_pass_changes_nothing(
            steps in prop::collection::vec((any::<bool>(), any::<bool>(), prop::option::of(0..Role::ALL.len())), 1..8),
        ) {
            let mut cluster = cluster(json!({}));
            let mut was_usable = false;
            for (ready, installed, down) in steps {
                let seen = progress(ready, installed, down.map(|index| Role::ALL[index]));
                let first = status(&cluster, &seen, now());
                was_usable |= ready && installed;
                prop_assert_eq!(first.kubeconfig.is_some(), was_usable);
                prop_assert_eq!(conditions::is_true(&first.conditions, "Available"), ready && was_usable);
                prop_assert_eq!(conditions::is_true(&first.conditions, "Degraded"), down.is_some());
                cluster.status = Some(first.clone());
                prop_assert_eq!(status(&cluster, &seen, now() + SignedDuration::from_mins(5)), first);
            }
        }
    }
}
