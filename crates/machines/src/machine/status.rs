//! Turns what is known about a Machine's host and Node into its status.

use hostel_api::capi::{Machine, MachineInitialization, MachineStatus, NodeRef, condition};
use hostel_api::conditions::{Conditions, whole_seconds};
use hostel_api::reported::node_condition;
use hostel_reconcile::quote;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Node;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::ResourceExt;

use super::deletion::Stage;
use super::node::{NodeObservation, expected_name, readiness, system_info};
use crate::objects::{after, flag, flag_paused, is_paused};
use crate::provider::{Instance, InstanceState};
use crate::unsupported;

/// The reason of `InfrastructureReady=False` for a host that has stopped for good.
pub const HOST_FAILED: &str = "Failed";
const PRESSURES: [&str; 3] = ["MemoryPressure", "DiskPressure", "PIDPressure"];

/// The outcome of the latest attempt to make or remove a Machine's host.
#[derive(Clone, Debug, PartialEq)]
pub enum HostReport {
    NoUserData(String),
    Problem {
        reason: &'static str,
        message: String,
    },
    Found(Instance),
    Removing,
    Gone,
}

impl HostReport {
    pub fn has_failed(&self) -> bool {
        matches!(
            self,
            Self::Found(Instance {
                state: InstanceState::Failed(_),
                ..
            })
        )
    }
}

pub struct Observed<'a> {
    pub machine: &'a Machine,
    /// `None` until the provider has answered in this run of the operator.
    pub host: Option<&'a HostReport>,
    pub node: NodeObservation<'a>,
    /// Why the Node has not joined or is not Ready, where more is known than it says itself.
    pub cause: Option<&'a str>,
    pub superseded: bool,
    /// The HostedCluster is gone or being deleted, so no workload is left to protect.
    pub cluster_is_going: bool,
}

pub fn is_provisioned(machine: &Machine) -> bool {
    machine.spec.provider_id.is_some()
}

/// The new status, and when it will change by itself. `deleting` is the stage and what it waits for.
pub fn status(
    observed: &Observed,
    deleting: Option<(Stage, &str)>,
    now: Timestamp,
) -> (MachineStatus, Option<Timestamp>) {
    let machine = observed.machine;
    let mut status = machine.status.clone().unwrap_or_default();
    let mut conditions = Conditions::new(&status.conditions, machine.metadata.generation, now);
    if deleting.is_none() {
        describe_host(observed, &mut status, &mut conditions);
    }
    describe_node(observed, &mut status, &mut conditions);
    flag_paused(&mut conditions, is_paused(machine));
    unsupported::report(
        &mut conditions,
        &[unsupported::in_machine("spec", &machine.spec)],
    );
    if observed.superseded {
        conditions.set(
            condition::UP_TO_DATE,
            false,
            "NotUpToDate",
            "its template has been superseded",
        );
    } else {
        conditions.set(condition::UP_TO_DATE, true, "UpToDate", "");
    }

    match deleting {
        Some((stage, message)) => {
            conditions.set(condition::DELETING, true, stage.reason(), message);
            conditions.set(
                condition::READY,
                false,
                "Deleting",
                format!("being deleted: {message}"),
            );
            record_start(stage, &mut status, now);
        }
        None => {
            flag(&mut conditions, condition::DELETING, None::<&str>);
            summarize_readiness(&mut conditions);
        }
    }
    let changes_at = describe_availability(machine, &mut conditions, now);

    let infrastructure = conditions.get(condition::INFRASTRUCTURE_READY);
    let phase = match infrastructure.map(|condition| condition.reason.as_str()) {
        _ if deleting.is_some() => "Deleting",
        Some(HOST_FAILED | "InvalidConfiguration") => "Failed",
        _ if status.node_ref.is_some() => "Running",
        Some("Ready") => "Provisioned",
        Some("WaitingForBootstrapData") | None => "Pending",
        Some(_) => "Provisioning",
    };
    status.phase = Some(phase.to_owned());
    status.conditions = conditions.into_vec();
    status.observed_generation = machine.metadata.generation;
    (status, changes_at)
}

