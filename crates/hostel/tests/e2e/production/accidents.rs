//! Lost data, keys and objects, with a control plane that runs as pods.

use hostel_testkit::eventually;
use kube::ResourceExt;

use super::{
    fleet::{Fleet, NAME, PLANE},
    identities, join_a_node,
};
use crate::{
    accidents::{
        table::{CANNOT_BE_EMPTIED, HEALS, KEYS, Outcome::*, objects::Row},
        victim::Victim,
    },
    harness::Host,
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

        renew_while_paused(&fleet).await;
        fleet.note("certificates were renewed in a pause");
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

/// A shorter lifetime makes every certificate due.
async fn renew_while_paused(fleet: &Fleet<'_>) {
    let pause = format!(
        r#"-n clusters patch hostedcluster {NAME} --type merge -p {{"spec":{{"pausedUntil":"true"}}}}"#
    );
    fleet.management.kubectl(&pause).await.ok();
    fleet.becomes("ReconciliationActive", false).await;
    let pod = async |component| fleet.pods(component).await[0].uid();
    let (server, scheduler) = (pod("kube-apiserver").await, pod("kube-scheduler").await);
    let yearly = fleet.admin_kubeconfig().await;
    fleet.hostel("install --certificate-lifetime 1h").await.ok();
    eventually("a new kubeconfig, and a scheduler with another", || async {
        let schedulers = fleet.pods("kube-scheduler").await;
        let restarted = matches!(&schedulers[..], [only] if only.uid() != scheduler);
        (restarted && fleet.admin_kubeconfig().await != yearly).then_some(())
    })
    .await;
    fleet.admin().await.kubectl("get nodes").await.ok();
    assert_eq!(pod("kube-apiserver").await, server);
}
