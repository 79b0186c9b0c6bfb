//! The agent against a real API server, with a node's own credentials and a directory for a disk.

use std::{
    fs,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
};

use hostel_api::{
    node_spec::NODE_SPEC_PATH,
    node_update::{DESIRED, NodeUpdate, OFFER, State, offer},
};
use hostel_reconcile::Connection;
use hostel_testkit::{ApiServer, eventually};
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::{Api, ResourceExt, api::DeleteParams};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::task::JoinSet;

use super::{ON_DISK, PARTIAL, RealHost, run};
use crate::payload::{
    Payload, apply,
    tests::{Server, with_files},
};

const MIRROR: &str = "/etc/containerd/certs.d/a.example/hosts.toml";

fn revision(name: &str) -> Payload {
    with_files(name, &[("/etc/motd", name)])
}

/// A node on revision `a`. The test plays the operator and the kubelet.
struct Bench {
    name: String,
    server: &'static ApiServer,
    admin: Connection,
    disk: TempDir,
    reboots: Arc<AtomicUsize>,
    agent: JoinSet<()>,
    ignition: Option<Server>,
}

impl Bench {
    async fn start() -> Self {
        let server = ApiServer::shared().await;
        let name = server.namespace("update").await;
        let bench = Self {
            admin: Connection::new(server.client()),
            disk: tempfile::tempdir().unwrap(),
            reboots: Arc::default(),
            agent: JoinSet::new(),
            ignition: None,
            name,
            server,
        };
        let (name, rbac) = (&bench.name, "rbac.authorization.k8s.io");
        bench.put("", json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "hostel-system"}})).await;
        bench
            .put(
                "",
                json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": name}}),
            )
            .await;
        let rule = json!({"apiGroups": [""], "resources": ["secrets"], "resourceNames": [name], "verbs": ["get"]});
        let role = json!({"apiVersion": format!("{rbac}/v1"), "kind": "Role", "metadata": {"name": name}, "rules": [rule]});
        let binding = json!({
            "apiVersion": format!("{rbac}/v1"), "kind": "RoleBinding", "metadata": {"name": name},
            "roleRef": {"apiGroup": rbac, "kind": "Role", "name": name},
            "subjects": [{"kind": "User", "name": format!("system:node:{name}")}],
        });
        bench.put("hostel-system", role).await;
        bench.put("hostel-system", binding).await;
        bench.become_ready().await;
        apply(&revision("a"), bench.disk.path()).unwrap();
        let mut bench = bench;
        bench.boot().await;
        bench.is_done("a").await;
        bench
    }

    async fn put(&self, namespace: &str, object: Value) {
        self.server.apply_yaml(namespace, &object.to_string()).await;
    }

    /// Ends the agent wherever it is, and starts another on what the disk holds.
    async fn boot(&mut self) {
        self.agent.shutdown().await;
        let (root, reboots) = (self.disk.path().to_owned(), self.reboots.clone());
        let spec = serde_json::from_str(&self.read(NODE_SPEC_PATH).unwrap()).unwrap();
        let host = RealHost::new(root, spec, move || {
            _ = reboots.fetch_add(1, Ordering::SeqCst)
        });
        let config = self
            .server
            .config_as(&format!("system:node:{}", self.name), &["system:nodes"]);
        self.agent.spawn(run(
            Connection::from_config(config).unwrap(),
            self.name.clone(),
            host,
        ));
    }

    /// Waits for the agent to ask for a reboot, and gives it one.
    async fn reboot(&mut self) {
        eventually("a reboot", || async {
            (self.reboots.swap(0, Ordering::SeqCst) > 0).then_some(())
        })
        .await;
        self.boot().await;
    }

    fn read(&self, path: &str) -> Option<String> {
        fs::read_to_string(self.disk.path().join(&path[1..])).ok()
    }

    async fn node(&self) -> Node {
        self.admin.get("", &self.name).await.unwrap().unwrap()
    }

    async fn patch(&self, patch: Value) {
        self.admin.patch(&self.node().await, patch).await.unwrap();
    }

    async fn become_ready(&self) {
        let status = json!({"status": {"conditions": [{"type": "Ready", "status": "True"}]}});
        self.admin
            .patch_subresource(&self.node().await, "status", status)
            .await
            .unwrap();
    }

    async fn is_cordoned(&self) -> bool {
        self.node().await.spec.unwrap().unschedulable == Some(true)
    }

    async fn offer(&mut self, payload: &Payload, status: u16, drain_timeout: &str) {
        let revision = payload.node_spec().unwrap().revision;
        let ignition = self
            .ignition
            .insert(Server::start(vec![(status, payload.to_json())]).await);
        let data = json!({
            offer::REVISION: revision,
            offer::USER_DATA: String::from_utf8(ignition.user_data.to_json()).unwrap(),
            offer::DRAIN_TIMEOUT: drain_timeout,
        });
        let secret = json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": self.name}, "stringData": data});
        self.put("hostel-system", secret).await;
        self.patch(json!({"metadata": {"annotations": {DESIRED: revision, OFFER: self.name}}}))
            .await;
    }

    async fn tell(&mut self, payload: &Payload) {
        self.offer(payload, 200, "").await;
    }

    async fn says(&self, state: State, reason: &str) -> NodeUpdate {
        eventually(&format!("{state:?}: {reason}"), || async {
            Some(NodeUpdate::of(&self.node().await))
                .filter(|u| u.state == state && u.reason.contains(reason))
        })
        .await
    }

    async fn is_done(&self, revision: &str) {
        eventually(&format!("revision {revision}"), || async {
            let update = NodeUpdate::of(&self.node().await);
            (update.current.as_deref() == Some(revision) && !update.is_under_way()).then_some(())
        })
        .await;
        let node = self.node().await;
        assert!(
            !node
                .annotations()
                .keys()
                .any(|key| key.starts_with("hostel.dev/update-") && key != OFFER)
        );
    }

    /// A running pod whose disruption budget allows nothing.
    async fn guard_a_pod(&self) {
        let meta = json!({"name": "web", "labels": {"app": "web"}});
        self.put(
            &self.name,
            json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "default"}}),
        )
        .await;
        let pod = json!({
            "apiVersion": "v1", "kind": "Pod", "metadata": meta,
            "spec": {"nodeName": self.name, "containers": [{"name": "web", "image": "web"}]},
            "status": {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]},
        });
        self.put(&self.name, pod).await;
        self.allow_disruptions(0).await;
    }

    async fn allow_disruptions(&self, count: u32) {
        let budget = json!({
            "apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "metadata": {"name": "web"},
            "spec": {"minAvailable": 1, "selector": {"matchLabels": {"app": "web"}}},
            "status": {"observedGeneration": 1, "disruptionsAllowed": count, "currentHealthy": 1 + count, "desiredHealthy": 1, "expectedPods": 1},
        });
        self.put(&self.name, budget).await;
    }
}

