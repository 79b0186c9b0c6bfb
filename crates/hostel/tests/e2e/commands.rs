//! `create`, `status` and `destroy`, on simulated nodes.

use std::process::Stdio;

use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, BufReader};

use crate::harness::Host;

#[test]
fn clusters_and_pools_are_created_shown_and_destroyed() {
    Host::with(async |host| {
        let rendered = host
            .hostel("create cluster local --name drawn --pausedUntil true --render")
            .await
            .ok();
        assert!(!host.home.path().exists());
        std::fs::write(host.scratch().join("drawn.yaml"), rendered).unwrap();
        std::fs::write(host.scratch().join("pull.json"), r#"{"auths": {}}"#).unwrap();
        host.up("--empty --simulated").await;
        let management = host.management().await;
        management
            .kubectl(&format!(
                "apply -f {}",
                host.scratch().join("drawn.yaml").display()
            ))
            .await
            .ok();
        host.hostel("create kubeconfig --name drawn")
            .await
            .failed_with("not available yet");

        // The local mode keeps to its pinned version, which is past its end of life.
        let paused = "create cluster none --name old --pausedUntil true --node-pool-replicas -1";
        host.hostel(paused).await.ok();
        let status = host.hostel("status").await.stdout;
        assert_eq!(
            status.matches("1.34.3 is past its end of life").count(),
            1,
            "{status}"
        );
        host.hostel("destroy cluster --name old").await.ok();

        let create = "create cluster local --name dev --simulated --node-pool-replicas 1 --pull-secret pull.json";
        host.hostel(&format!("{create} --release-image 1.99.0"))
            .await
            .failed_with("1.34.3");
        host.hostel(&format!("{create} --service-cidr 10.132.0.0/14"))
            .await
            .failed_with("must differ");
        assert!(
            !management
                .kubectl("get hostedclusters,nodepools,secrets -o name")
                .await
                .ok()
                .contains("dev")
        );
        assert_eq!(
            host.hostel(&format!("{create} --wait -o json"))
                .await
                .json()["ready"],
            true
        );
        host.hostel(create).await.failed_with("exists already");
        assert!(
            host.hostel("create kubeconfig")
                .await
                .ok()
                .contains("current-context: clusters-dev")
        );

        a_watch_follows_a_new_pool(host).await;
        host.hostel("create nodepool local --cluster-name nowhere --name more")
            .await
            .failed_with("no cluster clusters/nowhere");
        host.hostel("status nowhere")
            .await
            .failed_with("no cluster");
        host.hostel("load image pull.json --cluster dev")
            .await
            .failed_with("pull.json");

        let finalizers =
            |patch: Value| format!("patch nodepool more --type json -p {}", json!([patch]));
        management
            .kubectl(&finalizers(
                json!({"op": "add", "path": "/metadata/finalizers/0", "value": "example.com/hold"}),
            ))
            .await
            .ok();
        host.hostel("destroy nodepool --name more --timeout 1s")
            .await
            .failed_with("gave up waiting: pool more");
        management
            .kubectl(&finalizers(
                json!({"op": "remove", "path": "/metadata/finalizers/0"}),
            ))
            .await
            .ok();
        host.hostel("destroy nodepool --name more --ignore-not-found")
            .await
            .ok();

        for name in ["dev", "drawn"] {
            host.hostel(&format!("destroy cluster local --name {name}"))
                .await
                .ok();
        }
        host.hostel("destroy cluster --name dev")
            .await
            .failed_with("no cluster clusters/dev");
        assert_eq!(
            management
                .kubectl("get hostedclusters,nodepools,secrets -o name")
                .await
                .ok(),
            ""
        );
    });
}

async fn a_watch_follows_a_new_pool(host: &Host) {
    let mut watch = host
        .command("status dev --watch -o json")
        .stdout(Stdio::piped())
        .kill_on_drop(true)
        .spawn()
        .unwrap();
    let mut lines = BufReader::new(watch.stdout.take().unwrap()).lines();
    let mut next =
        async || serde_json::from_str::<Value>(&lines.next_line().await.unwrap().unwrap()).unwrap();

    let first = next().await;
    assert_eq!(
        first["clusters"][0]["pools"][0]["machines"][0]["state"],
        "Ready"
    );
    let operator = first["local"]["processes"]
        .as_array()
        .unwrap()
        .iter()
        .find(|process| process["name"] == "operator");
    assert_eq!(operator.unwrap()["pid"], json!(host.pid("operator").await));

    host.hostel("create nodepool local --cluster-name dev --name more --simulated --instance-type m5.xlarge --wait").await.ok();
    let is_shown = async { while next().await["clusters"][0]["pools"][1]["readyReplicas"] != 2 {} };
    tokio::time::timeout(std::time::Duration::from_secs(120), is_shown)
        .await
        .unwrap();
}
