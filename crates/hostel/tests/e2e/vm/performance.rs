//! `examples/vm/realtime.yaml`, as its kernel sees it.

use serde_json::json;

use super::{guaranteed, pool_says, running, with_vms};

const POOL: &str = include_str!("../../../../../examples/vm/realtime.yaml");

#[test]
#[ignore = "slow: boots a virtual machine"]
fn a_performance_profile_reaches_a_real_kernel() {
    with_vms(async |host| {
        host.up("--nodes 1").await;
        let (management, guest) = (host.management().await, host.guest("demo").await);
        management.apply(POOL).await;
        for kind in ["Ready", "TuningApplied"] {
            pool_says(&management, "realtime", kind, None).await;
        }
        // One of each pool: the tuning has cost no second machine.
        assert_eq!(management.machines("demo").await.len(), 2);

        let limits = json!({"cpu": "2", "memory": "64Mi", "hugepages-2Mi": "8Mi"});
        let mut pod = guaranteed("pinned", limits);
        pod["spec"]["runtimeClassName"] = "performance-realtime".into();
        guest.apply(pod).await;
        running(&guest, "pinned").await;
        let pages = "hugepages/hugepages-2048kB/nr_hugepages";
        for (script, expected) in [
            ("uname -v | grep -o PREEMPT_RT", "PREEMPT_RT"),
            ("cat /sys/devices/system/cpu/isolated", "2-3"),
            (&format!("cat /sys/devices/system/node/node0/{pages}"), "8"),
            (&format!("cat /sys/devices/system/node/node1/{pages}"), "16"),
            ("cat /sys/devices/virtual/workqueue/cpumask", "3"),
            ("cat /sys/kernel/mm/ksm/sleep_millisecs", "500"),
            ("cat /proc/sys/vm/dirty_ratio", "10"),
            ("cat /sys/module/loop/parameters/max_loop", "3"),
            (
                "awk '/(Cpus|Mems)_allowed_list/ {print $2}' /proc/1/status",
                "2-3\n1",
            ),
        ] {
            assert_eq!(
                guest.exec("pinned", script).await.ok().trim(),
                expected,
                "{script}"
            );
        }

        let qemu = format!(
            "/proc/{}",
            host.pid(&unit_of(&management).await).await.unwrap()
        );
        host.hostel("down --purge").await.ok();
        assert!(!host.home.path().exists() && !std::path::Path::new(&qemu).exists());
    });
}

async fn unit_of(management: &crate::harness::Cluster) -> String {
    let (machine, _) = management.machines("demo").await.pop().unwrap();
    format!("node.clusters-demo.{machine}")
}