fn describe_host(observed: &Observed, status: &mut MachineStatus, conditions: &mut Conditions) {
    const HOST: &str = condition::INFRASTRUCTURE_READY;
    match observed.host {
        Some(HostReport::NoUserData(why)) => {
            conditions.set(
                condition::BOOTSTRAP_CONFIG_READY,
                false,
                "DataSecretNotFound",
                why,
            );
            conditions.set(HOST, false, "WaitingForBootstrapData", why);
        }
        Some(HostReport::Problem { reason, message }) => {
            // A provider that cannot answer says nothing against a host that was running.
            let was_ready = observed.machine.is(HOST);
            conditions.set(
                HOST,
                was_ready,
                if was_ready { "NotConfirmed" } else { reason },
                message,
            );
        }
        Some(HostReport::Found(instance)) => {
            conditions.set(
                condition::BOOTSTRAP_CONFIG_READY,
                true,
                "DataSecretProvided",
                "",
            );
            match &instance.state {
                InstanceState::Running => conditions.set(HOST, true, "Ready", ""),
                InstanceState::Starting(why) => conditions.set(HOST, false, "Starting", why),
                InstanceState::Failed(why) => conditions.set(HOST, false, HOST_FAILED, why),
            }
            status.addresses = instance.all_addresses();
            status.initialization = Some(MachineInitialization {
                bootstrap_data_secret_created: Some(true),
                infrastructure_provisioned: Some(true),
            });
        }
        Some(HostReport::Removing | HostReport::Gone) | None => {
            if conditions.get(HOST).is_none() {
                conditions.set(HOST, false, "Provisioning", "waiting for the provider");
            }
        }
    }
}

fn describe_node(observed: &Observed, status: &mut MachineStatus, conditions: &mut Conditions) {
    let name = expected_name(observed.machine).unwrap_or_default();
    let (state, reason, message) = match observed.node {
        NodeObservation::Present(node) => {
            status.node_ref = Some(NodeRef {
                name: node.name_any(),
            });
            status.node_info = system_info(node);
            return describe_present(node, observed.cause, conditions);
        }
        _ if name.is_empty() => (
            Some(false),
            "NodeDoesNotExist",
            "waiting for a host".to_owned(),
        ),
        _ if status.node_ref.is_none() => (
            Some(false),
            "NodeDoesNotExist",
            match observed.cause {
                Some(cause) => format!("Node {name} has not joined: {cause}"),
                None => format!("waiting for Node {name} to join"),
            },
        ),
        NodeObservation::Absent => (
            Some(false),
            condition::NODE_DELETED,
            format!("Node {name} has been deleted"),
        ),
        NodeObservation::Awaited if conditions.get(condition::NODE_HEALTHY).is_some() => return,
        NodeObservation::Awaited | NodeObservation::Unreachable => (
            None,
            "ConnectionDown",
            "the cluster cannot be reached".to_owned(),
        ),
    };
    conditions.set(condition::NODE_READY, state, reason, &message);
    conditions.set(condition::NODE_HEALTHY, state, reason, &message);
}

fn describe_present(node: &Node, cause: Option<&str>, conditions: &mut Conditions) {
    let name = node.name_any();
    if readiness(node) != Some(true) {
        let why = node_condition(node, "Ready").and_then(|ready| ready.message.as_deref());
        let why = quote(why.unwrap_or("no report yet"));
        // The cause comes first, since a pool quotes only the start.
        let message = match cause {
            Some(cause) => format!("Node {name} is not ready: {cause}; {why}"),
            None => format!("Node {name} is not ready: {why}"),
        };
        conditions.set(
            condition::NODE_READY,
            readiness(node),
            "NodeNotReady",
            &message,
        );
        conditions.set(
            condition::NODE_HEALTHY,
            readiness(node),
            "NodeNotHealthy",
            &message,
        );
        return;
    }
    conditions.set(condition::NODE_READY, true, "NodeReady", "");
    let present =
        |kind: &&str| node_condition(node, kind).is_some_and(|found| found.status == "True");
    match PRESSURES.into_iter().find(present) {
        Some(pressure) => {
            let message = format!("Node {name} reports {pressure}");
            conditions.set(condition::NODE_HEALTHY, false, "NodeNotHealthy", message);
        }
        None => conditions.set(condition::NODE_HEALTHY, true, "NodeHealthy", ""),
    }
}

fn summarize_readiness(conditions: &mut Conditions) {
    let obstacle = [condition::INFRASTRUCTURE_READY, condition::NODE_HEALTHY]
        .into_iter()
        .filter_map(|kind| conditions.get(kind).cloned())
        .find(|condition| condition.status != "True");
    match obstacle {
        None => conditions.set(condition::READY, true, "Ready", ""),
        Some(cause) if cause.status == "False" => {
            conditions.set(condition::READY, false, "NotReady", cause.message);
        }
        Some(cause) => conditions.set(condition::READY, None, "ReadyUnknown", cause.message),
    }
}

