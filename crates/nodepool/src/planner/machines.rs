//! Sums up a pool's Machines for its status.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;

use hostel_api::capi::{Machine, condition as machine_condition};
use hostel_api::conditions::{AS_EXPECTED, Conditions};
use hostel_api::hosted_cluster::HostedCluster;
use hostel_api::node_pool::{NodeVersion, NodesInfo};
use ipnet::IpNet;
use jiff::{SignedDuration, Timestamp};
use kube::ResourceExt;

use crate::capi::{RELEASE_VERSION, is_open_invitation};
use crate::condition::{ALL_MACHINES_READY, ALL_NODES_HEALTHY};
use crate::owner::annotation;

/// Enough to show the pattern, and few enough that a large pool's status is seldom rewritten.
const MACHINES_NAMED: usize = 5;
const MAX_NOTE: usize = 400;
const MAX_REASONS: usize = 1000;
/// How long a Machine may take to get Ready or to drain before it counts as stuck.
const GRACE_PERIOD: SignedDuration = SignedDuration::from_mins(10);

/// Names the Machines of which `note` has something to say; `None` if there are none.
pub(super) fn summary(
    machines: &[Arc<Machine>],
    note: impl Fn(&Machine) -> Option<String>,
) -> Option<String> {
    let mut noted = machines
        .iter()
        .filter_map(|machine| Some((machine, note(machine)?)));
    let mut parts: Vec<String> = (noted.by_ref().take(MACHINES_NAMED))
        .map(
            |(machine, note)| match &note[..note.floor_char_boundary(MAX_NOTE)] {
                "" => format!("Machine {}", machine.name_any()),
                note => format!("Machine {}: {note}", machine.name_any()),
            },
        )
        .collect();
    if noted.next().is_some() {
        parts.push("and more".to_owned());
    }
    (!parts.is_empty()).then(|| parts.join("; "))
}

/// Why a Machine's condition is not True, as a reason and a message.
fn lack<'a>(machine: &'a Machine, kind: &str, unreported: &'a str) -> Option<(&'a str, &'a str)> {
    match machine.condition(kind) {
        Some(it) if it.status == "True" => None,
        Some(it) if !it.reason.is_empty() => Some((&it.reason, &it.message)),
        _ => Some((unreported, "")),
    }
}

fn explain((reason, message): (&str, &str)) -> String {
    if message.is_empty() { reason } else { message }.to_owned()
}

const NO_INFRASTRUCTURE: &str = "WaitingForInfrastructure";

/// Why a Machine is not Ready.
pub(super) fn unreadiness(machine: &Machine) -> Option<String> {
    lack(machine, machine_condition::READY, NO_INFRASTRUCTURE).map(explain)
}

/// When the Machine counts as stuck if it is still doing what it does now.
fn deadline(machine: &Machine) -> Option<Timestamp> {
    if let Some(deleted) = &machine.metadata.deletion_timestamp {
        return deleted.0.checked_add(GRACE_PERIOD).ok();
    }
    if machine.is(machine_condition::READY) || is_open_invitation(machine) {
        return None;
    }
    let created = machine.creation_timestamp()?.0;
    if (machine.status.as_ref()).is_some_and(|it| it.phase.as_deref() == Some("Failed")) {
        return Some(created);
    }
    // A node that has joined may have been Ready until a moment ago.
    let ready = (machine.node_name()).and(machine.condition(machine_condition::READY));
    let since = ready.map_or(created, |it| it.last_transition_time.0);
    since.checked_add(GRACE_PERIOD).ok()
}

/// The Machine's own account, if it has failed or is overdue.
pub(super) fn why_stuck(machine: &Machine, now: Timestamp) -> Option<String> {
    deadline(machine).filter(|deadline| *deadline <= now)?;
    let deleting = (machine.metadata.deletion_timestamp.as_ref())
        .and(machine.condition(machine_condition::DELETING));
    let why = deleting.map(|it| it.message.clone());
    Some(why.or_else(|| unreadiness(machine)).unwrap_or_default())
}

