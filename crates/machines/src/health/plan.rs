//! Decides which Machines a MachineHealthCheck replaces.

use hostel_api::capi::{
    HealthChecks, Machine, MachineHealthCheck, MachineHealthCheckStatus,
    SKIP_REMEDIATION_ANNOTATION, condition,
};
use hostel_api::conditions::Conditions;
use hostel_api::keys;
use hostel_api::reported::node_condition;
use hostel_api::share::{Rounding, scaled};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;
use kube::core::{Selector, SelectorExt};

use crate::machine::status::HOST_FAILED;
use crate::objects::{after, counter, created, deadline, flag_paused, is_deleting, is_paused};
use crate::unsupported;

const DEFAULT_STARTUP_SECONDS: i32 = 600;
/// The longest `status.targets` that Cluster API's schema takes.
const MAX_TARGETS: usize = 10_000;

pub struct Candidate<'a> {
    pub machine: &'a Machine,
    pub node: Option<&'a Node>,
    /// A MachineSet would make another, and neither it nor its deployment is paused.
    pub replaceable: bool,
}

#[derive(Debug, Default)]
pub struct Plan<'a> {
    /// Machines to delete, each with the reason.
    pub replace: Vec<(&'a Machine, String)>,
    pub status: MachineHealthCheckStatus,
    /// When the next timeout ends.
    pub look_again: Option<Timestamp>,
}

/// What is wrong with a Machine, and from when on that is a reason to replace it.
struct Fault {
    what: String,
    due: Option<Timestamp>,
}

/// `candidates` are all Machines of the namespace. `reachable_since` is `None` while the cluster
/// does not answer, has lost its data or is being restored.
pub fn plan<'a>(
    check: &MachineHealthCheck,
    candidates: &[Candidate<'a>],
    reachable_since: Option<Timestamp>,
    now: Timestamp,
) -> Plan<'a> {
    let mut plan = Plan {
        status: check.status.clone().unwrap_or_default(),
        ..Plan::default()
    };
    let mut conditions = Conditions::new(&plan.status.conditions, check.metadata.generation, now);
    flag_paused(&mut conditions, is_paused(check));
    let checks = check
        .spec
        .checks
        .iter()
        .flat_map(|checks| unsupported::under("spec.checks", &checks.other));
    unsupported::report(
        &mut conditions,
        &[
            unsupported::under("spec", &check.spec.other),
            checks.collect(),
        ],
    );
    let verdict = reachable_since
        .ok_or((
            "ClusterUnreachable",
            "the cluster cannot be reached or is being restored, so its Nodes cannot be judged"
                .to_owned(),
        ))
        .and_then(|since| judge(check, candidates, since, now, &mut plan));
    match verdict {
        Ok(()) => conditions.set(
            condition::REMEDIATION_ALLOWED,
            true,
            "RemediationAllowed",
            "",
        ),
        Err((reason, message)) => {
            plan.status.remediations_allowed = Some(0);
            conditions.set(condition::REMEDIATION_ALLOWED, false, reason, message);
        }
    }
    plan.status.conditions = conditions.into_vec();
    plan.status.observed_generation = check.metadata.generation;
    plan
}