#[tokio::test]
async fn it_drains_installs_reboots_and_uncordons_though_it_dies_at_every_step() {
    let mut bench = Bench::start().await;
    bench.guard_a_pod().await;

    bench.offer(&revision("b"), 511, "").await;
    bench
        .says(State::Working, "has not given the payload")
        .await;
    assert!(!bench.is_cordoned().await);
    bench.boot().await;

    bench.tell(&revision("b")).await;
    bench.says(State::Working, "web cannot be evicted").await;
    assert!(bench.is_cordoned().await);
    bench.boot().await;

    bench.allow_disruptions(1).await;
    bench.says(State::Working, "web is terminating").await;
    assert_eq!(bench.read("/etc/motd").unwrap(), "a");
    bench.boot().await;

    let pods = Api::<Pod>::namespaced(bench.server.client(), &bench.name);
    pods.delete("web", &DeleteParams::default().grace_period(0))
        .await
        .unwrap();
    bench.reboot().await;
    assert_eq!(bench.read("/etc/motd").unwrap(), "b");
    let update = bench.says(State::Working, "waiting for the kubelet").await;
    assert_eq!(update.current.unwrap(), "a");
    assert!(bench.is_cordoned().await);
    bench.boot().await;

    bench.become_ready().await;
    bench.is_done("b").await;
    assert!(!bench.is_cordoned().await);
    assert_eq!(bench.reboots.load(Ordering::SeqCst), 0);
}

