#![allow(clippy::unwrap_used)]

use hostel_testkit::{ApiServer, Options};
use k8s_openapi::api::core::v1::{Node, Secret};
use kube::Api;
use kube::api::DeleteParams;

#[tokio::test]
async fn a_server_authorises_counts_writes_and_leaves_nothing_behind() {
    let options = Options {
        crds: hostel_api::crds::management(),
        controller_manager: true,
        scheduler: true,
        ..Options::default()
    };
    let server = ApiServer::start(options).await;
    let namespace = server.namespace("kit").await;
    let yaml = "{apiVersion: v1, kind: Secret, metadata: {name: s}}\n---\n{apiVersion: v1, kind: Node, metadata: {name: one}, status: {capacity: {cpu: '3'}}}";
    server.apply_yaml(&namespace, yaml).await;

    let kubelet = server.client_as("system:node:one", &["other", "system:nodes"]);
    let node = Api::<Node>::all(kubelet.clone()).get("one").await.unwrap();
    assert_eq!(node.status.unwrap().capacity.unwrap()["cpu"].0, "3");
    assert!(
        Api::<Secret>::namespaced(kubelet, &namespace)
            .get("s")
            .await
            .is_err()
    );

    let (client, writes) = server.counting_client();
    let secrets = Api::<Secret>::namespaced(client, &namespace);
    secrets.get("s").await.unwrap();
    secrets.delete("s", &DeleteParams::default()).await.unwrap();
    assert_eq!(
        writes.take(),
        [format!("DELETE /api/v1/namespaces/{namespace}/secrets/s")]
    );

    let kubeconfig = server.kubeconfig_path();
    drop(server);
    assert!(!kubeconfig.exists());
    assert!(
        Api::<Secret>::all(secrets.into_client())
            .list(&Default::default())
            .await
            .is_err()
    );
}
