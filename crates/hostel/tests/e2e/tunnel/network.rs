//! Acting inside the network namespace of one of the test's pods.

use std::fs::{self, File};

use hostel_packages::BUSYBOX_IMAGE;
use hostel_testkit::eventually;
use nix::sched::{CloneFlags, setns};
use serde_json::json;

use crate::harness::Cluster;

pub struct PodNetwork(File);

impl PodNetwork {
    pub async fn of(guest: &Cluster, pod: &str) -> Self {
        let namespace = eventually(&format!("pod {pod} to be entered"), || async {
            let ran = guest.exec(pod, "readlink /proc/self/ns/net").await;
            (ran.code == Some(0)).then_some(ran.stdout)
        })
        .await;
        let found = fs::read_dir("/proc")
            .unwrap()
            .flatten()
            .map(|process| process.path().join("ns/net"))
            .filter(|link| {
                fs::read_link(link).is_ok_and(|name| name.as_os_str() == namespace.trim())
            })
            .find_map(|link| File::open(link).ok());
        Self(found.unwrap())
    }

    pub async fn of_node(guest: &Cluster, node: &str) -> Self {
        let container =
            json!({"name": "main", "image": BUSYBOX_IMAGE, "command": ["sleep", "3600"]});
        let spec = json!({"nodeName": node, "hostNetwork": true, "terminationGracePeriodSeconds": 0, "containers": [container]});
        let pod =
            json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": node}, "spec": spec});
        guest.apply(pod).await;
        Self::of(guest, node).await
    }

    /// Sockets and processes that `act` makes stay in the namespace.
    pub fn enter<T: Send>(&self, act: impl FnOnce() -> T + Send) -> T {
        std::thread::scope(|scope| {
            let inside = scope.spawn(|| {
                setns(&self.0, CloneFlags::CLONE_NEWNET).unwrap();
                act()
            });
            inside.join().unwrap()
        })
    }
}
