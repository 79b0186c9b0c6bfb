//! A volume and a load balancer through a rollout, and what is left to the nodes that it replaced.

use std::io::{Read, Write};

use base64::{Engine, engine::general_purpose::STANDARD};
use hostel_packages::BUSYBOX_IMAGE;
use hostel_testkit::eventually;
use k8s_openapi::api::core::v1::{Node, Pod, Service};
use serde_json::json;

use super::Hosted;
use crate::{harness::Cluster, workload::patch};

pub async fn outlives_a_rollout(hosted: &Hosted<'_>, guest: &Cluster) {
    let script =
        "echo started >> /data/index.html; trap exit TERM; httpd -f -p 8080 -h /data & wait";
    let labels = json!({"app": "db"});
    guest.apply(json!({
        "apiVersion": "apps/v1", "kind": "StatefulSet", "metadata": {"name": "db"},
        "spec": {
            "selector": {"matchLabels": labels},
            "template": {"metadata": {"labels": labels}, "spec": {"securityContext": {"runAsUser": 1000}, "containers": [{
                "name": "main", "image": BUSYBOX_IMAGE, "command": ["sh", "-c", script],
                "volumeMounts": [{"name": "data", "mountPath": "/data"}],
            }]}},
            "volumeClaimTemplates": [{"metadata": {"name": "data"}, "spec": {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}}],
        },
    })).await;
    guest
        .kubectl("create service loadbalancer db --tcp 80:8080")
        .await
        .ok();
    let address = eventually("the Service to get an address", || async {
        guest
            .api
            .get::<Service>("default", "db")
            .await
            .ok()??
            .status?
            .load_balancer?
            .ingress?
            .pop()?
            .ip
    })
    .await;
    let page = || {
        let target = format!("{address}:80").parse().unwrap();
        let mut stream =
            std::net::TcpStream::connect_timeout(&target, std::time::Duration::from_millis(500))
                .ok()?;
        let mut answer = String::new();
        stream
            .write_all(b"GET / HTTP/1.0\r\n\r\n")
            .and_then(|()| stream.read_to_string(&mut answer))
            .ok()?;
        Some(answer.matches("started").count())
    };
    assert_eq!(
        eventually("the host to reach the Service", || async { page() }).await,
        1
    );

    let old = guest.ready_nodes(2).await;
    let former = as_node(hosted, guest, &old[0]).await;
    former.kubectl("get pods -A").await.ok();
    let rollout = json!({
        "metadata": {"annotations": {"hostel.dev/refresh": "1"}},
        "spec": {"replicas": 1, "management": {"replace": {"strategy": "RollingUpdate", "rollingUpdate": {"maxSurge": 1, "maxUnavailable": 0}}}},
    });
    patch(hosted.management, "nodepool demo", rollout).await;
    eventually("the nodes to be replaced", || async {
        (!old.contains(&guest.ready_nodes(1).await[0])).then_some(())
    })
    .await;
    eventually("the pod to have added to its data", || async {
        page().filter(|starts| *starts > 1)
    })
    .await;

    let mut node = Node::default();
    node.metadata.name = Some(old[0].clone());
    let refusal = former.api.create(&node).await.unwrap_err();
    assert!(
        refusal.message.contains("no Machine has this node's name"),
        "{refusal}"
    );
    eventually("the former node to lose sight of pods", || async {
        former
            .api
            .list::<Pod>(Default::default())
            .await
            .err()
            .filter(|it| it.code == Some(403))
    })
    .await;

    guest
        .kubectl("delete statefulset/db service/db pvc/data-db-0")
        .await
        .ok();
    let volumes = hosted.host.home.path().join("volumes/clusters-demo");
    eventually("the volume to go with its claim", || async {
        (volumes.read_dir().unwrap().count() == 0).then_some(())
    })
    .await;
}

/// The cluster as seen with a copy of a node's certificate.
async fn as_node(hosted: &Hosted<'_>, guest: &Cluster, node: &str) -> Cluster {
    let pki = hosted.host.home.path().join(format!(
        "nodes/clusters-demo.{node}/root/var/lib/kubelet/pki"
    ));
    let current = std::fs::read_link(pki.join("kubelet-client-current.pem")).unwrap();
    let pair = STANDARD.encode(std::fs::read(pki.join(current.file_name().unwrap())).unwrap());
    guest
        .with_user(
            hosted.host,
            "former",
            json!({"client-certificate-data": pair, "client-key-data": pair}),
        )
        .await
}
