//! A Machine's plan. A deleted one first has its Node dealt with, stage by stage.

use std::sync::Arc;

use hostel_api::capi::{Machine, condition};
use hostel_reconcile::{Event, Plan, Severity, Write, quote};
use jiff::Timestamp;

use super::FINALIZER;
use super::deletion::Stage;
use super::status::{self, HostReport, Observed};
use crate::objects::is_deleting;
use crate::world::hold;

/// What a deleted Machine needs done in its hosted cluster. Each call makes one attempt, and its error says what is left.
#[expect(async_fn_in_trait, reason = "the simulation's futures are not Send")]
pub trait NodeRemoval {
    async fn drain(&self, observed: &Observed<'_>) -> Result<(), String>;
    async fn detach_volumes(&self, observed: &Observed<'_>) -> Result<(), String>;
    async fn delete_node(&self, observed: &Observed<'_>) -> Result<(), String>;
}

/// What must be stored before anything else: the finalizer, and the provider ID.
pub fn prepare(machine: &Arc<Machine>, host: Option<&HostReport>) -> Option<Plan> {
    hold(machine, FINALIZER).or_else(|| match (host, &machine.spec.provider_id) {
        (Some(HostReport::Found(instance)), None) => {
            let id = Some(instance.provider_id.clone());
            Some(Plan::only(Write::edit(machine, |it| {
                it.spec.provider_id = id
            })))
        }
        _ => None,
    })
}

/// `machine` is that of `observed`.
pub async fn plan(
    machine: &Arc<Machine>,
    observed: &Observed<'_>,
    node: &impl NodeRemoval,
    now: impl Fn() -> Timestamp,
) -> Plan {
    if !is_deleting(&**machine) {
        let (status, due) = status::status(observed, None, now());
        let status = Write::status(machine, status);
        return Plan {
            status,
            due,
            ..Plan::default()
        };
    }
    let reached = Stage::reached(machine);
    let first = Stage::pending(reached.unwrap_or(Stage::Drain), observed, now());
    let Some((stage, waiting_for)) = advance(first, observed, node, &now).await else {
        return Plan::only(Write::finalizer(machine, FINALIZER, false));
    };
    let gave_up_draining = reached == Some(Stage::Drain) && first > Stage::Drain;
    let abandoned = (machine
        .condition(condition::DELETING)
        .filter(|_| gave_up_draining))
    .map(|last| {
        let message = format!("went on without finishing {}", last.message);
        Event::new(&**machine, Severity::Warning, "DrainAbandoned", message)
    });
    let (status, _) = status::status(observed, Some((stage, &waiting_for)), now());
    let status = Write::status(machine, status).map(|it| it.announcing(abandoned));
    Plan {
        status,
        ..Plan::default()
    }
}

/// Returns the stage that is not done, and what it waits for. `None` once all are.
async fn advance(
    mut stage: Stage,
    observed: &Observed<'_>,
    node: &impl NodeRemoval,
    now: impl Fn() -> Timestamp,
) -> Option<(Stage, String)> {
    let waiting_for = loop {
        let next = match stage {
            Stage::Drain => match node.drain(observed).await {
                Ok(()) => Stage::DetachVolumes,
                Err(left) => break format!("draining: {left}"),
            },
            Stage::DetachVolumes => match node.detach_volumes(observed).await {
                Ok(()) => Stage::DeleteHost,
                Err(left) => {
                    break format!("waiting for the Node's volumes to be detached: {left}");
                }
            },
            Stage::DeleteHost => match observed.host {
                Some(HostReport::Problem { message, .. }) => {
                    break format!("cannot remove the host: {message}");
                }
                _ => break "removing the host".to_owned(),
            },
            Stage::DeleteNode => {
                let why = node.delete_node(observed).await.err()?;
                break format!("cannot delete the Node: {}", quote(&why));
            }
        };
        stage = Stage::pending(next, observed, now());
    };
    Some((stage, waiting_for))
}
