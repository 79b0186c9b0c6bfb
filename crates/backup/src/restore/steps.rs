//! Decides what a restore does, from what is left of the cluster.

use anyhow::{Result, ensure};
use hostel_api::{
    hosted_cluster::{HostedCluster, recovery::RESTORING},
    pause::Pause,
    version::KubeVersion,
};
use hostel_control_plane::{Keys, StoredData, store::archive::Backup};
use hostel_reconcile::ObjectKey;
use jiff::Timestamp;
use kube::ResourceExt;

use crate::contents::{Contents, Item};

/// What is left of the cluster.
pub(super) struct Remains {
    pub cluster: Option<HostedCluster>,
    /// Empty if the Secret is gone.
    pub keys: Keys,
    pub data: Option<StoredData>,
    /// The backup's Secrets and ConfigMaps that the cluster refers to and that are gone.
    pub missing_inputs: Vec<Item>,
}

/// Missing keys and inputs are put back in any case.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Steps {
    /// Make the pools and Machines again, and the HostedCluster unless it was applied anew.
    pub create: bool,
    /// Fill an empty etcd from the backup. Otherwise it keeps its data.
    pub load: bool,
}

/// Refuses whatever would lose data that the user has not given up.
pub(super) fn steps(
    remains: &Remains,
    backup: &Backup,
    contents: &Contents,
    replace: bool,
) -> Result<Steps> {
    let Remains {
        cluster: live,
        keys,
        data,
        missing_inputs,
    } = remains;
    let backed_up: HostedCluster = contents.cluster.parse()?;
    let key = ObjectKey::of(&backed_up);
    let id = live.as_ref().and_then(|it| it.spec.cluster_id.as_ref());
    let is_same = keys.are_of_same_cluster(&contents.keys).unwrap_or_else(|| {
        id.is_none_or(|id| Some(id) == backed_up.spec.cluster_id.as_ref())
            && (data.as_ref()).is_none_or(|data| data.may_belong_to(&contents.keys))
    });
    ensure!(
        is_same,
        "cluster {key}, or what is left of it, is not the one that was backed up, only a namesake; destroy it first"
    );
    if let Some(credential) = keys.rotated_since(&contents.keys) {
        anyhow::bail!(
            "cluster {key} has lost a key that this backup lacks, because of `hostel rotate {credential}`; \
        use a backup from after that, or destroy the cluster first"
        );
    }
    let (restore, lacks_keys) = (keys.restore(), !keys.missing().is_empty());
    let status = live.as_ref().and_then(|it| it.status.as_ref());
    // One that was applied anew over the data has no keys, and so has never run.
    let create = live.is_none() || lacks_keys && status.is_none_or(|it| it.kubeconfig.is_none());
    let load = replace || restore.loading || create && data.is_none();
    let Some(live) = live else {
        return Ok(Steps { create, load });
    };
    ensure!(
        !Pause::of(live.spec.paused_until.as_deref(), Timestamp::now()).is_active(),
        "cluster {key} is paused; remove its spec.pausedUntil first"
    );
    let running = status.and_then(|it| it.version.as_ref());
    if let Some(running) = running.and_then(|it| it.desired.version.parse::<KubeVersion>().ok()) {
        let saved: KubeVersion = backup.manifest.kubernetes_version.parse()?;
        ensure!(
            !load || (saved.minor..=saved.minor + 1).contains(&running.minor),
            "cluster {key} runs {running}, which cannot take the data of {saved}; destroy it first"
        );
    }
    let begun = [
        restore.unfinished.as_ref(),
        live.annotations().get(RESTORING),
    ];
    let has_work =
        lacks_keys || !missing_inputs.is_empty() || begun.contains(&Some(&backup.checksum));
    ensure!(
        load || data.is_some() && live.data_loss().is_none(),
        "cluster {key} has lost its data; add --replace to load the backup's, which is from {}",
        backup.manifest.created
    );
    ensure!(
        load || has_work,
        "cluster {key} exists, and lacks no key, Secret or ConfigMap of the backup. To roll its data back, \
         add --replace to discard all that it stored since {}",
        backup.manifest.created
    );
    Ok(Steps { create, load })
}
