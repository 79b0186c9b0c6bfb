//! The status that a kubelet would report for a pod whose containers all behave.

use hostel_api::duration;
use hostel_api::reported::is_final;
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::{
    api::core::v1::{
        Container, ContainerState, ContainerStateRunning, ContainerStateTerminated,
        ContainerStateWaiting, ContainerStatus, Pod, PodCondition, PodIP, PodSpec, PodStatus,
    },
    apimachinery::pkg::apis::meta::v1::Time,
};
use kube::ResourceExt;

/// Annotation on a pod: how long its containers run. Without it they run for ever.
const DURATION: &str = "hostel.dev/simulated-duration";
/// Annotation on a pod: what its containers exit with when that time is over.
const EXIT_CODE: &str = "hostel.dev/simulated-exit-code";
/// What a process that SIGTERM ended exits with.
const TERMINATED: i32 = 143;

#[derive(Clone)]
enum Stage {
    Blocked(String),
    Running,
    Exited(Exit),
}

#[derive(Clone, Copy)]
struct Exit {
    at: Timestamp,
    code: i32,
    /// Of the pod, when it was the kubelet that ended it.
    reason: Option<&'static str>,
}

/// The pod's status at `now`, and when it next changes by itself.
pub(super) fn status(
    pod: &Pod,
    address: impl FnOnce() -> Option<String>,
    now: Timestamp,
) -> (PodStatus, Option<Timestamp>) {
    let mut status = pod.status.clone().unwrap_or_default();
    let Some(spec) = pod.spec.as_ref().filter(|_| !is_final(&status)) else {
        return (status, None);
    };
    // Stored times have whole seconds, and every reconcile must reckon from the same one.
    let started = status
        .start_time
        .as_ref()
        .map_or(hostel_api::conditions::whole_seconds(now), |time| time.0);

    let exit = planned_exit(pod, spec, started);
    let stage = match &exit {
        Ok(Some(exit)) if exit.at <= now => Stage::Exited(*exit),
        _ if pod.metadata.deletion_timestamp.is_some() => Stage::Exited(Exit {
            at: now,
            code: TERMINATED,
            reason: None,
        }),
        Err(problem) if status.start_time.is_none() => Stage::Blocked(problem.clone()),
        _ => Stage::Running,
    };
    status.message = exit.clone().err();
    let (phase, wake) = match &stage {
        Stage::Blocked(_) => ("Pending", None),
        Stage::Running => ("Running", exit.ok().flatten().map(|exit| exit.at)),
        Stage::Exited(exit) => {
            status.reason = exit.reason.map(str::to_owned);
            (
                if exit.code == 0 {
                    "Succeeded"
                } else {
                    "Failed"
                },
                None,
            )
        }
    };
    status.phase = Some(phase.to_owned());
    if !matches!(stage, Stage::Blocked(_)) {
        status.start_time = Some(Time(started));
    }
    if matches!(stage, Stage::Running) && status.pod_ip.is_none() && spec.host_network != Some(true)
    {
        status.pod_ip = address();
        status.pod_ips = status.pod_ip.clone().map(|ip| vec![PodIP { ip }]);
    }

    let initialised = Stage::Exited(Exit {
        at: started,
        code: 0,
        reason: None,
    });
    let of_init = |container: &Container| {
        let is_sidecar = container.restart_policy.as_deref() == Some("Always");
        let done = !is_sidecar && !matches!(stage, Stage::Blocked(_));
        ContainerStatus {
            ready: done || matches!(stage, Stage::Running),
            ..container_status(container, if done { &initialised } else { &stage }, started)
        }
    };
    status.init_container_statuses = spec
        .init_containers
        .as_ref()
        .map(|all| all.iter().map(of_init).collect());
    status.container_statuses = Some(
        spec.containers
            .iter()
            .map(|one| container_status(one, &stage, started))
            .collect(),
    );
    set_conditions(status.conditions.get_or_insert_default(), spec, &stage, now);
    (status, wake)
}