fn judge<'a>(
    check: &MachineHealthCheck,
    candidates: &[Candidate<'a>],
    reachable_since: Timestamp,
    now: Timestamp,
    plan: &mut Plan<'a>,
) -> Result<(), (&'static str, String)> {
    let invalid =
        |field: &str, why: String| ("InvalidConfiguration", format!("spec.{field}: {why}"));
    let selector = Selector::try_from(check.spec.selector.clone())
        .map_err(|error| invalid("selector", error.to_string()))?;
    let mut targets: Vec<_> = candidates
        .iter()
        .filter(|candidate| candidate.machine.spec.cluster_name == check.spec.cluster_name)
        .filter(|candidate| selector.matches(candidate.machine.labels()))
        .collect();
    targets.sort_by_key(|target| target.machine.name_any());
    let checks = check.spec.checks.clone().unwrap_or_default();
    let faulty: Vec<_> = targets
        .iter()
        .filter_map(|target| Some((*target, fault(target, &checks, reachable_since)?)))
        .collect();

    plan.status.expected_machines = counter(targets.len());
    plan.status.current_healthy = counter(targets.len() - faulty.len());
    plan.status.targets = targets
        .iter()
        .take(MAX_TARGETS)
        .map(|target| target.machine.name_any())
        .collect();

    let remediation = check.spec.remediation.clone().unwrap_or_default();
    let trigger = remediation.trigger_if.unwrap_or_default();
    // Ignoring a field here could delete a Machine that its author meant to keep.
    if let Some(field) = remediation.other.keys().chain(trigger.other.keys()).next() {
        return Err(invalid(
            "remediation",
            format!("hostel does not support {field}"),
        ));
    }
    let limit = match &trigger.unhealthy_less_than_or_equal_to {
        Some(limit) => scaled(limit, targets.len(), Rounding::Down)
            .map_err(|why| invalid("remediation.triggerIf.unhealthyLessThanOrEqualTo", why))?,
        None => targets.len(),
    };
    let joined = || (candidates.iter()).filter(|it| it.machine.node_name().is_some());
    if joined().count() > 1 && joined().all(|it| it.node.is_none()) {
        let message = "the cluster has lost all of its Nodes at once; restore its data, \
            or delete the Machines to replace them";
        return Err(("AllNodesMissing", message.to_owned()));
    }
    // Faults count before they are due: in a wide outage they fall due one by one.
    let Some(headroom) = limit.checked_sub(faulty.len()) else {
        let message = format!(
            "{} of {} Machines are unhealthy or starting; none is replaced while there are more than {limit}",
            faulty.len(),
            targets.len()
        );
        return Err(("TooManyUnhealthy", message));
    };
    plan.status.remediations_allowed = counter(headroom);

    for (
        Candidate {
            machine,
            replaceable,
            ..
        },
        fault,
    ) in faulty
    {
        let exempt = is_paused(check)
            || is_paused(*machine)
            || is_deleting(*machine)
            || machine
                .annotations()
                .contains_key(SKIP_REMEDIATION_ANNOTATION);
        match fault.due.filter(|_| *replaceable && !exempt) {
            Some(due) if due <= now => plan.replace.push((machine, fault.what)),
            Some(due) => {
                plan.look_again = Some(plan.look_again.map_or(due, |other| other.min(due)))
            }
            None => {}
        }
    }
    Ok(())
}

/// No timeout starts before `reachable_since`: a kubelet cannot report to a control plane that is down.
fn fault(target: &Candidate, checks: &HealthChecks, reachable_since: Timestamp) -> Option<Fault> {
    let Some(node) = target.node else {
        return Some(match target.machine.node_name() {
            Some(name)
                if (target.machine.annotations()).contains_key(keys::JOINED_AFTER_BACKUP) =>
            {
                dead_host(target.machine, checks, reachable_since).unwrap_or(Fault {
                    what: format!("Node {name} joined after the backup"),
                    due: None,
                })
            }
            Some(name) => Fault {
                what: format!("Node {name} has been deleted"),
                due: Some(reachable_since),
            },
            None => {
                let seconds = checks
                    .node_startup_timeout_seconds
                    .unwrap_or(DEFAULT_STARTUP_SECONDS);
                let due = deadline(created(target.machine).max(reachable_since), Some(seconds));
                Fault {
                    what: format!("no Node has joined in {seconds} s"),
                    due,
                }
            }
        });
    };
    let faults = checks.unhealthy_node_conditions.iter().filter_map(|rule| {
        let found =
            node_condition(node, &rule.type_).filter(|found| found.status == rule.status)?;
        let since = found
            .last_transition_time
            .as_ref()
            .map_or(created(node), |time| time.0);
        Some(Fault {
            what: format!(
                "its Node has had {}={} for {} s",
                rule.type_, rule.status, rule.timeout_seconds
            ),
            due: Some(after(since.max(reachable_since), rule.timeout_seconds)),
        })
    });
    faults
        .chain(dead_host(target.machine, checks, reachable_since))
        .min_by_key(|fault| fault.due)
}

