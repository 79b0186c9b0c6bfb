//! Real nodes are updated in place, for a new configuration and a new release, under a workload.

use hostel_api::{
    capi::Machine,
    keys,
    node_pool::NodePool,
    node_update::{NodeUpdate, State},
};
use hostel_nodepool::capi::RELEASE_VERSION;
use hostel_packages::DEFAULT_VERSION;
use hostel_reconcile::{Connection, Filter};
use hostel_testkit::eventually;
use k8s_openapi::api::core::v1::{Node, Secret};
use kube::{Config, ResourceExt, config::KubeConfigOptions};
use serde_json::{Value, json};

use crate::{
    harness::{Cluster, Host, OLDER_VERSION},
    workload::{Workload, kubelet_versions, upgrade},
};

const NODES: usize = 2;

#[test]
fn nodes_are_updated_in_place_without_breaking_a_disruption_budget() {
    Host::with_root(async |host| {
        host.up(&format!("--nodes 1 --kubernetes-version {OLDER_VERSION}"))
            .await;
        let (management, guest) = (host.management().await, host.guest("demo").await);
        // The node of pool `demo` is the neighbour, and takes no part in the workload.
        let neighbour = guest.ready_nodes(1).await.remove(0);
        let as_neighbour = connect_as(&guest, &neighbour).await;
        guest.kubectl(&format!("cordon {neighbour}")).await.ok();

        configure(&management, json!({"path": "/etc/before"}), "before=1").await;
        management.apply(json!({
            "apiVersion": "hypershift.openshift.io/v1beta1", "kind": "NodePool", "metadata": {"name": "kept"},
            "spec": {
                "clusterName": "demo", "replicas": NODES, "release": {"image": OLDER_VERSION.to_string()},
                "management": {"upgradeType": "InPlace"}, "platform": {"type": "Local"}, "config": [{"name": "kept"}],
            },
        }))
        .await;
        let mut nodes = guest.ready_nodes(NODES + 1).await;
        nodes.retain(|node| *node != neighbour);
        let machines = management.machines("demo").await;
        let original = updated(&guest, &nodes, "").await;
        let workload = Workload::start(&guest).await;

        // A directory is in this file's way, so the first node fails and the second is spared.
        configure(&management, json!({"path": "/opt"}), "before=1").await;
        condition(
            &management,
            "UpdatingConfig",
            "InplaceUpgradeFailed",
            "cannot write /opt",
        )
        .await;
        let states = [
            update_of(&guest, &nodes[0]).await.state,
            update_of(&guest, &nodes[1]).await.state,
        ];
        assert_eq!(states, [State::Degraded, State::Done]);
        let offer = guest
            .api
            .get::<Secret>(keys::SYSTEM_NAMESPACE, "update-kept")
            .await;
        assert!(offer.unwrap().is_some());
        let offer = as_neighbour
            .get::<Secret>(keys::SYSTEM_NAMESPACE, "update-kept")
            .await;
        assert_eq!(offer.unwrap_err().code, Some(403));

        configure(
            &management,
            json!({"path": "/etc/after", "contents": {"source": "data:,kept"}}),
            "after=1",
        )
        .await;
        let configured = updated(&guest, &nodes, &original).await;
        for node in &nodes {
            guest.start_pod(node, node, "exec sleep 3600").await;
            let script = "cat /host/etc/after && test ! -e /host/etc/before";
            assert_eq!(guest.exec(node, script).await.ok(), "kept");
            let command_line = guest.exec(node, "cat /host/proc/cmdline").await.ok();
            assert!(
                command_line.contains("after=1") && !command_line.contains("before=1"),
                "{command_line}"
            );
        }

        upgrade(&management, &guest, "kept").await;
        updated(&guest, &nodes, &configured).await;
        eventually("the pool to report the version", || async {
            let pool = management
                .api
                .get::<NodePool>("clusters", "kept")
                .await
                .ok()??;
            (pool.status?.version? == DEFAULT_VERSION.to_string()).then_some(())
        })
        .await;
        assert_eq!(
            kubelet_versions(&guest).await,
            [OLDER_VERSION, DEFAULT_VERSION].map(|v| format!("v{v}"))
        );
        for node in &nodes {
            let machine: Machine = management
                .api
                .get("clusters-demo", node)
                .await
                .unwrap()
                .unwrap();
            assert_eq!(
                machine.annotations()[RELEASE_VERSION],
                DEFAULT_VERSION.to_string()
            );
        }
        assert_eq!(management.machines("demo").await, machines);
        workload.kept_its_budget().await;
    });
}

