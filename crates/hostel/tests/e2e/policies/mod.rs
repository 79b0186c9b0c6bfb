//! A fleet that looks after itself: sleep, backups and waves.

mod alerts;
mod backups;
pub mod sleep;
mod store;
mod waves;

use hostel_api::hosted_cluster::HostedCluster;
use hostel_testkit::eventually;
use serde_json::{Value, json};

use crate::harness::Cluster;

fn policy(spec: Value) -> Value {
    json!({"apiVersion": "hostel.dev/v1alpha1", "kind": "ClusterPolicy", "metadata": {"namespace": "clusters", "name": "fleet"}, "spec": spec})
}

/// Waits until `look` finds something in the HostedCluster.
async fn until<T>(
    management: &Cluster,
    name: &str,
    what: &str,
    look: impl Fn(&HostedCluster) -> Option<T>,
) -> T {
    eventually(&format!("{name}: {what}"), || async {
        look(&management.api.get("clusters", name).await.ok()??)
    })
    .await
}
