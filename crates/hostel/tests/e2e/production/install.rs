//! `hostel install`: from its image into a cluster with nodes, and against a bare API server.

mod bench;
mod chart;
mod neighbours;
mod replicas;
mod shards;

use hostel_api::hosted_cluster::HostedCluster;
use hostel_packages::HostelImage;
use hostel_reconcile::{Connection, Filter};
use hostel_testkit::eventually;
use k8s_openapi::api::{
    apps::v1::Deployment,
    coordination::v1::Lease,
    core::v1::{ConfigMap, Namespace, Pod, Secret},
    rbac::v1::ClusterRole,
};
use kube::{Api, api::PostParams};
use serde_json::{Value, json};

use self::bench::Bench;
use crate::harness::{Cluster, Host};

const NAMESPACE: &str = "hostel";
const OPERATOR: &str = "hostel-operator";
/// The path of an archive with `localhost/hostel:test`, to run in place of the image that tests assemble.
const BUILT_IMAGE: &str = "HOSTEL_TEST_IMAGE";

/// Puts hostel's image on the nodes of `demo`, the local cluster that `management` leads to, and
/// installs it there with further `flags`. Returns the JSON result, once both replicas are ready.
pub async fn from_image(host: &Host, management: &Cluster, flags: &str) -> Value {
    let archive = host.scratch().join("hostel-image.tar");
    let image = if let Some(built) = std::env::var_os(BUILT_IMAGE) {
        std::fs::copy(built, &archive).unwrap();
        "localhost/hostel:test".to_owned()
    } else {
        let image = HostelImage::of(&host.program()).unwrap();
        image.write(&archive).unwrap();
        image.name().to_owned()
    };
    let load = format!("load image {} --cluster demo", archive.display());
    host.hostel(&load).await.ok();
    std::fs::remove_file(archive).unwrap();
    let install = format!(
        "install --kubeconfig {} --image {image} --image-pull-policy Never --timeout 2m -o json {flags}",
        management.kubeconfig.display(),
    );
    let installed = host.hostel(&install).await;
    if installed.code != Some(0) {
        eprintln!("{}", operator_logs(management).await);
    }
    installed.json()
}

pub async fn operator_logs(management: &Cluster) -> String {
    let logs = format!("-n {NAMESPACE} logs -l app.kubernetes.io/name=hostel --prefix --tail=200");
    let logs = management.kubectl(&logs).await;
    logs.stdout + &logs.stderr
}

/// Waits until an operator leads, and returns the name of its pod.
pub async fn leader(management: &Connection) -> String {
    let identity = eventually("a leader", || holder(management)).await;
    identity.rsplit_once('_').unwrap().0.to_owned()
}

async fn holder(management: &Connection) -> Option<String> {
    let lease = management.get::<Lease>(NAMESPACE, OPERATOR).await.ok()??;
    lease.spec?.holder_identity
}

#[tokio::test]
async fn is_installed_upgraded_run_and_removed_on_a_bare_api_server() {
    let bench = Bench::start().await;
    refuses_before_changing_anything(&bench).await;
    installs_once(&bench).await;
    upgrades_in_place(&bench).await;
    replicas::serve_together_and_lead_in_turn(&bench).await;
    shards::come_run_and_go(&bench).await;
    leaves_only_when_its_clusters_have(&bench).await;
    chart::is_left_to_helm(&bench).await;
    neighbours::cluster_api_keeps_its_definitions(&bench).await;
    neighbours::hypershift_gets_no_rival(&bench).await;
}

/// Such as `created Deployment hostel/hostel-operator`.
fn changes(result: &Value) -> Vec<String> {
    let words = |change: &Value| {
        ["action", "kind", "name"].map(|key| change[key].as_str().unwrap().to_owned())
    };
    let changes = result["changes"].as_array().unwrap();
    changes
        .iter()
        .map(|change| words(change).join(" "))
        .collect()
}

async fn refuses_before_changing_anything(bench: &Bench) {
    let taken = "{apiVersion: v1, kind: ConfigMap, metadata: {name: hostel-dashboard}}";
    bench.server.apply_yaml("default", taken).await;
    for (flags, words) in [
        ("", "no published image"),
        ("--image a --alerts", "Prometheus Operator"),
        (
            "--image a --ignition-service-type NodePort",
            "--ignition-address",
        ),
        ("--image a --controllers scaler", "no such API"),
        ("--image a --oidc-storage-provider-s3-region r", "together"),
        (
            "--image a --oidc-storage-provider-s3-credentials /dev/zero",
            "larger than",
        ),
        (
            "--image a --namespace default --dashboard",
            "hostel did not make it",
        ),
    ] {
        bench
            .hostel(&format!("install {flags}"))
            .await
            .failed_with(words);
    }
    assert!(!bench.has::<Namespace>("", NAMESPACE).await);
    assert!(!bench.has::<ClusterRole>("", OPERATOR).await);
    assert_eq!(bench.definitions().await, [""; 0]);
}

