//! Installing beside Cluster API and beside HyperShift, each known by its CRDs.

use k8s_openapi::{
    api::{core::v1::Namespace, rbac::v1::ClusterRole},
    apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition as Crd,
};
use kube::ResourceExt;
use serde_json::json;

use super::{OPERATOR, bench::Bench, replicas::Replica};

const CLUSTER_API: &str = "cluster.x-k8s.io";
const HYPERSHIFT: &str = "hypershift.openshift.io";

/// Installs definitions that take anything, and returns them as stored.
async fn theirs(bench: &Bench, group: &str, version: &str, kinds: &[&str]) -> Vec<Crd> {
    let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
    let define = |kind: &&str| {
        let plural = format!("{}s", kind.to_lowercase());
        let crd = json!({
            "metadata": {"name": format!("{plural}.{group}")},
            "spec": {
                "group": group, "scope": "Namespaced", "names": {"kind": kind, "plural": plural},
                "versions": [{"name": version, "served": true, "storage": true, "schema": schema}],
            },
        });
        serde_json::from_value::<Crd>(crd).unwrap()
    };
    let crds: Vec<_> = kinds.iter().map(define).collect();
    bench.server.install_crds(crds.clone()).await;
    stored(bench, &crds).await
}

async fn stored(bench: &Bench, crds: &[Crd]) -> Vec<Crd> {
    let mut stored = Vec::new();
    for crd in crds {
        stored.extend(bench.api.get::<Crd>("", &crd.name_any()).await.unwrap());
    }
    stored
}

async fn uninstall_leaves(bench: &Bench, crds: &[Crd]) {
    bench.hostel("uninstall").await.ok();
    let mut names: Vec<_> = crds
        .iter()
        .filter_map(|crd| crd.metadata.name.as_deref())
        .collect();
    names.sort_unstable();
    bench.definitions_become(&names).await;
    assert!(stored(bench, crds).await == crds);
}

pub async fn cluster_api_keeps_its_definitions(bench: &Bench) {
    let namespace = bench.server.namespace("platform").await;
    let install = format!("install -o json --no-wait --image a --namespace {namespace}");
    let mut crds = theirs(bench, CLUSTER_API, "v1beta2", &["Cluster"]).await;
    bench.hostel(&install).await.failed_with("1.11 or later");
    let kinds = [
        "Machine",
        "MachineSet",
        "MachineDeployment",
        "MachineHealthCheck",
    ];
    crds.extend(theirs(bench, CLUSTER_API, "v1beta2", &kinds).await);

    let installed = bench.hostel(&install).await.json();
    assert_eq!(
        installed["leftAlone"].as_array().unwrap().len(),
        kinds.len()
    );
    assert!(installed["ignitionEndpoint"].is_null());
    let mut operator = Replica::start(bench, &namespace, "beside-cluster-api", "").await;
    operator.says("Cluster API runs the Machines").await;
    operator.stop().await;

    uninstall_leaves(bench, &crds).await;
    let kept = bench
        .api
        .get::<Namespace>("", &namespace)
        .await
        .unwrap()
        .unwrap();
    assert!(kept.metadata.deletion_timestamp.is_none() && kept.labels().len() == 1);
}

pub async fn hypershift_gets_no_rival(bench: &Bench) {
    let namespace = bench.server.namespace("add-ons").await;
    let install = format!("install --no-wait --image a --namespace {namespace}");
    theirs(bench, HYPERSHIFT, "v1beta1", &["HostedCluster", "NodePool"]).await;
    let crds = bench.api.list::<Crd>(Default::default()).await.unwrap();
    let cluster = format!(
        "{{apiVersion: {HYPERSHIFT}/v1beta1, kind: HostedCluster, metadata: {{name: theirs}}}}"
    );
    bench.server.apply_yaml("default", &cluster).await;
    bench
        .hostel(&install)
        .await
        .failed_with("HyperShift is installed");
    let rival = format!("{install} --controllers scaler,nodepool");
    bench
        .hostel(&rival)
        .await
        .failed_with("HyperShift is installed");

    bench
        .hostel(&format!("{install} --controllers scaler,numa"))
        .await
        .ok();
    assert_eq!(bench.definitions().await.len(), crds.len() + 1);
    let role = bench
        .api
        .get::<ClusterRole>("", OPERATOR)
        .await
        .unwrap()
        .unwrap();
    assert!(!json!(role.rules).to_string().contains("statefulsets"));
    let mut operator = Replica::start(bench, &namespace, "beside-hypershift", "").await;
    operator.says("the operator is running").await;
    operator.stop().await;
    // As from a chart or rendered files, which look at no cluster.
    let rival = Replica::start(bench, &namespace, "rival", "--controllers nodepool").await;
    rival.says("HyperShift is installed").await;

    uninstall_leaves(bench, &crds).await;
}