fn planned_exit(pod: &Pod, spec: &PodSpec, started: Timestamp) -> Result<Option<Exit>, String> {
    let after = |time: SignedDuration| started.checked_add(time).ok();
    let code = match pod.annotations().get(EXIT_CODE) {
        Some(text) => text
            .parse::<u8>()
            .map_err(|_| format!("annotation {EXIT_CODE} must be a number from 0 to 255"))?,
        None => 0,
    };
    let lifetime = pod.annotations().get(DURATION).map(|text| {
        let lifetime = duration::parse(text)
            .ok()
            .and_then(|time| SignedDuration::try_from(time).ok());
        lifetime
            .ok_or_else(|| format!("annotation {DURATION} must be a duration such as 30s or 1h30m"))
    });
    // Containers that would be restarted look as if they never stopped.
    let stays_down = match spec.restart_policy.as_deref() {
        Some("Never") => true,
        Some("OnFailure") => code == 0,
        _ => false,
    };
    let natural = lifetime.transpose()?.filter(|_| stays_down).and_then(after);
    let deadline = spec
        .active_deadline_seconds
        .map(SignedDuration::from_secs)
        .and_then(after);
    let exits = [
        natural.map(|at| Exit {
            at,
            code: code.into(),
            reason: None,
        }),
        deadline.map(|at| Exit {
            at,
            code: TERMINATED,
            reason: Some("DeadlineExceeded"),
        }),
    ];
    Ok(exits.into_iter().flatten().min_by_key(|exit| exit.at))
}

fn container_status(container: &Container, stage: &Stage, started: Timestamp) -> ContainerStatus {
    let mut state = ContainerState::default();
    match stage {
        Stage::Blocked(problem) => {
            let reason = Some("InvalidSimulation".to_owned());
            state.waiting = Some(ContainerStateWaiting {
                reason,
                message: Some(problem.clone()),
            });
        }
        Stage::Running => {
            state.running = Some(ContainerStateRunning {
                started_at: Some(Time(started)),
            })
        }
        Stage::Exited(exit) => {
            state.terminated = Some(ContainerStateTerminated {
                exit_code: exit.code,
                reason: Some(if exit.code == 0 { "Completed" } else { "Error" }.to_owned()),
                started_at: Some(Time(started)),
                finished_at: Some(Time(exit.at)),
                ..ContainerStateTerminated::default()
            });
        }
    }
    ContainerStatus {
        name: container.name.clone(),
        image: container.image.clone().unwrap_or_default(),
        ready: state.running.is_some(),
        started: Some(state.running.is_some()),
        state: Some(state),
        last_state: Some(ContainerState::default()),
        ..ContainerStatus::default()
    }
}

