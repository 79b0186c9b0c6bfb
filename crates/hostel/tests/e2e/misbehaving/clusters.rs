//! HostedClusters whose API servers are the fakes.

use hostel_api::{capi::Machine, hosted_cluster::HostedCluster};
use hostel_packages::DEFAULT_VERSION;
use hostel_reconcile::{Connection, Object};
use k8s_openapi::api::core::v1::{Namespace, Secret};
use serde_json::{Value, json};

use super::fake::{Fake, Fault, HANGING_NODES, node_name};

/// In the order of [`Fault`]. Each misbehaves until it is dropped.
pub async fn one_of_each_fault(api: &Connection) -> [Fake; 6] {
    tokio::join!(
        cluster_with(api, Fault::Hangs, HANGING_NODES),
        cluster_with(api, Fault::Floods, 0),
        cluster_with(api, Fault::Flaps, 1),
        cluster_with(api, Fault::EndlessList, 0),
        cluster_with(api, Fault::EndlessEvent, 0),
        cluster_with(api, Fault::Garbles, 2),
    )
    .into()
}

async fn create<K: Object>(management: &Connection, object: Value, status: Option<Value>) {
    let object: K = serde_json::from_value(object).unwrap();
    let object = management.create(&object).await.unwrap();
    if let Some(status) = status {
        let patch = json!({"status": status});
        (management.patch_subresource(&object, "status", patch).await).unwrap();
    }
}

/// A cluster that is named after its fault. It is paused, so no control plane is started for it.
async fn cluster_with(management: &Connection, fault: Fault, machines: usize) -> Fake {
    let (fake, name) = (
        Fake::start(fault).await,
        format!("{fault:?}").to_lowercase(),
    );
    let plane = format!("clusters-{name}");
    create::<Namespace>(management, json!({"metadata": {"name": plane}}), None).await;
    for name in (0..machines).map(node_name) {
        let machine = json!({
            "metadata": {"namespace": plane, "name": name},
            "spec": {
                "clusterName": "fake", "bootstrap": {"dataSecretName": "none"}, "providerID": name,
                "infrastructureRef": {"apiGroup": "example.com", "kind": "Host", "name": name},
            },
        });
        create::<Machine>(
            management,
            machine,
            Some(json!({"nodeRef": {"name": name}})),
        )
        .await;
    }
    let kubeconfig = json!({
        "current-context": "c", "contexts": [{"name": "c", "context": {"cluster": "c"}}],
        "clusters": [{"name": "c", "cluster": {"server": fake.url}}],
    });
    let mut metadata = json!({"namespace": "clusters", "name": name});
    let secret =
        json!({"metadata": metadata, "stringData": {"kubeconfig": kubeconfig.to_string()}});
    create::<Secret>(management, secret, None).await;
    metadata["annotations"] = json!({"hostel.dev/watch-limit-mib": "1"});
    let spec = json!({"release": {"image": DEFAULT_VERSION}, "platform": {"type": "Local"}, "pausedUntil": "true"});
    let (cluster, status) = (
        json!({"metadata": metadata, "spec": spec}),
        json!({"kubeconfig": {"name": name}}),
    );
    create::<HostedCluster>(management, cluster, Some(status)).await;
    fake
}
