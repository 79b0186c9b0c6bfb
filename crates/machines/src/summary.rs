//! What MachineSets and MachineDeployments both say about their Machines.

use hostel_api::capi::{Machine, condition};
use hostel_api::conditions::{Condition, Conditions};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::ResourceExt;
use kube::core::Selector;

use crate::objects::{flag, is_deleting};

/// Reason of `ScalingUp` while the API server refuses a Machine or a MachineSet.
pub const WRITE_REFUSED: &str = "WriteRefused";
const MACHINES_NAMED: usize = 3;

pub fn is_available(machine: &Machine) -> bool {
    machine.is(condition::AVAILABLE) && !is_deleting(machine)
}

pub fn is_ready(machine: &Machine) -> bool {
    machine.is(condition::READY) && !is_deleting(machine)
}

pub fn how_many(machines: &[&Machine], test: fn(&Machine) -> bool) -> usize {
    machines.iter().filter(|machine| test(machine)).count()
}

/// The selector as the scale subresource shows it.
pub fn selector_text(selector: &LabelSelector) -> Option<String> {
    let text = Selector::try_from(selector.clone()).ok()?.to_string();
    (!text.is_empty()).then_some(text)
}

/// Why the first few Machines that are not ready are not, or `None` if all are.
pub fn troubles<'a>(machines: impl IntoIterator<Item = &'a Machine>) -> Option<String> {
    let mut lines: Vec<_> = machines
        .into_iter()
        .filter(|machine| !is_ready(machine))
        .map(|machine| {
            let why = machine
                .condition(condition::READY)
                .map(|ready| ready.message.as_str());
            let why = why.filter(|why| !why.is_empty()).unwrap_or("no report yet");
            format!("Machine {}: {why}", machine.name_any())
        })
        .collect();
    lines.sort();
    let more = lines.len().saturating_sub(MACHINES_NAMED);
    lines.truncate(MACHINES_NAMED);
    lines.extend((more > 0).then(|| format!("and {more} more")));
    (!lines.is_empty()).then(|| lines.join("; "))
}

/// `message`, followed by what holds things up.
pub fn with_troubles<'a>(
    message: String,
    machines: impl IntoIterator<Item = &'a Machine>,
) -> String {
    match troubles(machines) {
        Some(troubles) => format!("{message}; {troubles}"),
        None => message,
    }
}

pub fn set_conditions(
    conditions: &mut Conditions,
    desired: usize,
    machines: &[&Machine],
    deleting: bool,
) {
    match troubles(machines.iter().copied()) {
        Some(why) => conditions.set(condition::MACHINES_READY, false, "NotReady", why),
        None => conditions.set(condition::MACHINES_READY, true, "Ready", ""),
    }
    let leaving = || {
        machines
            .iter()
            .copied()
            .filter(|machine| is_deleting(*machine))
    };
    let progress = |from| with_troubles(format!("from {from} to {desired} Machines"), leaving());
    let (all, staying) = (machines.len(), machines.len() - leaving().count());
    flag(
        conditions,
        condition::SCALING_UP,
        (staying < desired).then(|| progress(staying)),
    );
    flag(
        conditions,
        condition::SCALING_DOWN,
        (all > desired).then(|| progress(all)),
    );
    flag(
        conditions,
        condition::DELETING,
        deleting.then(|| progress(all)),
    );
}

/// Adds to a plan's conditions why the API server did not take one of its writes. `None` if that
/// was only the cache being behind.
pub fn note_refusal(planned: &mut [Condition], error: &hostel_reconcile::Error) -> Option<()> {
    let scaling_up = planned
        .iter_mut()
        .find(|planned| planned.type_ == condition::SCALING_UP);
    if let Some(scaling_up) = scaling_up {
        scaling_up.reason = WRITE_REFUSED.to_owned();
        scaling_up.message = crate::machine::node::bounded(&error.to_string()).to_owned();
    }
    (!error.is_conflict() && !error.is_not_found()).then_some(())
}