async fn installs_once(bench: &Bench) {
    let mut install = "install -o json --image a:1 --node-address 127.0.0.1 --dashboard".to_owned();
    if cfg!(feature = "aws") {
        let file = bench.scratch.path().join("credentials");
        std::fs::write(
            &file,
            "\u{feff}[default]\r\naws_secret_access_key = dummy\r\n",
        )
        .unwrap();
        let s3 = "--oidc-storage-provider-s3";
        install += &format!(
            " {s3}-bucket-name b {s3}-region r {s3}-credentials {}",
            file.display()
        );
    }
    let first = bench.hostel(&install).await.json();
    assert!(changes(&first).contains(&"created Deployment hostel/hostel-operator".to_owned()));
    assert!(
        first["ignitionEndpoint"]
            .as_str()
            .unwrap()
            .starts_with("127.0.0.1:3")
    );
    assert_eq!(
        bench.definitions().await.len(),
        hostel_api::crds::management().len()
    );
    assert_eq!(changes(&bench.hostel(&install).await.json()), [""; 0]);

    let mut pod = Pod::default();
    pod.metadata.name = Some("operator".to_owned());
    pod.spec = Some(bench.pod_spec(NAMESPACE).await);
    let pods = Api::<Pod>::namespaced(bench.server.client(), NAMESPACE);
    let dry_run = PostParams {
        dry_run: true,
        field_manager: None,
    };
    pods.create(&dry_run, &pod).await.unwrap();
    pod.spec.as_mut().unwrap().security_context = None;
    let refusal = pods.create(&dry_run, &pod).await.unwrap_err().to_string();
    assert!(refusal.contains("restricted"), "{refusal}");
}

async fn upgrades_in_place(bench: &Bench) {
    bench
        .hostel("install --namespace other")
        .await
        .failed_with("takes only one");
    let upgraded = bench.hostel("install -o json --image a:2").await.json();
    assert_eq!(
        changes(&upgraded),
        ["updated Deployment hostel/hostel-operator"]
    );
    let spec = bench.pod_spec(NAMESPACE).await;
    assert_eq!(spec.containers[0].image.as_deref(), Some("a:2"));
    if cfg!(feature = "aws") {
        let secret = bench
            .api
            .get::<Secret>(NAMESPACE, "hostel-oidc-credentials")
            .await;
        let stored = secret
            .unwrap()
            .unwrap()
            .data
            .unwrap()
            .remove("credentials")
            .unwrap();
        assert_eq!(stored.0, b"[default]\naws_secret_access_key = dummy\n");
        assert!(
            bench
                .has::<ConfigMap>("kube-public", "oidc-storage-provider-s3-config")
                .await
        );
    }

    let reset = "install -o json --reset --image a:2 --node-address 127.0.0.1";
    let reset = bench.hostel(reset).await.json();
    assert!(changes(&reset).contains(&"deleted ConfigMap hostel/hostel-dashboard".to_owned()));
    assert!(
        !bench
            .has::<Secret>(NAMESPACE, "hostel-oidc-credentials")
            .await
    );
    assert_eq!(reset["ignitionEndpoint"], upgraded["ignitionEndpoint"]);

    let stuck = "
{apiVersion: v1, kind: Node, metadata: {name: only}}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: hostel-operator}
status: {conditions: [{type: ReplicaFailure, status: 'True', message: exceeded quota}]}";
    bench.server.apply_yaml(NAMESPACE, stuck).await;
    bench
        .hostel("install --timeout 2s")
        .await
        .failed_with("not ready after 2 s");
}

async fn leaves_only_when_its_clusters_have(bench: &Bench) {
    bench
        .hostel("uninstall")
        .await
        .failed_with("HostedCluster still exists: default/demo");
    assert!(bench.has::<Deployment>(NAMESPACE, OPERATOR).await);
    let cluster = bench
        .api
        .list::<HostedCluster>(Filter::default())
        .await
        .unwrap()
        .remove(0);
    // No operator is left to take it down.
    bench
        .api
        .patch(&cluster, json!({"metadata": {"finalizers": null}}))
        .await
        .unwrap();
    bench.api.delete(&cluster).await.unwrap();

    let removed = changes(&bench.hostel("uninstall -o json").await.json());
    for part in [
        "Namespace hostel",
        "ValidatingAdmissionPolicy hostel-protected",
        "ValidatingAdmissionPolicyBinding hostel-machines",
        "Secret hostel/hostel-ignition-ca",
        "Lease hostel/hostel-operator",
        "Deployment hostel/hostel-operator-west",
    ] {
        assert!(removed.contains(&format!("deleted {part}")), "{removed:?}");
    }
    assert!(!bench.has::<Deployment>(NAMESPACE, OPERATOR).await);
    assert!(!bench.has::<ClusterRole>("", OPERATOR).await);
    bench.definitions_become(&[]).await;
}
