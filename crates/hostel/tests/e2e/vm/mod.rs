//! Nodes with kernels of their own, under software emulation. They belong to the slow suite.

mod joined;
mod performance;
mod scheduler;

use std::time::Duration;

use hostel_api::{conditions, node_pool::NodePool};
use hostel_packages::{BUSYBOX_IMAGE, Toolchain};
use hostel_testkit::within;
use k8s_openapi::api::core::v1::Pod;
use serde_json::{Value, json};

use crate::harness::{Cluster, Host, block_on};

/// An emulated machine takes minutes for each boot.
pub async fn slowly<T, F: Future<Output = Option<T>>>(what: &str, probe: impl FnMut() -> F) -> T {
    let began = std::time::Instant::now();
    let answer = within(Duration::from_mins(30), what, probe).await;
    eprintln!("waited {} s for {what}", began.elapsed().as_secs());
    answer
}

/// The image is assembled first, since the test itself cannot reach Debian.
pub fn with_vms(test: impl AsyncFnOnce(&Host) + Send) {
    if hostel_testkit::require_root() {
        let toolchain = Toolchain::from_env().unwrap();
        toolchain.vm_programs().unwrap();
        block_on(toolchain.vm_image()).unwrap();
        Host::with(test);
    }
}

/// Waits for the pool's condition `kind` to be true, or else to have `words` in its message.
async fn pool_says(management: &Cluster, pool: &str, kind: &str, words: Option<&str>) {
    slowly(&format!("{kind} of pool {pool} ({words:?})"), || async {
        let pool = management
            .api
            .get::<NodePool>("clusters", pool)
            .await
            .ok()??;
        let all = pool.status?.conditions;
        let message = &conditions::find(&all, kind)?.message;
        words
            .map_or(conditions::is_true(&all, kind), |it| message.contains(it))
            .then_some(())
    })
    .await;
}

/// A Guaranteed pod that only waits.
fn guaranteed(name: &str, limits: Value) -> Value {
    let container = json!({
        "name": "main", "image": BUSYBOX_IMAGE, "command": ["sleep", "86400"], "resources": {"limits": limits},
    });
    json!({
        "apiVersion": "v1", "kind": "Pod", "metadata": {"name": name},
        "spec": {"terminationGracePeriodSeconds": 0, "containers": [container]},
    })
}

/// Waits for the pod to run, and returns its node. A kubelet must not refuse it.
async fn running(guest: &Cluster, name: &str) -> String {
    slowly(&format!("pod {name} to run"), || async {
        let pod = guest.api.get::<Pod>("default", name).await.ok()??;
        let status = pod.status?;
        assert_ne!(
            status.phase.as_deref(),
            Some("Failed"),
            "{:?}",
            status.message
        );
        let can_be_entered =
            status.phase? == "Running" && guest.exec(name, "true").await.code == Some(0);
        pod.spec?.node_name.filter(|_| can_be_entered)
    })
    .await
}
