//! The real topology-aware scheduler, on a pool with two NUMA zones.

use std::path::Path;

use hostel_packages::write_program_image;
use hostel_reconcile::Filter;
use k8s_openapi::api::core::v1::Pod;
use serde_json::json;

use super::{guaranteed, pool_says, running, slowly, with_vms};
use crate::harness::Cluster;

/// The path of a static build of kube-scheduler with the plug-in NodeResourceTopologyMatch.
const PROGRAM: &str = "HOSTEL_TEST_NUMA_SCHEDULER";
const IMAGE: &str = "example.invalid/kube-scheduler:1";
const POOL: &str = include_str!("../../../../../examples/numa/pool.yaml");
const TOPOLOGY: &str = include_str!("../../../../../examples/numa/topology.yaml");

async fn submit(guest: &Cluster, name: &str, cpus: &str) {
    let mut pod = guaranteed(name, json!({"cpu": cpus, "memory": "64Mi"}));
    pod["spec"]["schedulerName"] = "topo-aware-scheduler".into();
    pod["spec"]["nodeSelector"] = json!({"hypershift.openshift.io/nodePool": "fast"});
    guest.apply(pod).await;
}

/// Waits until the scheduler has found no zone for the pod. Had it bound the pod, the kubelet would refuse it.
async fn finds_no_zone(guest: &Cluster, name: &str) {
    slowly(&format!("pod {name} to be turned down"), || async {
        let pod = guest.api.get::<Pod>("default", name).await.ok()??;
        assert_eq!(pod.spec?.node_name, None, "{:?}", pod.status);
        let mut messages = pod
            .status?
            .conditions?
            .into_iter()
            .filter_map(|it| it.message);
        messages.find(|it| it.contains("cannot align pod"))
    })
    .await;
}

#[test]
#[ignore = "slow: boots virtual machines, and needs the scheduler's build"]
fn the_scheduler_places_and_refuses_pods_rightly_through_a_rollout() {
    let Some(program) = std::env::var_os(PROGRAM) else {
        return hostel_testkit::skip(format!("{PROGRAM} names no scheduler"));
    };
    with_vms(async |host| {
        host.up("--nodes 1").await;
        let (management, guest) = (host.management().await, host.guest("demo").await);
        let other = guest.ready_nodes(1).await.remove(0);
        let archive = host.scratch().join("scheduler.tar");
        write_program_image(IMAGE, Path::new(&program), &archive).unwrap();
        host.hostel("load image scheduler.tar --cluster demo")
            .await
            .ok();

        // CPU 0 is reserved, so one zone has one CPU to give and the other has two.
        let pool = POOL.replace("local: {}", "local: {vm: {cpus: 4, numaNodes: 2}}");
        management.apply(pool).await;
        guest.apply(TOPOLOGY).await;
        guest.apply(json!({
            "apiVersion": "nodetopology.openshift.io/v1", "kind": "NUMAResourcesScheduler",
            "metadata": {"name": "numaresourcesscheduler"}, "spec": {"imageSpec": IMAGE, "preemptionMode": "Enabled"},
        }))
        .await;
        // It fits the node, but no zone. It waits there while each node joins.
        submit(&guest, "wide", "3").await;
        pool_says(&management, "fast", "Ready", None).await;
        finds_no_zone(&guest, "wide").await;
        submit(&guest, "first", "2").await;
        let node = running(&guest, "first").await;
        let cpus = "awk '/Cpus_allowed_list/ {print $2}' /proc/1/status";
        assert_eq!(guest.exec("first", cpus).await.ok(), "2-3\n");

        // The zone that one pod gives back goes to the next.
        submit(&guest, "second", "2").await;
        guest.kubectl("delete pod first").await.ok();
        assert_eq!(running(&guest, "second").await, node);

        guest.kubectl("delete pod second").await.ok();
        management
            .kubectl("annotate nodepool fast hostel.dev/refresh=1")
            .await
            .ok();
        slowly("the first machine to go", || async {
            let machines = management.machines("demo").await;
            machines.iter().all(|(name, _)| *name != node).then_some(())
        })
        .await;
        submit(&guest, "third", "2").await;
        assert_ne!(running(&guest, "third").await, node);
        guest.kubectl("delete pod third").await.ok();
        submit(&guest, "late", "3").await;
        for name in ["wide", "late"] {
            finds_no_zone(&guest, name).await;
        }

        let schedulers = guest
            .api
            .list::<Pod>(Filter::labels("app=secondary-scheduler"));
        let nodes = schedulers
            .await
            .unwrap()
            .into_iter()
            .map(|it| it.spec?.node_name);
        assert_eq!(Vec::from_iter(nodes), [Some(other)]);
    });
}
