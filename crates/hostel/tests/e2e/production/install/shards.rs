//! `hostel install --shards`.

use hostel_api::hosted_cluster::HostedCluster;
use k8s_openapi::api::{apps::v1::Deployment, coordination::v1::Lease};

use super::{NAMESPACE, OPERATOR, bench::Bench, changes, replicas::Replica};

const EAST: &str = "hostel-operator-east";
const CLUSTER: &str = "
apiVersion: hypershift.openshift.io/v1beta1
kind: HostedCluster
metadata: {name: eastern, labels: {hostel.dev/shard: east}}
spec: {release: {image: 1.34.3}, platform: {type: None}}";

/// Leaves the shard `west` installed.
pub async fn come_run_and_go(bench: &Bench) {
    let install = "install -o json --no-wait --shards";
    let twice = bench.hostel(&format!("{install} east,east")).await;
    twice.failed_with("twice");
    let added = changes(&bench.hostel(&format!("{install} east,west")).await.json());
    let position = |change: &str| added.iter().position(|it| it == change).expect(change);
    assert!(
        position(&format!("updated Deployment hostel/{OPERATOR}"))
            < position(&format!("created Deployment hostel/{EAST}"))
    );
    let args = bench.pod_spec(NAMESPACE).await.containers.remove(0).args;
    let rest = "--cluster-selector=hostel.dev/shard notin (east,west)".to_owned();
    assert!(args.unwrap().contains(&rest));

    let mut east = Replica::of(bench, NAMESPACE, EAST, "east", "").await;
    east.says("the operator is running").await;
    bench.server.apply_yaml("default", CLUSTER).await;
    east.says("HostedCluster default/eastern").await;
    east.stop().await;
    let api = &bench.api;
    let cluster = api.get::<HostedCluster>("default", "eastern").await;
    let cluster = cluster.unwrap().unwrap();
    let unheld = serde_json::json!({"metadata": {"finalizers": null}});
    api.patch(&cluster, unheld).await.unwrap();
    api.delete(&cluster).await.unwrap();

    assert!(bench.has::<Lease>(NAMESPACE, EAST).await);
    let removed = changes(&bench.hostel(&format!("{install} west")).await.json());
    let deleted = ["Deployment", "Lease", "PodDisruptionBudget", "Service"];
    assert_eq!(
        removed[..4],
        deleted.map(|kind| format!("deleted {kind} hostel/{EAST}"))
    );
    assert!(
        bench
            .has::<Deployment>(NAMESPACE, "hostel-operator-west")
            .await
    );
}
