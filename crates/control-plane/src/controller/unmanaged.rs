//! Notices when an etcd of the user's has lost a cluster's data. hostel cannot keep that etcd from
//! starting empty, but an API server on an empty one makes `kube-system` anew, with another UID.

use hostel_api::hosted_cluster::HostedCluster;
use hostel_reconcile::Connection;
use k8s_openapi::api::core::v1::Namespace;

use super::{Controller, inputs::Inputs, provision::Stop};

/// The entry of the keys that says which data they belong to.
const DATA_UID: &str = "kube-system-uid";

impl Controller {
    /// The inner error says that the data is lost.
    pub(super) async fn check_unmanaged_data(
        &self,
        cluster: &HostedCluster,
        guest: &Connection,
        inputs: &Inputs,
    ) -> Result<Result<(), String>, Stop> {
        let found = guest.get::<Namespace>("", "kube-system").await?;
        let found = found.and_then(|namespace| namespace.metadata.uid);
        match (inputs.keys.entries.get(DATA_UID), found) {
            (Some(known), found) if Some(known) != found.as_ref() => Ok(Err(
                "the unmanaged etcd no longer has this cluster's data; restore it with etcd's own tools"
                    .to_owned(),
            )),
            (None, Some(uid)) => {
                let mut keys = inputs.keys.clone();
                keys.entries.insert(DATA_UID.to_owned(), uid);
                self.update_keys(cluster, &inputs.secret, &keys).await?;
                Ok(Ok(()))
            }
            _ => Ok(Ok(())),
        }
    }
}
