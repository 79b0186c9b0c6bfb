//! hostel installed on a cluster, with a control plane as pods. The stages share one installation.

mod accidents;
mod fleet;
mod install;
mod tenants;
pub mod writer;

use hostel_api::capi::Machine;
use hostel_packages::DEFAULT_VERSION;
use hostel_testkit::eventually;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Node, PersistentVolumeClaim, Pod};
use kube::ResourceExt;
use serde_json::json;

use self::{
    fleet::{Fleet, NAME, PLANE},
    writer::Writer,
};
use crate::{
    backup::Saved,
    harness::{Cluster, Host, UsersMachine},
};

const NODE: &str = "rack-1";

#[test]
#[ignore = "takes minutes"]
fn a_cluster_of_pods_serves_through_upgrade_losses_and_renewal() {
    Host::alone_with_root(async |host| {
        let fleet = Fleet::install(host).await;
        fleet.note("the images are loaded");
        fleet.create_cluster("HighlyAvailable").await;
        let published = fleet.becomes("InfrastructureReady", true).await;
        assert!(
            published.contains("APIServer asks for a Route, and is served by a node port"),
            "{published}"
        );
        fleet.note("the cluster runs as pods");

        let guest = fleet.guest().await;
        join_a_node(&fleet, &guest).await;
        fleet.note("a node has joined");
        crate::tunnel::reaches_into(host, &fleet.admin().await).await;
        fleet.note("logs, exec and a webhook work");
        tokio::join!(
            tenants::the_api_server_is_confined(&fleet, &guest),
            tenants::what_the_platform_lacks_is_named(&guest)
        );
        fleet.note("the API server is confined");

        let node = identities(&fleet, &guest).await;
        let writer = Writer::start(&guest.api);
        let (kubeconfig, expiry) = shorten_certificates(&fleet).await;
        upgrade_and_lose_the_leader(&fleet).await;
        fleet.note(&format!(
            "renewal, upgrade and loss of the leader: {}",
            writer.verify().await
        ));
        lose_an_etcd_member(&fleet).await;
        fleet.note(&format!(
            "loss of an etcd member: {}",
            writer.verify().await
        ));
        outlive_the_certificates(&fleet, &guest, &kubeconfig, expiry).await;
        fleet.note(&format!("renewal: {}", writer.verify().await));
        assert_eq!(identities(&fleet, &guest).await, node);
        drop(writer);

        fleet
            .hostel("install --certificate-lifetime 8760h")
            .await
            .ok();
        let saved = Saved::of(host, &fleet.management, &guest, NAME).await;
        saved.destroy_and_restore().await;
        assert_eq!(identities(&fleet, &guest).await[1..], node[1..]);
        fleet.note("backed up, destroyed and restored");
    });
}

async fn join_a_node(fleet: &Fleet<'_>, guest: &Cluster) {
    let pool = format!("create nodepool none --cluster-name {NAME} --name rack --replicas 1");
    fleet.hostel(&pool).await.ok();
    let machine = UsersMachine::new(fleet.host).await;
    let invite = format!(
        "node invite rack --name {NODE} --address {}",
        machine.address
    );
    machine.boot_with(&fleet.hostel(&invite).await.ok()).await;
    assert_eq!(guest.ready_nodes(1).await, [NODE]);
    // It is ready only once it has reached the API server through Service `kubernetes`.
    let dns = "-n kube-system rollout status daemonset/coredns --timeout 2m";
    guest.kubectl(dns).await.ok();
}

/// What would differ if the node had been replaced or restarted.
async fn identities(fleet: &Fleet<'_>, guest: &Cluster) -> [String; 3] {
    guest.ready_nodes(1).await;
    let node = guest.api.get::<Node>("", NODE).await.unwrap().unwrap();
    let machine = fleet.management.api.get::<Machine>(PLANE, NODE).await;
    let (machine, node_uid) = (machine.unwrap().unwrap(), node.uid().unwrap());
    [
        machine.uid().unwrap(),
        node_uid,
        node.status.unwrap().node_info.unwrap().boot_id,
    ]
}

/// The earliest expiry among the leader's metrics.
async fn earliest_expiry(fleet: &Fleet<'_>) -> Option<i64> {
    let leader = install::leader(&fleet.management.api).await;
    let path = format!("get --raw /api/v1/namespaces/hostel/pods/{leader}:9000/proxy/metrics");
    let metrics = fleet.management.kubectl(&path).await.stdout;
    let series = metrics
        .lines()
        .filter(|line| line.starts_with("hostel_certificate_expiry_timestamp_seconds{"));
    series
        .map(|line| line.rsplit(' ').next().unwrap().parse().unwrap())
        .min()
}

/// Returns a kubeconfig with one of the first short-lived certificates, and when those expire.
async fn shorten_certificates(fleet: &Fleet<'_>) -> (String, i64) {
    let yearly = fleet.admin_kubeconfig().await;
    fleet.hostel("install --certificate-lifetime 3m").await.ok();
    eventually("short-lived certificates", || async {
        let soon = Timestamp::now().as_second() + 180;
        let expiry = earliest_expiry(fleet)
            .await
            .filter(|expiry| *expiry <= soon)?;
        let kubeconfig = fleet.admin_kubeconfig().await;
        (kubeconfig != yearly).then_some((kubeconfig, expiry))
    })
    .await
}

