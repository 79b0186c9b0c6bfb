//! Simulated pods.

use k8s_openapi::api::{batch::v1::Job, core::v1::Pod};

use super::*;

fn job(name: &str, annotations: Value) -> Value {
    json!({
        "apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": name},
        "spec": {"backoffLimit": 0, "template": {
            "metadata": {"annotations": annotations},
            "spec": {
                "restartPolicy": "Never",
                "initContainers": [{"name": "fetch", "image": "any"}],
                "containers": [{"name": "train", "image": "any", "resources": {"limits": {"nvidia.com/gpu": 1}}}],
            },
        }},
    })
}

pub async fn jobs_use_the_instance_types_gpus_and_end(site: &Site<'_>) {
    for (name, instance_type) in [("gpu", "g4dn.12xlarge"), ("unknown", "m5.huge")] {
        let mut pool = pool(name, 1, "Replace");
        pool["spec"]["platform"]["local"]["instanceType"] = json!(instance_type);
        site.management.apply(pool).await;
    }
    site.guest
        .apply(job(
            "passes",
            json!({"hostel.dev/simulated-duration": "1s"}),
        ))
        .await;
    site.guest
        .apply(job(
            "fails",
            json!({"hostel.dev/simulated-duration": "0s", "hostel.dev/simulated-exit-code": "3"}),
        ))
        .await;
    site.guest.apply(job("endless", json!({}))).await;

    let node = site.nodes("gpu", 1, |_| true).await.remove(0);
    let offered = json!(node.status.as_ref().unwrap().allocatable);
    assert_eq!(
        [
            &offered["cpu"],
            &offered["memory"],
            &offered["nvidia.com/gpu"]
        ],
        ["48", "192Gi", "4"]
    );
    for (name, counter) in [
        ("passes", "succeeded"),
        ("fails", "failed"),
        ("endless", "ready"),
    ] {
        let counted = || async {
            (json!(
                site.guest
                    .api
                    .get::<Job>("default", name)
                    .await
                    .ok()??
                    .status
            )[counter]
                == 1)
                .then_some(())
        };
        eventually(&format!("Job {name} to have 1 {counter}"), counted).await;
    }
    let pods = || async {
        site.guest
            .api
            .list::<Pod>(Filter::labels("job-name=endless"))
            .await
            .unwrap()
    };
    let pod = json!(pods().await[0]);
    assert_eq!(pod["spec"]["nodeName"], node.name_any());
    assert!(pod["status"]["podIP"].is_string(), "{pod}");
    site.guest.kubectl("delete job endless").await.ok();
    eventually("the Job's pod to go", || async {
        pods().await.is_empty().then_some(())
    })
    .await;

    eventually("the unknown type to be explained on its pool", || async {
        let status = site
            .management
            .kubectl("get nodepool unknown -o jsonpath={.status}")
            .await
            .ok();
        (status.contains("m5.huge") && status.contains("m5.xlarge")).then_some(())
    })
    .await;
    site.management
        .kubectl("delete nodepool unknown gpu --timeout 2m")
        .await
        .ok();
}

pub async fn a_node_that_was_marked_as_lost_recovers(site: &Site<'_>, node: &Node) {
    let lost = json!({"status": {"conditions": [{"type": "Ready", "status": "Unknown"}]}});
    assert!(!is_ready(
        &site
            .guest
            .api
            .patch_subresource(node, "status", lost)
            .await
            .unwrap()
    ));
    site.nodes("demo", 2, |_| true).await;
}
