//! Lost data, keys and objects, a full volume and a long pause, with a control plane that runs as pods.

use hostel_testkit::eventually;
use kube::ResourceExt;

use super::{
    NODE,
    fleet::{Fleet, NAME, PLANE},
    identities, join_a_node, outlive_the_certificates, processes, shorten_certificates,
};
use crate::{
    accidents::{
        table::{CANNOT_BE_EMPTIED, HEALS, KEYS, Outcome::*, objects::Row},
        victim::Victim,
    },
    harness::{Cluster, Host},
};

/// One object of each kind that only this runtime makes. The claim has a stage of its own.
const OBJECTS: &[Row] = &[
    ("secret/control-plane-keys", [KEYS, KEYS, NotApplicable]),
    ("secret/etcd-0-files", HEALS),
    ("configmap/etcd-formed-", HEALS),
    ("networkpolicy/", CANNOT_BE_EMPTIED),
    ("service/kube-apiserver", CANNOT_BE_EMPTIED),
    ("deployment/kube-scheduler", HEALS),
    ("statefulset/etcd-0", CANNOT_BE_EMPTIED),
    ("usermachine/", CANNOT_BE_EMPTIED),
];

#[test]
#[ignore = "in the slow suite"]
fn no_accident_to_a_cluster_of_pods_costs_a_write_or_a_node() {
    Host::alone_with_root(async |host| {
        let fleet = Fleet::install(host).await;
        fleet.create_cluster("SingleReplica").await;
        let guest = fleet.guest().await;
        join_a_node(&fleet, &guest).await;
        let prod = Victim::new(host, &fleet.management, &guest, NAME);
        let node = identities(&fleet, &guest).await;
        prod.back_up().await;
        prod.interrupted_backups_leave_nothing().await;
        prod.suffers(OBJECTS, "").await;
        fleet.note("objects were lost");

        let empty_the_volume = async {
            (fleet
                .management
                .exec("tools", "rm -r /volumes/*/member")
                .await)
                .ok();
            fleet.crash(PLANE, "etcd-0-0").await;
        };
        prod.loses_its_data(empty_the_volume).await;
        fleet.note("the volume was emptied");

        lose_the_clusters_objects(&fleet, &prod).await;
        fleet.note("the cluster was taken over");

        prod.in_plane("delete pvc/etcd-0 --wait=false").await.ok();
        prod.status_says("take a backup now").await;
        prod.back_up().await;
        let let_it_go = async { drop(prod.in_plane("delete pod/etcd-0-0").await.ok()) };
        prod.loses_its_data(let_it_go).await;
        fleet.note("the claim was deleted");

        outlive_certificates_in_a_pause(&fleet, &guest).await;
        fleet.note("certificates were outlived in a pause");
        assert_eq!(identities(&fleet, &guest).await[1..], node[1..]);
    });
}

/// The backup is older than the last restore, so it does not know where etcd's revisions began.
async fn lose_the_clusters_objects(fleet: &Fleet<'_>, prod: &Victim<'_>) {
    let operators = async |count| {
        let scale = format!("-n hostel scale deployment hostel-operator --replicas {count}");
        fleet.management.kubectl(&scale).await.ok();
    };
    let etcd = async || fleet.pods("etcd").await[0].uid();
    let (manifest, member) = (prod.manifest().await, etcd().await);
    prod.write().await;
    operators(0).await;
    let ended = "-n hostel wait pod -l app.kubernetes.io/name=hostel --for delete --timeout 2m";
    fleet.management.kubectl(ended).await.ok();
    prod.force_out("clusters", "hostedclusters,nodepools").await;
    prod.force_out(PLANE, "machinesets,machines,usermachines")
        .await;
    prod.in_plane("delete secret control-plane-keys").await.ok();
    operators(1).await;
    prod.is_taken_over(&manifest).await;
    prod.becomes_ready().await;
    assert_eq!(etcd().await, member);
}

async fn outlive_certificates_in_a_pause(fleet: &Fleet<'_>, guest: &Cluster) {
    guest
        .start_pod("web", NODE, "echo started; exec sleep 3600")
        .await;
    let pause = format!(
        r#"-n clusters patch hostedcluster {NAME} --type merge -p {{"spec":{{"pausedUntil":"true"}}}}"#
    );
    fleet.management.kubectl(&pause).await.ok();
    fleet.becomes("ReconciliationActive", false).await;
    let (kubeconfig, expiry) = shorten_certificates(fleet).await;
    outlive_the_certificates(fleet, guest, &kubeconfig, expiry).await;
}

#[test]
#[ignore = "in the slow suite"]
fn a_cluster_of_pods_recovers_from_a_full_volume_and_keeps_a_workloads_pool() {
    let Some(upstream) = hostel_testkit::upstream() else {
        return;
    };
    Host::alone_with_root(async |host| {
        let fleet = Fleet::install(host).await;
        let small = "for v in /volumes/*; do mount -t tmpfs -o size=400m,mode=777 tmpfs $v; done";
        fleet.management.exec("tools", small).await.ok();
        // An installed operator has no provider that can run here, so one beside it simulates the machines.
        let others = "install --controllers control-plane,nodepool,ignition,scaler";
        fleet.hostel(others).await.ok();
        let kubeconfig = fleet.management.kubeconfig.display();
        let mut machines = host.command(&format!(
            "operator --controllers machines --kubeconfig {kubeconfig} --metrics-address 127.0.0.1:0"
        ));
        machines.env("HOSTEL_HOME", host.scratch().join("machines"));
        let _machines = machines.kill_on_drop(true).spawn().unwrap();
        fleet.create_cluster("SingleReplica").await;
        let guest = fleet.guest().await;
        let prod = Victim::new(host, &fleet.management, &guest, NAME);

        fill_and_free_the_volume(&fleet, &prod).await;
        fleet.note("the volume was full");
        prod.keeps_a_workloads_pool(&upstream).await;
        fleet.note("the workload has kept its pool");
    });
}

/// etcd is killed, as it would crash at its next write, and then finds no room.
async fn fill_and_free_the_volume(fleet: &Fleet<'_>, prod: &Victim<'_>) {
    prod.write().await;
    let fill = "cd /volumes/*/member/.. && rm -f member/wal/*.tmp && cat /dev/zero >filler";
    let filled = fleet.management.exec("tools", fill).await;
    filled.failed_with("No space left");
    fleet.crash(PLANE, "etcd-0-0").await;
    eventually("etcd to be tried again", || async {
        (processes(fleet, "etcd").await[0].1 > 0).then_some(())
    })
    .await;
    let free = "rm /volumes/*/filler";
    fleet.management.exec("tools", free).await.ok();
    prod.write().await;
    prod.has_every_write().await;
    prod.becomes_ready().await;
}
