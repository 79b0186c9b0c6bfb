//! Carries out a plan.

use hostel_api::node_pool::NodePool;
use hostel_reconcile::{Connection, Object, merge_patch};
use jiff::Timestamp;
use serde_json::{json, to_value};

use super::{Error, events, metrics};
use crate::planner::{self, Plan};
use crate::write::{Change, Write, Writes};

pub(super) async fn plan(
    management: &Connection,
    pool: &NodePool,
    plan: Plan,
) -> Result<(), Error> {
    let mut pool = pool.clone();
    if plan.metadata != pool.metadata
        && let Some(patch) = merge_patch(&to_value(&pool.metadata)?, &to_value(&plan.metadata)?)
    {
        match management
            .patch_unchanged(&pool, json!({"metadata": patch}))
            .await
        {
            Ok(patched) => pool = patched,
            Err(error) if error.is_not_found() => return Ok(()),
            Err(error) => return Err(error.into()),
        }
    }
    let ordered = in_order(management, plan.ordered).await;
    let outcome = ordered.and(each(management, plan.independent).await);
    let status = match &outcome {
        Ok(()) => plan.status,
        // Something moved between reading and writing. The next pass will see it.
        Err(Error::Request(error)) if error.is_conflict() && error.verb != "create" => {
            return outcome;
        }
        // The plan's status would claim what did not happen.
        Err(error) => planner::failed(&pool, Timestamp::now(), &error.to_string()),
    };
    let before = pool.status.clone().unwrap_or_default();
    if status != before {
        match management.patch_status(&pool, &status).await {
            Err(error) if error.is_not_found() => return Ok(()),
            written => written?,
        };
        events::announce(management, &pool, &before, &status);
        metrics::observe_transitions(&before, &status);
    }
    outcome
}

async fn in_order(management: &Connection, writes: Writes) -> Result<(), Error> {
    for write in writes.0 {
        one(management, write).await?;
    }
    Ok(())
}

/// Goes on past failures, and returns the first.
pub(super) async fn each(management: &Connection, writes: Writes) -> Result<(), Error> {
    let mut outcome = Ok(());
    for write in writes.0 {
        outcome = outcome.and(one(management, write).await);
    }
    outcome
}

async fn one(management: &Connection, write: Write) -> Result<(), Error> {
    tracing::debug!("{write}");
    match write {
        Write::Secret(it) => {
            // A rotation from a stale reading would overwrite a credential that is in use.
            let rotates = matches!(&it, Change::Update { live, wanted } if crate::tokens::rotated(live, wanted));
            change(management, it, true).await?;
            if rotates {
                metrics::count_rotation();
            }
            Ok(())
        }
        Write::ConfigMap(it) => change(management, it, false).await,
        Write::LocalMachineTemplate(it) => change(management, it, false).await,
        Write::AWSMachineTemplate(it) => change(management, it, false).await,
        // A patch that arrives late, as from a leader that froze, would roll the pool back.
        Write::MachineDeployment(it) => change(management, it, true).await,
        Write::MachineSet(it) => change(management, it, true).await,
        Write::MachineHealthCheck(it) => change(management, it, false).await,
        Write::Machine(it) => change(management, it, false).await,
    }
}

/// An update sends only the fields that differ, so it cannot undo what an autoscaler just did.
async fn change<K: Object>(
    management: &Connection,
    change: Change<K>,
    only_if_unchanged: bool,
) -> Result<(), Error> {
    match change {
        Change::Create(object) => drop(management.create(&*object).await?),
        Change::Delete(object) => management.delete(&*object).await?,
        Change::Update { live, wanted } => {
            let Some(patch) = merge_patch(&to_value(&live)?, &to_value(&wanted)?) else {
                return Ok(());
            };
            let patched = match only_if_unchanged {
                true => management.patch_unchanged(&*live, patch).await,
                false => management.patch(&*live, patch).await,
            };
            patched?;
        }
    }
    Ok(())
}
