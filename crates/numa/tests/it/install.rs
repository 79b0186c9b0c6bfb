//! Starting on a cluster that hostel does not host.

use hostel_api::{keys::NODE_POOL, manifest, numa::NumaOperator};
use hostel_numa::{install, platform::Choice};
use hostel_reconcile::{Connection, Filter};
use hostel_testkit::{ApiServer, Options, eventually};
use serde_json::json;

use crate::world::{NAMESPACE, OPENSHIFT_KINDS, install_operator, install_upstream};

const INFRASTRUCTURES: &str = "
metadata: {name: infrastructures.config.openshift.io}
spec:
  group: config.openshift.io
  scope: Cluster
  names: {kind: Infrastructure, plural: infrastructures}
  versions:
    - {name: v1, served: true, storage: true, schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}}
";

#[tokio::test]
async fn a_bare_cluster_is_prepared_and_each_platform_is_detected() {
    let server = ApiServer::start(Options::default()).await;
    let admin = Connection::new(server.client());
    install::prepare(&admin, NAMESPACE).await.unwrap();
    eventually("the definitions", || async {
        admin.list::<NumaOperator>(Filter::default()).await.ok()
    })
    .await;
    let operator = install_operator(&server).await;
    install::prepare(&operator, NAMESPACE).await.unwrap();

    assert_eq!(Choice::detect(&operator).await, Ok(None));
    let node = json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "n", "labels": {NODE_POOL: "p"}}});
    server.apply_yaml("", &node.to_string()).await;
    assert_eq!(Choice::detect(&operator).await, Ok(Some(Choice::Hosted)));

    let Some(upstream) = hostel_testkit::upstream() else {
        return;
    };
    install_upstream(&server, &upstream, &OPENSHIFT_KINDS).await;
    server
        .install_crds(vec![serde_saphyr::from_str(INFRASTRUCTURES).unwrap()])
        .await;
    for (topology, expected) in [
        ("HighlyAvailable", Choice::OpenShift),
        ("External", Choice::Hosted),
    ] {
        let infrastructure = json!({
            "apiVersion": "config.openshift.io/v1", "kind": "Infrastructure", "metadata": {"name": "cluster"},
            "spec": {"platformSpec": {}}, "status": {"controlPlaneTopology": topology},
        });
        server.apply_yaml("", &infrastructure.to_string()).await;
        assert_eq!(Choice::detect(&operator).await, Ok(Some(expected)));
    }

    let mut samples = manifest::read_paths(&[upstream.join("manifests-addons")]).unwrap();
    samples.retain(|document| document.kind().starts_with("NUMAResources"));
    assert!(
        samples
            .iter()
            .any(|document| document.api_version().ends_with("v1alpha1"))
    );
    for sample in samples {
        server.apply_yaml("", &sample.value.to_string()).await;
    }
}