async fn configure(management: &Cluster, file: Value, kernel_argument: &str) {
    // A local node cannot write the second file, and must boot and update all the same.
    let files = json!([file, {"path": "/usr/bin/not-the-nodes"}]);
    let config = json!({
        "apiVersion": "machineconfiguration.openshift.io/v1", "kind": "MachineConfig", "metadata": {"name": "kept"},
        "spec": {"kernelArguments": [kernel_argument], "config": {"ignition": {"version": "3.2.0"}, "storage": {"files": files}}},
    });
    let data = json!({"config": config.to_string()});
    management.apply(json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "kept"}, "data": data})).await;
}

async fn condition(management: &Cluster, kind: &str, reason: &str, words: &str) {
    eventually(&format!("{kind} to say {words:?}"), || async {
        let status = management
            .api
            .get::<NodePool>("clusters", "kept")
            .await
            .ok()??
            .status?;
        status
            .conditions
            .into_iter()
            .find(|it| it.type_ == kind && it.reason == reason && it.message.contains(words))
    })
    .await;
}

async fn update_of(guest: &Cluster, node: &str) -> NodeUpdate {
    let node = guest.api.get::<Node>("", node).await.ok().flatten();
    node.as_ref().map(NodeUpdate::of).unwrap_or_default()
}

/// Waits until all `nodes` have left revision `old` and take pods again. Returns the new revision.
async fn updated(guest: &Cluster, nodes: &[String], old: &str) -> String {
    let mut revisions = Vec::new();
    for node in nodes {
        let what = format!("{node} to be updated");
        let done = eventually(&what, || async {
            let update = update_of(guest, node).await;
            update
                .current
                .clone()
                .filter(|current| current != old && update.ready && !update.is_under_way())
        });
        revisions.push(done.await);
    }
    let cordoned = guest
        .api
        .list::<Node>(Filter::fields("spec.unschedulable=true"))
        .await
        .unwrap();
    assert!(
        cordoned
            .iter()
            .all(|node| !nodes.contains(&node.name_any()))
    );
    revisions.dedup();
    assert_eq!(revisions.len(), 1);
    revisions.remove(0)
}

/// A connection with the certificate of the kubelet of `node`.
async fn connect_as(guest: &Cluster, node: &str) -> Connection {
    guest
        .start_pod("credentials", node, "exec sleep 3600")
        .await;
    let script = "cat /host/var/lib/kubelet/pki/$(basename $(readlink /host/var/lib/kubelet/pki/kubelet-client-current.pem))";
    let pem = guest.kubeconfig.with_extension("node.pem");
    std::fs::write(&pem, guest.exec("credentials", script).await.ok()).unwrap();
    let kubeconfig = kube::config::Kubeconfig::read_from(&guest.kubeconfig).unwrap();
    let mut config = Config::from_custom_kubeconfig(kubeconfig, &KubeConfigOptions::default())
        .await
        .unwrap();
    config.proxy_url = None;
    config.auth_info =
        serde_json::from_value(json!({"client-certificate": pem, "client-key": pem})).unwrap();
    let connection = Connection::from_config(config).unwrap();
    assert!(connection.get::<Node>("", node).await.unwrap().is_some());
    connection
}
