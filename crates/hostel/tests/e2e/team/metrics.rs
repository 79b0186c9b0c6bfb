//! The add-on metrics-server, with a build of the real program.

use hostel_packages::BUSYBOX_IMAGE;
use hostel_testkit::eventually;
use serde_json::json;

use super::on_a_local_cluster;

#[test]
#[ignore = "needs an image of metrics-server"]
fn metrics_server_drives_an_autoscaler_and_can_be_turned_off() {
    let Ok(archive) = std::env::var("HOSTEL_TEST_METRICS_SERVER") else {
        return hostel_testkit::skip(
            "HOSTEL_TEST_METRICS_SERVER does not name an archive of its image",
        );
    };
    on_a_local_cluster("--nodes 1", async |hosted| {
        let guest = hosted.as_user("admin", "").await;
        assert_eq!(
            guest.kubectl("-n kube-system get deployments").await.ok(),
            "",
            "isolated nodes cannot pull it"
        );
        hosted
            .host
            .hostel(&format!("load image {archive} --cluster demo"))
            .await
            .ok();
        let switch = |add_on: &str, value: &str| json!({"metadata": {"annotations": {format!("add-on.hostel.dev/{add_on}"): value}}});
        hosted.patch(switch("metrics-server", "true")).await;
        let labels = json!({"app": "busy"});
        guest.apply(json!({
            "apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "busy"},
            "spec": {"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": {"containers": [{
                "name": "main", "image": BUSYBOX_IMAGE, "command": ["sh", "-c", "while :; do :; done"],
                "resources": {"requests": {"cpu": "20m"}, "limits": {"cpu": "50m"}},
            }]}}},
        })).await;
        guest
            .kubectl("autoscale deployment busy --max 2")
            .await
            .ok();
        let prints = async |arguments: &str, words: &str| {
            eventually(&format!("`{arguments}` to print {words}"), || async {
                let ran = guest.kubectl(arguments).await;
                (ran.stdout + &ran.stderr).contains(words).then_some(())
            })
            .await;
        };
        prints("get deployment busy", "2/2").await;
        prints("top pods", "busy-").await;

        hosted.hostel("rotate authorities").await.ok();
        guest
            .kubectl("-n kube-system rollout status deployment/hostel-metrics-server")
            .await
            .ok();
        prints("top nodes", "demo-").await;

        for add_on in ["metrics-server", "dns", "storage"] {
            hosted.patch(switch(add_on, "false")).await;
        }
        prints("get apiservice v1beta1.metrics.k8s.io", "NotFound").await;
        prints(
            "-n kube-system get deployments,daemonsets,services,storageclasses",
            "No resources found",
        )
        .await;
    });
}