#[tokio::test]
async fn a_new_mirror_needs_no_reboot_and_anothers_cordon_stays() {
    let mut bench = Bench::start().await;
    bench.patch(json!({"spec": {"unschedulable": true}})).await;
    bench
        .tell(&with_files("b", &[("/etc/motd", "a"), (MIRROR, "x")]))
        .await;
    bench.is_done("b").await;
    assert_eq!(bench.read(MIRROR).unwrap(), "x");
    assert_eq!(bench.reboots.load(Ordering::SeqCst), 0);
    assert!(bench.is_cordoned().await);
}

#[tokio::test]
async fn an_update_withdrawn_during_the_drain_only_uncordons() {
    let mut bench = Bench::start().await;
    bench.guard_a_pod().await;
    bench.tell(&revision("b")).await;
    bench.says(State::Working, "draining").await;
    bench.tell(&revision("a")).await;
    bench.is_done("a").await;
    assert!(!bench.is_cordoned().await);
    assert_eq!(bench.reboots.load(Ordering::SeqCst), 0);
}

#[tokio::test]
async fn a_drain_ends_at_its_timeout() {
    let mut bench = Bench::start().await;
    bench.guard_a_pod().await;
    bench.offer(&revision("b"), 200, "1").await;
    bench.reboot().await;
    assert_eq!(bench.read("/etc/motd").unwrap(), "b");
}

#[tokio::test]
async fn a_payload_that_cannot_be_written_is_refused_before_the_drain() {
    let mut bench = Bench::start().await;
    fs::create_dir(bench.disk.path().join("taken")).unwrap();
    bench.tell(&with_files("b", &[("/taken", "")])).await;
    bench.says(State::Degraded, "cannot write /taken").await;
    assert!(!bench.is_cordoned().await);

    bench.tell(&revision("a")).await;
    bench.is_done("a").await;
    assert_eq!(bench.reboots.load(Ordering::SeqCst), 0);
}

#[tokio::test]
async fn a_failed_install_degrades_the_node_until_the_change_is_reverted() {
    let mut bench = Bench::start().await;
    bench.guard_a_pod().await;
    bench.tell(&with_files("b", &[("/taken", "")])).await;
    bench.says(State::Working, "draining").await;
    fs::create_dir(bench.disk.path().join("taken")).unwrap();
    let pods = Api::<Pod>::namespaced(bench.server.client(), &bench.name);
    let at_once = DeleteParams::default().grace_period(0);
    pods.delete("web", &at_once).await.unwrap();
    bench.says(State::Degraded, "cannot write /taken").await;
    assert!(bench.is_cordoned().await);

    bench.tell(&revision("a")).await;
    bench.reboot().await;
    bench.says(State::Degraded, "waiting for the kubelet").await;
    bench.become_ready().await;
    bench.is_done("a").await;
    assert!(!bench.is_cordoned().await);
}

#[tokio::test]
async fn a_disk_left_half_written_is_put_right_even_for_the_old_revision() {
    let mut bench = Bench::start().await;
    bench.agent.shutdown().await;
    fs::write(bench.disk.path().join("etc/motd"), "b").unwrap();
    bench
        .patch(json!({"metadata": {"annotations": {ON_DISK: PARTIAL}}}))
        .await;
    bench.tell(&revision("a")).await;
    bench.boot().await;
    bench.reboot().await;
    assert_eq!(bench.read("/etc/motd").unwrap(), "a");
}
