//! Removes the machines of a pool whose NodePool was forced out without them.

use std::time::Duration;

use anyhow::{Result, bail};
use hostel_api::capi::{Machine, MachineDeployment, MachineSet};
use hostel_api::keys;
use hostel_reconcile::{Connection, Filter, Object, ObjectKey};
use tokio::time::Instant;

use crate::confirm::Confirmation;

const POLL: Duration = Duration::from_millis(500);

/// Returns whether there was anything to remove.
pub async fn destroy(
    management: &Connection,
    pool: &ObjectKey,
    confirmation: Confirmation,
    limit: Duration,
) -> Result<bool> {
    let mut began = None;
    loop {
        let (deployments, sets, machines) = tokio::try_join!(
            left_by::<MachineDeployment>(management, pool),
            left_by::<MachineSet>(management, pool),
            left_by::<Machine>(management, pool),
        )?;
        let count = machines.len();
        if deployments.len() + sets.len() + count == 0 {
            return Ok(began.is_some());
        }
        if began.is_none() {
            confirmation.ask(format_args!(
                "Pool {pool} is gone, and has left {count} machines. Drain and destroy them?"
            ))?;
        }
        if began.get_or_insert_with(Instant::now).elapsed() > limit {
            bail!("{count} machines of pool {pool} are left; run this again to go on waiting");
        }
        // From the top down, or the owners would replace what they lose.
        for deployment in &deployments {
            management.delete_guarded(deployment).await?;
        }
        for set in &sets {
            management.delete_guarded(set).await?;
        }
        for machine in machines.iter().filter(|_| sets.is_empty()) {
            management.delete(machine).await?;
        }
        tokio::time::sleep(POLL).await;
    }
}

async fn left_by<K: Object>(management: &Connection, pool: &ObjectKey) -> Result<Vec<K>> {
    let mut objects = management.list::<K>(Filter::default()).await?;
    objects.retain(|it| ObjectKey::annotated(it, keys::NODE_POOL).as_ref() == Some(pool));
    Ok(objects)
}
