//! Refuses to destroy what is protected. The API server would refuse too, but only after a command's earlier steps.

use anyhow::{Result, ensure};
use hostel_api::deletion::{PROTECTED, is_protected};
use hostel_api::{hosted_cluster::HostedCluster, node_pool::NodePool};
use hostel_reconcile::{Connection, Filter, Object, ObjectKey, OfCluster};

pub fn check<K: Object>(object: &K) -> Result<()> {
    let (kind, key) = (K::kind(&()), ObjectKey::of(object));
    ensure!(
        !is_protected(object),
        "{kind} {key} is protected, so nothing was removed; to delete it, first run `kubectl -n {} annotate {} {} {PROTECTED}-`",
        key.namespace,
        kind.to_lowercase(),
        key.name
    );
    Ok(())
}

/// A cluster takes its pools with it, so a protected pool protects its cluster.
pub async fn check_cluster(management: &Connection, key: &ObjectKey) -> Result<()> {
    let cluster = management.get::<HostedCluster>(&key.namespace, &key.name);
    cluster.await?.iter().try_for_each(check)?;
    let pools = management.list::<NodePool>(Filter::namespace(&key.namespace));
    (pools.await?.iter())
        .filter(|pool| pool.cluster() == *key)
        .try_for_each(check)
}
