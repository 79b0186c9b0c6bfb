//! The generated definitions, as text and on a real API server.

use hostel_api::{crds, hosted_cluster::HostedCluster, node_pool::NodePool, numa};
use hostel_testkit::ApiServer;
use k8s_openapi::api::autoscaling::v1::Scale;
use kube::{
    Api,
    api::{Patch, PatchParams},
};
use serde_json::json;

const MINIMAL: &str = r#"
apiVersion: hypershift.openshift.io/v1beta1
kind: HostedCluster
metadata: {name: demo}
spec:
  release: {image: "1.34.3"}
  platform: {type: Local}
---
apiVersion: hypershift.openshift.io/v1beta1
kind: NodePool
metadata: {name: demo}
spec:
  clusterName: demo
  release: {image: "1.34.3"}
  replicas: 2
  management: {upgradeType: Replace}
  platform: {type: Local, local: {}}
"#;

/// The definitions are promised to users, so a change to one should be a deliberate one.
#[test]
fn definitions_are_as_promised() {
    let ours = [
        crds::hosted_cluster(),
        crds::node_pool(),
        crds::capacity_policy(),
        crds::cluster_policy(),
    ];
    for crd in ours.into_iter().chain(numa::crds()) {
        let yaml = serde_saphyr::to_string(&serde_json::to_value(&crd).unwrap()).unwrap();
        insta::assert_snapshot!(crd.spec.names.plural.as_str(), yaml);
    }
}

#[tokio::test]
async fn minimal_manifests_get_the_defaults_that_the_accessors_assume() {
    let server = ApiServer::shared().await;
    let namespace = server.namespace("minimal").await;
    server.apply_yaml(&namespace, MINIMAL).await;

    let clusters = Api::<HostedCluster>::namespaced(server.client(), &namespace);
    let stored = clusters.get("demo").await.unwrap().spec;
    let bare = HostedCluster::default().spec;
    assert!(stored.networking.is_some() && stored.etcd.is_some());
    assert_eq!(stored.cluster_network(), bare.cluster_network());
    assert_eq!(stored.service_network(), bare.service_network());
    assert_eq!(stored.issuer_url.as_deref(), Some(bare.issuer_url()));
    assert_eq!(stored.unsupported_fields(), [""; 0]);

    let pools = Api::<NodePool>::namespaced(server.client(), &namespace);
    let stored = pools.get("demo").await.unwrap().spec.management;
    let bare = NodePool::default().spec.management;
    assert!(stored.replace.is_some());
    assert_eq!(stored.strategy(), bare.strategy());
    assert_eq!(stored.max_surge(), bare.max_surge());
    assert_eq!(stored.max_unavailable(), bare.max_unavailable());
}

#[tokio::test]
async fn fields_that_are_not_acted_on_are_kept_and_named() {
    let server = ApiServer::shared().await;
    let namespace = server.namespace("kept").await;
    let extra = "{type: Local}\n  channel: stable\n  configuration: {oauth: {tokenConfig: {a: 1}}}";
    let manifests = MINIMAL.replace("{type: Local}", extra);
    server.apply_yaml(&namespace, &manifests).await;

    let clusters = Api::<HostedCluster>::namespaced(server.client(), &namespace);
    let fields = clusters
        .get("demo")
        .await
        .unwrap()
        .spec
        .unsupported_fields();
    assert_eq!(fields, ["spec.channel", "spec.configuration.oauth"]);
}

#[tokio::test]
async fn pools_scale_through_the_subresource() {
    let server = ApiServer::shared().await;
    let namespace = server.namespace("scale").await;
    server.apply_yaml(&namespace, MINIMAL).await;
    let pools = Api::<NodePool>::namespaced(server.client(), &namespace);

    let to_five = Patch::Merge(json!({"spec": {"replicas": 5}}));
    let params = PatchParams::default();
    let _: Scale = pools.patch_scale("demo", &params, &to_five).await.unwrap();
    assert_eq!(pools.get("demo").await.unwrap().spec.replicas, Some(5));
}

#[tokio::test]
async fn a_hosted_cluster_takes_its_definitions() {
    let server = ApiServer::shared().await;
    server.install_crds(crds::hosted()).await;

    let zones = vec![numa::Zone {
        name: "node-0".into(),
        type_: "Node".into(),
        ..Default::default()
    }];
    let topology = numa::Topology {
        zones,
        ..Default::default()
    };
    let report = numa::NodeResourceTopology::new("worker", topology);
    let reports = Api::all(server.client());
    let stored = reports.create(&Default::default(), &report).await.unwrap();
    assert_eq!(stored.spec, report.spec);

    let operators = Api::all(server.client());
    for (name, accepted) in [(numa::OPERATOR_NAME, true), ("second", false)] {
        let operator = numa::NumaOperator::new(name, Default::default());
        let result = operators.create(&Default::default(), &operator).await;
        assert_eq!(result.is_ok(), accepted, "{name}: {result:?}");
    }
}