fn describe_availability(
    machine: &Machine,
    conditions: &mut Conditions,
    now: Timestamp,
) -> Option<Timestamp> {
    let ready = conditions
        .get(condition::READY)
        .filter(|ready| ready.status == "True");
    let wait = machine.spec.min_ready_seconds.unwrap_or(0);
    let available_at = ready.map(|ready| after(ready.last_transition_time.0, wait));
    match available_at {
        None => conditions.set(condition::AVAILABLE, false, "NotReady", ""),
        Some(at) if wait > 0 && now < at => {
            conditions.set(condition::AVAILABLE, false, "WaitingForMinReadySeconds", "");
            return Some(at);
        }
        Some(_) => conditions.set(condition::AVAILABLE, true, "Available", ""),
    }
    None
}

fn record_start(stage: Stage, status: &mut MachineStatus, now: Timestamp) {
    let start = match stage {
        Stage::Drain => {
            &mut status
                .deletion
                .get_or_insert_default()
                .node_drain_start_time
        }
        Stage::DetachVolumes => {
            &mut status
                .deletion
                .get_or_insert_default()
                .wait_for_node_volume_detach_start_time
        }
        Stage::DeleteHost | Stage::DeleteNode => return,
    };
    start.get_or_insert(Time(whole_seconds(now)));
}

#[cfg(test)]
mod tests {
    use hostel_api::capi::AddressType;
    use hostel_api::capi::MachineAddress;

    use super::*;
    use crate::fixtures::{at, node, provisioned};
    use crate::machine::node::belongs_to;

    fn running() -> HostReport {
        HostReport::Found(Instance {
            provider_id: "test://a".to_owned(),
            node_name: "a".to_owned(),
            addresses: vec![MachineAddress::new(AddressType::InternalIP, "192.0.2.7")],
            state: InstanceState::Running,
        })
    }

    fn pass(
        machine: &Machine,
        host: Option<&HostReport>,
        node: NodeObservation,
        now: i64,
    ) -> (Machine, Option<Timestamp>) {
        let observed = Observed {
            machine,
            host,
            node,
            cause: None,
            superseded: false,
            cluster_is_going: false,
        };
        let (status, changes_at) = status(&observed, None, at(now));
        (
            Machine {
                status: Some(status),
                ..machine.clone()
            },
            changes_at,
        )
    }

    fn ready() -> Machine {
        pass(
            &provisioned("a"),
            Some(&running()),
            NodeObservation::Present(&node("a", "True", 0)),
            10,
        )
        .0
    }

    #[test]
    fn neither_a_second_pass_nor_a_restart_changes_the_status() {
        let machine = ready();
        assert!(machine.is(condition::AVAILABLE) && machine.node_name() == Some("a"));
        assert_eq!(
            pass(
                &machine,
                Some(&running()),
                NodeObservation::Present(&node("a", "True", 0)),
                99
            )
            .0,
            machine
        );
        assert_eq!(
            pass(&machine, None, NodeObservation::Awaited, 99).0,
            machine
        );
    }

    #[test]
    fn a_silent_cluster_makes_readiness_unknown_and_a_silent_provider_does_not() {
        let (machine, _) = pass(&ready(), Some(&running()), NodeObservation::Unreachable, 99);
        assert_eq!(
            machine.condition(condition::READY).unwrap().status,
            "Unknown"
        );
        let throttled = HostReport::Problem {
            reason: "ProviderError",
            message: "slow down".to_owned(),
        };
        let (machine, _) = pass(
            &ready(),
            Some(&throttled),
            NodeObservation::Present(&node("a", "True", 0)),
            99,
        );
        assert!(machine.is(condition::READY));
        assert_eq!(
            machine
                .condition(condition::INFRASTRUCTURE_READY)
                .unwrap()
                .message,
            "slow down"
        );
    }

    #[test]
    fn availability_waits_for_min_ready_seconds() {
        let mut machine = ready();
        machine.spec.min_ready_seconds = Some(60);
        let node = node("a", "True", 0);
        let (early, changes_at) = pass(&machine, None, NodeObservation::Present(&node), 69);
        assert_eq!(
            (early.is(condition::AVAILABLE), changes_at),
            (false, Some(at(70)))
        );
        assert!(
            pass(&early, None, NodeObservation::Present(&node), 70)
                .0
                .is(condition::AVAILABLE)
        );
    }

    #[test]
    fn a_node_needs_both_the_name_and_the_provider_id() {
        let (own, other) = (node("a", "True", 0), node("b", "True", 0));
        assert!(belongs_to(&own, &provisioned("a")));
        assert!(!belongs_to(
            &Node {
                spec: own.spec.clone(),
                ..other.clone()
            },
            &provisioned("a")
        ));
        assert!(!belongs_to(
            &Node {
                spec: other.spec,
                ..own
            },
            &provisioned("a")
        ));
    }
}