/// The provider knows of a dead host a minute before Kubernetes marks its Node as silent.
fn dead_host(
    machine: &Machine,
    checks: &HealthChecks,
    reachable_since: Timestamp,
) -> Option<Fault> {
    let failure = machine
        .condition(condition::INFRASTRUCTURE_READY)
        .filter(|found| found.reason == HOST_FAILED)?;
    let mut rules = checks.unhealthy_node_conditions.iter();
    let rule = rules.find(|rule| rule.type_ == "Ready" && rule.status == "Unknown")?;
    let since = failure.last_transition_time.0.max(reachable_since);
    Some(Fault {
        what: format!("its host has been down for {} s", rule.timeout_seconds),
        due: Some(after(since, rule.timeout_seconds)),
    })
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::fixtures::{at, joined, node, parse, provisioned};

    /// Node conditions time out after 100 s and start-up after 500 s.
    fn run(
        limit: Value,
        pool: &[(Machine, Option<Node>)],
        reachable: Option<i64>,
        now: i64,
    ) -> (Vec<String>, Option<i64>, String) {
        let check = MachineHealthCheck::new(
            "check",
            parse(json!({
                "clusterName": "infra",
                "selector": {},
                "checks": {
                    "nodeStartupTimeoutSeconds": 500,
                    "unhealthyNodeConditions": [{"type": "Ready", "status": "Unknown", "timeoutSeconds": 100}],
                },
                "remediation": {"triggerIf": {"unhealthyLessThanOrEqualTo": limit}},
            })),
        );
        let candidates: Vec<_> = pool
            .iter()
            .map(|(machine, node)| Candidate {
                machine,
                node: node.as_ref(),
                replaceable: true,
            })
            .collect();
        let plan = plan(&check, &candidates, reachable.map(at), at(now));
        let allowed =
            hostel_api::conditions::find(&plan.status.conditions, condition::REMEDIATION_ALLOWED);
        let replaced = plan
            .replace
            .iter()
            .map(|(machine, _)| machine.name_any())
            .collect();
        (
            replaced,
            plan.look_again.map(Timestamp::as_second),
            allowed.unwrap().reason.clone(),
        )
    }

    fn member(name: &str, ready: &str, since: i64) -> (Machine, Option<Node>) {
        (joined(name), Some(node(name, ready, since)))
    }

    #[test]
    fn a_machine_is_replaced_when_its_timeout_ends_and_not_before() {
        let pool = [
            member("a", "True", 0),
            member("b", "Unknown", 50),
            (provisioned("c"), None),
        ];
        let outcome = |now| {
            let (replaced, again, _) = run(json!(2), &pool, Some(0), now);
            (replaced.join(" "), again)
        };
        assert_eq!(outcome(149), (String::new(), Some(150)));
        assert_eq!(outcome(150), ("b".to_owned(), Some(500)));
        assert_eq!(outcome(500), ("b c".to_owned(), None));
        assert_eq!(
            run(json!(2), &[(joined("lost"), None)], Some(0), 1).0,
            ["lost"]
        );
    }

    #[test]
    fn faults_that_are_not_yet_due_count_towards_the_short_circuit() {
        let pool = [
            member("a", "True", 0),
            member("b", "Unknown", 0),
            member("c", "Unknown", 90),
        ];
        assert_eq!(
            run(json!("66%"), &pool, Some(0), 100),
            (vec![], None, "TooManyUnhealthy".to_owned())
        );
        assert_eq!(run(json!("67%"), &pool, Some(0), 100).0, ["b"]);
        assert_eq!(
            run(json!("many"), &pool, Some(0), 100),
            (vec![], None, "InvalidConfiguration".to_owned())
        );
    }

    #[test]
    fn time_without_a_control_plane_does_not_count() {
        let pool = [member("a", "Unknown", 0), (provisioned("b"), None)];
        assert_eq!(
            run(json!(2), &pool, None, 9000),
            (vec![], None, "ClusterUnreachable".to_owned())
        );
        let (replaced, again, _) = run(json!(2), &pool, Some(9000), 9001);
        assert_eq!((replaced.len(), again), (0, Some(9100)));
    }

    #[test]
    fn a_dead_host_counts_as_a_silent_node() {
        let mut pool = [member("a", "True", 0)];
        let mut conditions = Conditions::new(&[], None, at(50));
        conditions.set(
            condition::INFRASTRUCTURE_READY,
            false,
            HOST_FAILED,
            "killed",
        );
        pool[0].0.status.get_or_insert_default().conditions = conditions.into_vec();
        assert_eq!(run(json!(1), &pool, Some(0), 149).1, Some(150));
        assert_eq!(run(json!(1), &pool, Some(0), 150).0, ["a"]);
        assert!(run(json!(1), &pool, Some(100), 150).0.is_empty());
    }

    #[test]
    fn a_node_that_went_with_the_clusters_data_is_no_reason_to_replace_its_machine() {
        let mut pool = [(joined("a"), None), (joined("b"), None)];
        assert_eq!(
            run(json!(2), &pool, Some(0), 9000),
            (vec![], None, "AllNodesMissing".to_owned())
        );
        pool[0] = member("a", "True", 0);
        assert_eq!(run(json!(2), &pool, Some(0), 9000).0, ["b"]);
        (pool[1].0.annotations_mut()).insert(keys::JOINED_AFTER_BACKUP.to_owned(), "true".into());
        assert!(run(json!(2), &pool, Some(0), 9000).0.is_empty());
    }

    #[test]
    fn a_machine_can_be_exempted() {
        let mut pool = [member("a", "Unknown", 0)];
        pool[0]
            .0
            .annotations_mut()
            .insert(SKIP_REMEDIATION_ANNOTATION.to_owned(), String::new());
        assert!(run(json!(2), &pool, Some(0), 9000).0.is_empty());
    }
}