fn set_conditions(
    conditions: &mut Vec<PodCondition>,
    spec: &PodSpec,
    stage: &Stage,
    now: Timestamp,
) {
    let running = matches!(stage, Stage::Running);
    let is_true = |kind: &str| {
        conditions
            .iter()
            .any(|held| held.type_ == kind && held.status == "True")
    };
    let gates_open = spec
        .readiness_gates
        .iter()
        .flatten()
        .all(|gate| is_true(&gate.condition_type));
    let wanted = [
        ("PodScheduled", true),
        ("PodReadyToStartContainers", running),
        ("Initialized", !matches!(stage, Stage::Blocked(_))),
        ("ContainersReady", running),
        ("Ready", running && gates_open),
    ];
    for (kind, holds) in wanted {
        let status = if holds { "True" } else { "False" };
        if !conditions
            .iter()
            .any(|held| held.type_ == kind && held.status == status)
        {
            conditions.retain(|held| held.type_ != kind);
            conditions.push(PodCondition {
                type_: kind.to_owned(),
                status: status.to_owned(),
                last_transition_time: Some(Time(now)),
                ..PodCondition::default()
            });
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn pod(annotations: Value, mut spec: Value) -> Pod {
        spec["containers"] = json!([{"name": "main"}]);
        serde_json::from_value(json!({"metadata": {"annotations": annotations}, "spec": spec}))
            .unwrap()
    }

    /// Runs a reconcile at `second`, and returns the phase and the second of the next change.
    fn pass(pod: &mut Pod, second: i64) -> (String, Option<i64>) {
        let (status, wake) = status(
            pod,
            || Some(format!("10.0.0.{second}")),
            Timestamp::from_second(second).unwrap(),
        );
        (
            pod.status.insert(status).phase.clone().unwrap(),
            wake.map(Timestamp::as_second),
        )
    }

    fn is_ready(pod: &Pod) -> bool {
        let conditions = pod.status.as_ref().unwrap().conditions.as_ref().unwrap();
        conditions
            .iter()
            .any(|held| held.type_ == "Ready" && held.status == "True")
    }

    #[test]
    fn a_pod_runs_and_a_later_pass_changes_nothing() {
        let mut pod = pod(
            json!({}),
            json!({"initContainers": [{"name": "once"}, {"name": "side", "restartPolicy": "Always"}]}),
        );
        assert_eq!(pass(&mut pod, 1), ("Running".into(), None));
        assert!(is_ready(&pod));
        let settled = pod.clone();
        pass(&mut pod, 99);
        assert_eq!(pod, settled);
        let init = pod.status.unwrap().init_container_statuses.unwrap();
        assert_eq!(
            init.iter().map(|one| one.started).collect::<Vec<_>>(),
            [Some(false), Some(true)]
        );
    }

    #[test]
    fn the_restart_policy_decides_whether_an_exit_ends_the_pod() {
        let cases = [
            ("Never", "0", "Succeeded"),
            ("Never", "3", "Failed"),
            ("OnFailure", "0", "Succeeded"),
            ("OnFailure", "3", "Running"),
            ("Always", "0", "Running"),
        ];
        for (policy, code, end) in cases {
            let mut pod = pod(
                json!({DURATION: "30s", EXIT_CODE: code}),
                json!({"restartPolicy": policy}),
            );
            assert_eq!(
                pass(&mut pod, 1),
                ("Running".into(), (end != "Running").then_some(31))
            );
            assert_eq!(pass(&mut pod, 31), (end.into(), None), "{policy} {code}");
        }
    }

    #[test]
    fn a_pod_that_is_deleted_or_past_its_deadline_has_not_succeeded() {
        let mut late = pod(
            json!({DURATION: "30s"}),
            json!({"restartPolicy": "Never", "activeDeadlineSeconds": 5}),
        );
        assert_eq!(pass(&mut late, 1).1, Some(6));
        let mut deleted = late.clone();
        deleted.metadata.deletion_timestamp = Some(Time(Timestamp::UNIX_EPOCH));
        assert_eq!(pass(&mut deleted, 2).0, "Failed");
        assert_eq!(pass(&mut late, 40).0, "Failed");
        assert_eq!(
            late.status.unwrap().reason.as_deref(),
            Some("DeadlineExceeded")
        );
    }

    #[test]
    fn a_bad_annotation_holds_the_pod_until_it_is_mended() {
        let mut pod = pod(json!({DURATION: "soon"}), json!({"restartPolicy": "Never"}));
        assert_eq!(pass(&mut pod, 1).0, "Pending");
        assert!(
            pod.status
                .as_ref()
                .unwrap()
                .message
                .as_ref()
                .unwrap()
                .contains(DURATION)
        );
        pod.annotations_mut().insert(DURATION.into(), "1m".into());
        assert_eq!(pass(&mut pod, 10), ("Running".into(), Some(70)));
    }

    #[test]
    fn a_readiness_gate_is_respected() {
        let mut pod = pod(
            json!({}),
            json!({"readinessGates": [{"conditionType": "gate"}]}),
        );
        pass(&mut pod, 1);
        assert!(!is_ready(&pod));
        let open = PodCondition {
            type_: "gate".into(),
            status: "True".into(),
            ..PodCondition::default()
        };
        pod.status
            .as_mut()
            .unwrap()
            .conditions
            .as_mut()
            .unwrap()
            .push(open);
        pass(&mut pod, 2);
        assert!(is_ready(&pod));
    }
}
