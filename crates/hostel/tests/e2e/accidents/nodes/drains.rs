//! Pods and volumes that a drain must neither lose nor wait for without end.

use futures::{StreamExt, stream};
use hostel_api::{node_update::NodeUpdate, reported::pod_has_ended};
use hostel_reconcile::Filter;
use hostel_testkit::eventually;
use k8s_openapi::api::core::v1::Pod;
use serde_json::{Value, json};

use super::{PLANE, Site};

/// Simulated nodes need no programs, so any version will do.
const OTHER_VERSION: &str = "1.34.0";

/// A pool of one simulated node.
struct Pool<'a> {
    site: &'a Site<'a>,
    name: String,
    node: String,
    in_place: bool,
}

impl<'a> Pool<'a> {
    async fn start(site: &'a Site<'a>, name: &str, upgrade_type: &str) -> Self {
        let name = format!("{name}-{}", upgrade_type.to_lowercase());
        site.pool(&name, upgrade_type, json!({})).await;
        Self {
            node: site.node_of(&name).await,
            in_place: upgrade_type == "InPlace",
            site,
            name,
        }
    }

    /// A pod with the pool's name as its label `app`, for the pool's node alone.
    fn template(&self) -> Value {
        json!({
            "metadata": {"labels": {"app": self.name}},
            "spec": {
                "nodeSelector": {"kubernetes.io/hostname": self.node},
                "containers": [{"name": "main", "image": "any"}],
            },
        })
    }

    fn pod(&self, name: &str) -> Value {
        let mut pod = self.template();
        (pod["apiVersion"], pod["kind"]) = (json!("v1"), json!("Pod"));
        pod["metadata"]["name"] = json!(name);
        pod["metadata"]["namespace"] = json!("default");
        pod["spec"]["restartPolicy"] = json!("Never");
        pod
    }

    async fn run(&self, kind: &str, template: Value) {
        let spec = json!({"selector": {"matchLabels": {"app": self.name}}, "template": template});
        let workload = json!({"apiVersion": "apps/v1", "kind": kind, "metadata": {"name": self.name}, "spec": spec});
        self.site.guest.apply(workload).await;
        self.has_a_running_pod().await;
    }

    async fn has_a_running_pod(&self) {
        eventually(&format!("a pod of {} to run", self.name), || async {
            let running = Filter {
                fields: Some("status.phase=Running".to_owned()),
                ..Filter::labels(format!("app={}", self.name))
            };
            self.site.guest.api.list::<Pod>(running).await.ok()?.pop()
        })
        .await;
    }

    async fn start_drain(&self) {
        if self.in_place {
            let release = json!({"release": {"image": OTHER_VERSION}});
            return self.site.edit(&self.name, release).await;
        }
        let delete = format!("delete machine -n {PLANE} {} --wait=false", self.node);
        self.site.management.kubectl(&delete).await.ok();
    }

    async fn is_drained(&self) -> bool {
        if !self.in_place {
            return self.site.machine(&self.node).await.is_none();
        }
        let node = self.site.node(&self.node).await.unwrap();
        let is_done = !NodeUpdate::of(&node).is_under_way();
        let version = node.status.unwrap().node_info.unwrap().kubelet_version;
        is_done && version.ends_with(OTHER_VERSION)
    }

    async fn is_held_by(&self, words: &str) {
        eventually(&format!("pool {} to say {words:?}", self.name), || async {
            assert!(!self.is_drained().await, "{} went on", self.name);
            self.site.pool_has(&self.name, words).await.then_some(())
        })
        .await;
    }

    async fn ends_its_drain(&self) {
        eventually(&format!("the drain of {} to end", self.name), || async {
            self.is_drained().await.then_some(())
        })
        .await;
    }

    /// Stands in for a CSI driver.
    async fn attach(&self, handles: &[&str]) {
        let volume = |handle| json!({"name": format!("kubernetes.io/csi/disks.test^{handle}"), "devicePath": ""});
        let status =
            json!({"status": {"volumesAttached": Vec::from_iter(handles.iter().map(volume))}});
        let node = self.site.node(&self.node).await.unwrap();
        let guest = &self.site.guest.api;
        guest
            .patch_subresource(&node, "status", status)
            .await
            .unwrap();
    }
}