fn is_ready(pod: &Pod) -> bool {
    let mut containers = pod
        .status
        .iter()
        .flat_map(|it| it.container_statuses.iter().flatten());
    containers.any(|container| container.ready)
}

/// Each pod's UID and restarts.
async fn processes(fleet: &Fleet<'_>, component: &str) -> Vec<(Option<String>, i32)> {
    let pods = fleet.pods(component).await.into_iter();
    pods.map(|pod| {
        (
            pod.uid(),
            pod.status.unwrap().container_statuses.unwrap()[0].restart_count,
        )
    })
    .collect()
}

async fn upgrade_and_lose_the_leader(fleet: &Fleet<'_>) {
    let management = &fleet.management.api;
    let version = DEFAULT_VERSION.to_string();
    let upgraded = async |component: &str| {
        let pods = fleet.pods(component).await.into_iter();
        let images = pods.map(|pod| pod.spec.unwrap().containers.remove(0).image.unwrap());
        images
            .map(|image| image.ends_with(&version))
            .collect::<Vec<_>>()
    };
    let etcd = processes(fleet, "etcd").await;
    let release = json!({"spec": {"release": {"image": version}}});
    management
        .patch(&fleet.cluster().await, release)
        .await
        .unwrap();
    eventually("the first new API server", || async {
        upgraded("kube-apiserver")
            .await
            .contains(&true)
            .then_some(())
    })
    .await;
    fleet
        .crash("hostel", &install::leader(management).await)
        .await;

    eventually("the old API servers to go", || async {
        let clients = [
            upgraded("kube-controller-manager").await,
            upgraded("kube-scheduler").await,
        ];
        let done = !upgraded("kube-apiserver").await.contains(&false);
        assert!(
            done || !clients.concat().contains(&true),
            "a client is ahead of an API server"
        );
        done.then_some(())
    })
    .await;
    eventually("the controllers to follow", || async {
        upgraded("kube-scheduler")
            .await
            .contains(&true)
            .then_some(())
    })
    .await;
    fleet.runs(&version).await;
    assert_eq!(processes(fleet, "etcd").await, etcd);
}

/// The process, the pod and the volume.
async fn lose_an_etcd_member(fleet: &Fleet<'_>) {
    let api = &fleet.management.api;
    let claim = async || {
        api.get::<PersistentVolumeClaim>(PLANE, "etcd-1")
            .await
            .unwrap()
    };
    let lost = claim().await.unwrap();
    fleet.crash(PLANE, "etcd-1-0").await;
    api.delete(&lost).await.unwrap();
    let pod = api.get::<Pod>(PLANE, "etcd-1-0").await.unwrap().unwrap();
    api.delete(&pod).await.unwrap();
    eventually("the member to be back on another volume", || async {
        claim().await.filter(|claim| claim.uid() != lost.uid())?;
        let pods = fleet.pods("etcd").await;
        (pods
            .iter()
            .filter(|it| is_ready(it) && it.uid() != pod.uid())
            .count()
            == 3)
            .then_some(())
    })
    .await;
    fleet.becomes("Degraded", false).await;
}

async fn outlive_the_certificates(fleet: &Fleet<'_>, guest: &Cluster, expiring: &str, expiry: i64) {
    let undisturbed = async || {
        [
            processes(fleet, "etcd").await,
            processes(fleet, "kube-apiserver").await,
        ]
    };
    let before = undisturbed().await;
    eventually("a renewal", || async {
        earliest_expiry(fleet).await.filter(|it| *it > expiry)
    })
    .await;
    let expired = fleet.host.cluster("expired", expiring).await;
    eventually("the first certificates to be refused", || async {
        let refusal = expired.api.get::<Node>("", NODE).await.err()?;
        (refusal.code == Some(401)).then_some(())
    })
    .await;
    // New connections, on which every side shows its certificate again.
    eventually("a log through the tunnel", || async {
        (fleet.admin().await.kubectl("logs web").await.stdout == "started\n").then_some(())
    })
    .await;
    let deployment = format!(
        "create deployment late --image {} -- sleep 3600",
        hostel_packages::BUSYBOX_IMAGE
    );
    guest.kubectl(&deployment).await.ok();
    guest
        .kubectl("rollout status deployment/late --timeout 2m")
        .await
        .ok();
    assert_eq!(undisturbed().await, before);
}

#[test]
#[ignore = "in the slow suite"]
fn a_cluster_of_pods_sleeps_and_wakes() {
    Host::alone_with_root(async |host| {
        let fleet = Fleet::install(host).await;
        fleet.create_cluster("SingleReplica").await;
        let (hosted, admin) = (
            crate::team::Hosted {
                host,
                management: &fleet.management,
                name: NAME,
            },
            fleet.admin().await,
        );
        crate::policies::sleep::only_a_user_wakes_it(&hosted, &admin).await;
        fleet.note("it has slept and woken");
        crate::policies::sleep::sleeps_when_idle(&hosted).await;
        assert_eq!(
            fleet
                .management
                .kubectl(&format!("-n {PLANE} get pods -o name"))
                .await
                .ok(),
            ""
        );
        fleet.note("it was idle");
        admin.kubectl("get configmap before-sleep").await.ok();
        fleet.note("a request has woken it");
    });
}
