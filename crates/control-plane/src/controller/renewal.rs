//! Renews the certificates of a cluster that is paused or blocked, without acting on its spec.

use hostel_api::hosted_cluster::HostedCluster;
use hostel_reconcile::{ObjectKey, plane_of};
use jiff::Timestamp;
use k8s_openapi::ByteString;

use super::{Controller, objects, provision::Stop};
use crate::{Plane, status};

impl Controller {
    pub(super) async fn renew_certificates(&self, cluster: &HostedCluster) -> Result<(), Stop> {
        // A cluster that was never published may be one that was refused another's namespace.
        if !status::is_published(cluster) {
            return Ok(());
        }
        let key = ObjectKey::of(cluster);
        let plane = Plane {
            name: plane_of(&key),
            cluster: key.clone(),
            ..Plane::default()
        };
        let (Some(live), stored) = self.stored_keys(cluster, &plane.name).await? else {
            return Ok(());
        };
        let keys = stored.renewed(self.certificate_lifetime, Timestamp::now())?;
        if keys != stored {
            self.update_keys(cluster, &live, &keys).await?;
        }
        self.runtime.renew(&plane, &keys).await?;

        if let Some(live) = (self.secrets).get(&key.namespace, &status::kubeconfig_name(cluster)) {
            let mut data = live.data.clone().unwrap_or_default();
            for (entry, old) in objects::texts(&live) {
                let new = keys.renewed_kubeconfig(&old, "admin");
                data.extend(new.map(|new| (entry, ByteString(new.into()))));
            }
            if Some(&data) != live.data.as_ref() {
                let patch = serde_json::json!({"data": data});
                self.management.patch_unchanged(&*live, patch).await?;
            }
        }
        Ok(())
    }
}
