//! Fills the empty etcd that the controller starts for a restore.

use std::{fs::File, io};

use anyhow::{Result, anyhow, ensure};
use hostel_control_plane::Keys;
use hostel_reconcile::{Filter, ObjectKey};
use k8s_openapi::api::core::v1::Pod;
use tokio::sync::mpsc;

use super::Restore;

impl Restore<'_> {
    pub(super) async fn load(&self, keys: &Keys, first_revision: i64, file: File) -> Result<()> {
        // So that a later Available=True is known to be about the restored data.
        self.await_availability(false).await?;
        let etcd = self
            .wait("an empty etcd", async || {
                // The controller renews the client's certificate if the backup's has expired.
                let renewed = self.plane.keys().await?;
                let obstacle = match self.plane.etcd(renewed.as_ref().unwrap_or(keys)).await {
                    Ok((etcd, revision, _)) if revision == first_revision => return Ok(etcd),
                    Ok(_) => anyhow!("it still has the old data"),
                    Err(error) => error,
                };
                self.old_pods_have_ended().await?;
                Err(obstacle)
            })
            .await?;

        self.mark_later_machines().await?;
        (self.say)(format!("  loading {} keys", self.backup.records));
        let (pages, mut arrivals) = mpsc::channel(1);
        let identities = self.identities.clone();
        let reader = tokio::task::spawn_blocking(move || {
            identities.read_archive(&file, |page| {
                (pages.blocking_send(page)).map_err(|_| io::ErrorKind::BrokenPipe.into())
            })
        });
        let mut loader = etcd.loader();
        while let Some(page) = arrivals.recv().await {
            loader.write(page).await?;
        }
        ensure!(
            reader.await??.checksum == self.backup.checksum,
            "the file changed while it was read"
        );

        let release = |keys: &mut Keys| {
            ensure!(
                keys.restore().first_revision == Some(first_revision),
                "another restore of this cluster has begun"
            );
            keys.finish_loading();
            Ok(())
        };
        self.plane.edit_keys(release).await.map(drop)
    }

    /// The controller starts no new etcd before, and a pod on a dead node never ends.
    async fn old_pods_have_ended(&self) -> Result<()> {
        let pods = Filter::namespace(&self.plane.namespace);
        for pod in self.plane.management.list::<Pod>(pods).await? {
            ensure!(
                pod.metadata.deletion_timestamp.is_none(),
                "pod {} has not ended; if its node is dead, delete that Node and the claims bound to it",
                ObjectKey::of(&pod)
            );
        }
        Ok(())
    }
}
