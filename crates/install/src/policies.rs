//! The admission policies that refuse deletions which would cost a cluster its data or its nodes.
//!
//! Whoever installs hostel applies them. The operator has no right to, since a policy can refuse
//! any request in the cluster.

use anyhow::Result;
use hostel_reconcile::Connection;

use super::{live::Installation, parts};

/// For the local management plane, where nothing else is installed.
pub async fn apply(management: &Connection) -> Result<()> {
    let installation = Installation {
        say: drop,
        cluster: management.clone(),
        namespace: String::new(),
        deployment: None,
    };
    for part in parts::policies(true)? {
        installation.apply(&part, None).await?;
    }
    Ok(())
}