pub async fn finished_pods_hide_no_budget(site: &Site<'_>) {
    let pool = Pool::start(site, "history", "Replace").await;
    let finished = stream::iter(0..1001).for_each_concurrent(8, async |index| {
        let mut pod = pool.pod(&format!("done-{index}"));
        pod["metadata"]["labels"] = json!({"finished": "true"});
        pod["metadata"]["annotations"] = json!({"hostel.dev/simulated-duration": "0s"});
        pod["spec"]["nodeName"] = json!(pool.node);
        let pod: Pod = serde_json::from_value(pod).unwrap();
        site.guest.api.create(&pod).await.unwrap();
    });
    finished.await;
    eventually("the pods to finish", || async {
        let pods = site.guest.api.list::<Pod>(Filter::labels("finished")).await;
        pods.ok()?.iter().all(pod_has_ended).then_some(())
    })
    .await;
    site.guest.apply(pool.pod("guarded")).await;
    let budget = format!(
        "create pdb guard --selector app={} --min-available 1",
        pool.name
    );
    site.guest.kubectl(&budget).await.ok();
    pool.has_a_running_pod().await;

    pool.start_drain().await;
    pool.is_held_by("guarded cannot be evicted").await;
    site.guest.kubectl("delete pdb guard").await.ok();
    pool.ends_its_drain().await;
}

pub async fn a_pod_tolerates_everything(site: &Site<'_>, upgrade_type: &str) {
    let pool = Pool::start(site, "tolerant", upgrade_type).await;
    let mut template = pool.template();
    template["spec"]["tolerations"] = json!([{"operator": "Exists"}]);
    pool.run("Deployment", template).await;
    // A simulated pod stops at once, so a single one would leave the node empty now and then.
    let scale = format!("scale deployment {} --replicas 30", pool.name);
    site.guest.kubectl(&scale).await.ok();
    let rolled_out = format!("rollout status deployment {}", pool.name);
    site.guest.kubectl(&rolled_out).await.ok();
    pool.start_drain().await;
    pool.ends_its_drain().await;
}

pub async fn a_pod_is_left_to_complete(site: &Site<'_>, upgrade_type: &str) {
    let pool = Pool::start(site, "batch", upgrade_type).await;
    let mut pod = pool.pod(&pool.name);
    pod["metadata"]["labels"]["cluster.x-k8s.io/drain"] = json!("Wait-Completed");
    site.guest.apply(pod).await;
    pool.has_a_running_pod().await;

    pool.start_drain().await;
    pool.is_held_by("is left to complete").await;
    pool.has_a_running_pod().await;
    let complete = format!(
        "annotate pod {} hostel.dev/simulated-duration=0s",
        pool.name
    );
    site.guest.kubectl(&complete).await.ok();
    pool.ends_its_drain().await;
}

pub async fn a_daemon_sets_volume_is_not_waited_for(site: &Site<'_>) {
    let pool = Pool::start(site, "logs", "Replace").await;
    let (modes, size) = (["ReadWriteOnce"], json!({"storage": "1Gi"}));
    let volume = json!({"accessModes": modes, "capacity": size, "csi": {"driver": "disks.test", "volumeHandle": "logs"}});
    let claim = json!({"accessModes": modes, "resources": {"requests": size}, "volumeName": "logs", "storageClassName": ""});
    for (kind, spec) in [
        ("PersistentVolume", volume),
        ("PersistentVolumeClaim", claim),
    ] {
        let object =
            json!({"apiVersion": "v1", "kind": kind, "metadata": {"name": "logs"}, "spec": spec});
        site.guest.apply(object).await;
    }
    let mut template = pool.template();
    template["spec"]["volumes"] =
        json!([{"name": "logs", "persistentVolumeClaim": {"claimName": "logs"}}]);
    pool.run("DaemonSet", template).await;
    pool.attach(&["logs", "of-an-evicted-pod"]).await;

    pool.start_drain().await;
    pool.is_held_by("volumes to be detached").await;
    pool.attach(&["logs"]).await;
    pool.ends_its_drain().await;
}

pub async fn an_annotation_ends_the_wait_for_volumes(site: &Site<'_>) {
    let pool = Pool::start(site, "stuck", "Replace").await;
    pool.attach(&["stuck"]).await;
    pool.start_drain().await;
    pool.is_held_by("volumes to be detached").await;
    let annotation = "machine.cluster.x-k8s.io/exclude-wait-for-node-volume-detach=";
    let annotate = format!("annotate machine -n {PLANE} {} {annotation}", pool.node);
    site.management.kubectl(&annotate).await.ok();
    pool.ends_its_drain().await;
}
