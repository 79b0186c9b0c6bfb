//! Why a Machine's Node has not joined or is not Ready, beyond what the Node object says.

use std::time::Duration;

use hostel_api::capi::{Machine, condition};
use hostel_reconcile::node_problem::Reports;
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;

use super::node::{belongs_to, expected_name, readiness};
use crate::csr::Obstacles;
use crate::world::World;

/// A host that boots and has a network has joined or reported a problem by then.
const USUAL_BOOT: SignedDuration = SignedDuration::from_mins(5);
const SILENT: &str = "its host has reported nothing; check that it boots, that it reaches the Ignition \
                      server and the API server, and the pool's condition ValidGeneratedPayload";

/// The cause, and how long it is until silence will count as one.
pub fn find(
    world: &World,
    obstacles: &Obstacles,
    machine: &Machine,
    now: Timestamp,
) -> (Option<String>, Option<Duration>) {
    let namespace = machine.namespace().unwrap_or_default();
    let (Some(guest), Some(name)) = (
        world.guests.in_namespace(&namespace),
        expected_name(machine),
    ) else {
        return (None, None);
    };
    let reported = || Reports::of(&guest.connection).get(name);
    match guest.connection.cache::<Node>().get("", name) {
        Some(node) if !belongs_to(&node, machine) => {
            let cause = "a Node of that name has another provider ID; delete that Node";
            (Some(cause.to_owned()), None)
        }
        Some(node) if readiness(&node) == Some(true) => (None, None),
        Some(_) => (reported(), None),
        None => match obstacles.of(machine).or_else(reported) {
            Some(cause) => (Some(cause), None),
            None => silence(machine, now),
        },
    }
}

fn silence(machine: &Machine, now: Timestamp) -> (Option<String>, Option<Duration>) {
    let host = machine.condition(condition::INFRASTRUCTURE_READY);
    let Some(running) = host.filter(|host| host.status == "True") else {
        return (None, None);
    };
    let left = USUAL_BOOT - now.duration_since(running.last_transition_time.0);
    match Duration::try_from(left) {
        Ok(left) => (None, Some(left)),
        Err(_) => (Some(SILENT.to_owned()), None),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::{at, provisioned, set_condition};

    #[test]
    fn silence_counts_only_after_the_host_has_run_for_a_while() {
        let mut machine = provisioned("a");
        assert_eq!(silence(&machine, at(999)), (None, None));
        set_condition(&mut machine, condition::INFRASTRUCTURE_READY, true);
        let early = silence(&machine, at(240));
        assert_eq!(early, (None, Some(Duration::from_secs(60))));
        assert_eq!(silence(&machine, at(301)).0.as_deref(), Some(SILENT));
    }
}