/// When time alone will make another Machine count as stuck.
pub(super) fn next_stuck(machines: &[Arc<Machine>], now: Timestamp) -> Option<Timestamp> {
    let deadlines = machines.iter().filter_map(|it| deadline(it));
    deadlines.filter(|deadline| *deadline > now).min()
}

pub(super) fn report(machines: &[Arc<Machine>], emptied: bool, conditions: &mut Conditions) {
    for (kind, of_machine, unreported) in [
        (
            ALL_MACHINES_READY,
            machine_condition::READY,
            NO_INFRASTRUCTURE,
        ),
        (
            ALL_NODES_HEALTHY,
            machine_condition::NODE_HEALTHY,
            "WaitingForNodeRef",
        ),
    ] {
        let lacks = machines
            .iter()
            .filter_map(|machine| lack(machine, of_machine, unreported));
        let reasons: BTreeSet<&str> = lacks.map(|(reason, _)| reason).collect();
        match summary(machines, |machine| {
            lack(machine, of_machine, unreported).map(explain)
        }) {
            Some(message) => conditions.set(kind, false, &join(reasons), message),
            None if !machines.is_empty() => conditions.set(kind, true, AS_EXPECTED, ""),
            None if emptied => conditions.set(kind, false, AS_EXPECTED, "spec.replicas is 0"),
            None => conditions.set(kind, false, "NotFound", "there are no Machines"),
        }
    }
}

/// The API server refuses a reason of more than 1024 characters.
fn join(reasons: BTreeSet<&str>) -> String {
    let mut joined = Vec::new();
    let mut length = 0;
    for reason in reasons {
        length += reason.len() + 1;
        if length > MAX_REASONS {
            joined.push("ReasonsTruncated");
            break;
        }
        joined.push(reason);
    }
    joined.join(",")
}

/// Names the Machines that have no address outside the cluster's pod network.
pub(super) fn inside_pod_network(
    machines: &[Arc<Machine>],
    cluster: &HostedCluster,
) -> Option<String> {
    let pods: IpNet = cluster.spec.cluster_network().parse().ok()?;
    let link_local = |address: &IpAddr| match address {
        IpAddr::V4(address) => address.is_link_local(),
        IpAddr::V6(address) => address.is_unicast_link_local(),
    };
    summary(machines, |machine| {
        let addresses = machine
            .addresses()
            .iter()
            .filter_map(|it| it.address.parse().ok());
        let addresses: Vec<IpAddr> = addresses.filter(|address| !link_local(address)).collect();
        let first = addresses
            .first()
            .filter(|_| addresses.iter().all(|it| pods.contains(it)))?;
        Some(format!("{first} lies in the pod network {pods}"))
    })
}

pub(super) fn nodes_info(machines: &[Arc<Machine>]) -> Option<NodesInfo> {
    let mut versions = BTreeMap::<(&str, &str), NodeVersion>::new();
    for machine in machines {
        let Some(node) = machine.status.as_ref().and_then(|it| it.node_info.as_ref()) else {
            continue;
        };
        let kubelet = node.kubelet_version.as_str();
        let release = annotation(&machine.metadata, RELEASE_VERSION)
            .or(machine.spec.version.as_deref())
            .unwrap_or(kubelet);
        let entry = versions
            .entry((release, kubelet))
            .or_insert_with(|| NodeVersion {
                ocp_version: release.trim_start_matches('v').to_owned(),
                kubelet_version: kubelet.to_owned(),
                ..NodeVersion::default()
            });
        if machine.is(machine_condition::NODE_HEALTHY) {
            entry.ready_node_count += 1;
        } else {
            entry.unready_node_count += 1;
        }
    }
    // Nodes report their own versions, and must not be able to overflow the list.
    let plausible = |it: &NodeVersion| {
        [&it.ocp_version, &it.kubelet_version]
            .iter()
            .all(|text| (1..=64).contains(&text.len()))
    };
    let node_versions = Vec::from_iter(versions.into_values().filter(plausible).take(100));
    (!node_versions.is_empty()).then_some(NodesInfo { node_versions })
}
