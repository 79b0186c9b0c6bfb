//! Which of a drained Node's volumes are still to be detached.

use std::collections::BTreeSet;

use hostel_reconcile::{Connection, ObjectKey, describe, drain};
use k8s_openapi::api::core::v1::{Node, PersistentVolume, PersistentVolumeClaim, Pod};
use kube::ResourceExt;

use super::deletion::SKIP_DETACH_ANNOTATION;

/// Fails with what is left. A volume of a pod that stays on the Node, such as a DaemonSet's, comes
/// off only with the host, so it is not waited for.
pub async fn are_detached(cluster: &Connection, node: &Node) -> Result<(), String> {
    let attached = (node.status.iter()).flat_map(|status| status.volumes_attached.iter().flatten());
    let mut left: BTreeSet<&str> = attached.map(|volume| volume.name.as_str()).collect();
    let mut claims = BTreeSet::new();
    drain::each_unfinished_pod(cluster.client(), &node.name_any(), |pod| {
        if pod.metadata.deletion_timestamp.is_none() {
            claims.extend(claims_of(&pod));
        }
    })
    .await
    .map_err(|error| describe(&error))?;
    for claim in &claims {
        let name = attachment_of(cluster, claim).await;
        if let Some(name) = name.map_err(|error| error.to_string())? {
            left.remove(name.as_str());
        }
    }
    let Some(first) = left.first() else {
        return Ok(());
    };
    Err(format!(
        "{} attached, the first being {first:.100}; the Machine's annotation {SKIP_DETACH_ANNOTATION} ends the wait",
        left.len()
    ))
}

fn claims_of(pod: &Pod) -> impl Iterator<Item = ObjectKey> {
    let volumes = (pod.spec.iter()).flat_map(|spec| spec.volumes.iter().flatten());
    volumes.filter_map(|volume| {
        let name = match (&volume.persistent_volume_claim, &volume.ephemeral) {
            (Some(claim), _) => claim.claim_name.clone(),
            (None, Some(_)) => format!("{}-{}", pod.name_any(), volume.name),
            (None, None) => return None,
        };
        Some(ObjectKey::new(pod.namespace()?, name))
    })
}

/// The name under which a Node's status lists the CSI volume that `claim` is bound to.
async fn attachment_of(
    cluster: &Connection,
    claim: &ObjectKey,
) -> hostel_reconcile::Result<Option<String>> {
    let claim: Option<PersistentVolumeClaim> = cluster.get(&claim.namespace, &claim.name).await?;
    let Some(volume) = claim.and_then(|claim| claim.spec?.volume_name) else {
        return Ok(None);
    };
    let volume: Option<PersistentVolume> = cluster.get("", &volume).await?;
    let csi = volume.and_then(|volume| volume.spec?.csi);
    Ok(csi.map(|csi| format!("kubernetes.io/csi/{}^{}", csi.driver, csi.volume_handle)))
}
