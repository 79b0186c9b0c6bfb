//! Real nodes are replaced, for a new configuration, a new release and a failure, under a workload.

use hostel_packages::DEFAULT_VERSION;
use hostel_testkit::eventually;
use serde_json::json;

use crate::harness::{Cluster, Host, OLDER_VERSION};
use crate::workload::{Workload, kubelet_versions, patch, upgrade};

const NODES: usize = 2;

#[test]
fn nodes_are_replaced_without_breaking_a_disruption_budget() {
    Host::with_root(async |host| {
        host.up(&format!(
            "--nodes {NODES} --kubernetes-version {OLDER_VERSION}"
        ))
        .await;
        let (management, guest) = (host.management().await, host.guest("demo").await);
        let original = guest.ready_nodes(NODES).await;
        assert_eq!(
            kubelet_versions(&guest).await,
            [format!("v{OLDER_VERSION}")]
        );
        let workload = Workload::start(&guest).await;

        let config = json!({
            "apiVersion": "machineconfiguration.openshift.io/v1", "kind": "MachineConfig",
            "metadata": {"name": "marker"},
            "spec": {"config": {"ignition": {"version": "3.2.0"}, "storage": {"files": [
                {"path": "/etc/marker", "mode": 420, "contents": {"source": "data:,replaced"}},
            ]}}},
        });
        let data = json!({"config": config.to_string()});
        management.apply(json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "marker"}, "data": data})).await;
        patch(
            &management,
            "nodepool demo",
            json!({"spec": {"config": [{"name": "marker"}]}}),
        )
        .await;
        let configured = replaced(&management, &guest, &original).await;
        guest
            .start_pod("reader", &configured[0], "exec sleep 3600")
            .await;
        assert_eq!(
            guest.exec("reader", "cat /host/etc/marker").await.ok(),
            "replaced"
        );

        upgrade(&management, &guest, "demo").await;
        let upgraded = replaced(&management, &guest, &configured).await;
        assert_eq!(
            kubelet_versions(&guest).await,
            [format!("v{DEFAULT_VERSION}")]
        );
        workload.kept_its_budget().await;

        let annotations = json!({"hypershift.openshift.io/machine-health-check-timeout": "5s"});
        let repair = json!({"metadata": {"annotations": annotations}, "spec": {"management": {"autoRepair": true}}});
        patch(&management, "nodepool demo", repair).await;
        host.kill(&format!("node.clusters-demo.{}", upgraded[0]))
            .await;
        assert!(
            replaced(&management, &guest, &upgraded[..1])
                .await
                .contains(&upgraded[1])
        );
        workload.all_serving().await;
    });
}

/// Waits until none of `old` is left, and returns the Nodes that there are then.
async fn replaced(management: &Cluster, guest: &Cluster, old: &[String]) -> Vec<String> {
    for left in (0..old.len()).rev() {
        eventually(&format!("at most {left} of {old:?} to be left"), || async {
            let machines = management.machines("demo").await;
            (machines
                .iter()
                .filter(|(name, _)| old.contains(name))
                .count()
                <= left)
                .then_some(())
        })
        .await;
    }
    let nodes = guest.ready_nodes(NODES).await;
    assert!(nodes.iter().all(|node| !old.contains(node)), "{nodes:?}");
    nodes
}
