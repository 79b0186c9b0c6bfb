//! `hostel scaler` against a real API server and the fake OCM, with the permissions that its manual lists.

#[allow(dead_code, reason = "the scaler's own tests use the rest")]
#[path = "../../../scaler/tests/it/ocm_fake/mod.rs"]
mod ocm_fake;
#[path = "../../../scaler/tests/it/permissions.rs"]
mod permissions;

use std::{fs, process::Stdio};

use hostel_api::node_pool::NodePool;
use hostel_reconcile::{Connection, Filter};
use hostel_testkit::{ApiServer, Options, eventually};
use k8s_openapi::api::core::v1::Node;
use kube::{
    Api, ResourceExt,
    api::{ApiResource, DynamicObject, GroupVersionKind},
};
use serde_json::{Value, json};
use tokio::process::{Child, Command};

use self::ocm_fake::{EXTERNAL_ID, FakeOcm, Fault, OFFLINE_TOKEN};
use crate::harness::run;

const NAMESPACE: &str = "instascale-system";
const TEMPLATE: &str = "
apiVersion: hypershift.openshift.io/v1beta1
kind: NodePool
metadata: {name: workers}
spec:
  clusterName: demo
  release: {image: 1.34.3}
  replicas: 0
  management: {upgradeType: Replace}
  platform: {type: Local, local: {simulated: true}}
";

struct Bench {
    server: ApiServer,
    ocm: FakeOcm,
    scratch: tempfile::TempDir,
}

impl Bench {
    async fn start() -> Self {
        let crd = |group: &str, version: &str, kind: &str, scope: &str| {
            let plural = format!("{}s", kind.to_lowercase());
            let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
            let versions =
                json!([{"name": version, "served": true, "storage": true, "schema": schema}]);
            let spec = json!({"group": group, "scope": scope, "names": {"kind": kind, "plural": plural}, "versions": versions});
            serde_json::from_value(
                json!({"metadata": {"name": format!("{plural}.{group}")}, "spec": spec}),
            )
            .unwrap()
        };
        let crds = vec![
            crd(
                "workload.codeflare.dev",
                "v1beta1",
                "AppWrapper",
                "Namespaced",
            ),
            crd("config.openshift.io", "v1", "ClusterVersion", "Cluster"),
        ];
        let bench = Self {
            server: ApiServer::start(Options {
                crds,
                ..Options::default()
            })
            .await,
            ocm: FakeOcm::start(true).await,
            scratch: tempfile::tempdir().unwrap(),
        };
        permissions::grant(&bench.server).await;
        bench
            .apply(
                json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": NAMESPACE}}),
            )
            .await;
        let kubeconfig = bench.server.kubeconfig_as(permissions::USER, &[]);
        fs::write(bench.scratch.path().join("kubeconfig"), kubeconfig).unwrap();
        bench
    }

    async fn apply(&self, manifest: impl ToString) {
        self.server
            .apply_yaml(NAMESPACE, &manifest.to_string())
            .await;
    }

    async fn set_token(&self, token: &str) {
        let secret = json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "instascale-ocm-secret"}, "stringData": {"token": token}});
        self.apply(secret).await;
    }

    /// Always with both of the fake's URLs.
    fn command(&self, flags: &str) -> Command {
        let mut command = Command::new(crate::harness::program_under_test());
        command
            .args(["scaler", "--kubeconfig", "kubeconfig"])
            .args([
                "--ocm-url",
                &self.ocm.url,
                "--ocm-token-url",
                &self.ocm.token_url,
            ])
            .args(flags.split_whitespace())
            .env("HOSTEL_LOG", "info,hostel=trace")
            .current_dir(self.scratch.path())
            .kill_on_drop(true);
        command
    }

    async fn refuses(&self, flags: &str, words: &str) {
        let ran = run(&mut self.command(flags), "").await;
        assert!(!ran.stderr.contains("dummy"), "{}", ran.stderr);
        ran.failed_with(words);
    }

    fn spawn(&self, flags: &str) -> Child {
        let log = fs::File::options()
            .create(true)
            .append(true)
            .open(self.scratch.path().join("log"));
        self.command(flags)
            .stdout(Stdio::null())
            .stderr(log.unwrap())
            .spawn()
            .unwrap()
    }

    fn log(&self) -> String {
        fs::read_to_string(self.scratch.path().join("log")).unwrap_or_default()
    }

    async fn submit(&self, name: &str, instance_type: &str, replicas: u32) {
        let item = json!({"custompodresources": [{"replicas": replicas, "requests": {"cpu": 3}}]});
        self.apply(json!({
            "apiVersion": "workload.codeflare.dev/v1beta1",
            "kind": "AppWrapper",
            "metadata": {"name": name, "labels": {"orderedinstance": instance_type}},
            "spec": {"resources": {"GenericItems": [item]}},
            "status": {"state": "Pending", "conditions": [{"message": "Insufficient resources to dispatch AppWrapper."}]},
        }))
        .await;
    }

    fn wrappers(&self) -> Api<DynamicObject> {
        let kind = GroupVersionKind::gvk("workload.codeflare.dev", "v1beta1", "AppWrapper");
        Api::namespaced_with(
            self.server.client(),
            NAMESPACE,
            &ApiResource::from_gvk(&kind),
        )
    }

    /// Returns the message.
    async fn reaches(&self, name: &str, state: &str) -> String {
        eventually(&format!("{name} to be {state}"), || async {
            let mut annotations = self
                .wrappers()
                .get(name)
                .await
                .unwrap()
                .metadata
                .annotations?;
            (annotations.get("hostel.dev/capacity-state")? == state).then(|| {
                annotations
                    .remove("hostel.dev/capacity-message")
                    .unwrap_or_default()
            })
        })
        .await
    }

    fn pools(&self) -> Vec<Value> {
        let mut pools = self.ocm.state().pools.clone();
        pools.remove("workers");
        pools.into_values().collect()
    }
}

impl Drop for Bench {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("{}", self.log());
        }
    }
}

#[tokio::test]
async fn it_takes_instascale_s_place_and_survives_being_killed() {
    let bench = Bench::start().await;
    refuses_what_cannot_work(&bench).await;
    serves_through_ocm(&bench).await;
    serves_through_node_pools(&bench).await;
}

async fn refuses_what_cannot_work(bench: &Bench) {
    bench
        .refuses(
            "",
            "there is no ConfigMap instascale-system/instascale-config",
        )
        .await;
    bench.apply("{apiVersion: v1, kind: ConfigMap, metadata: {name: instascale-config}, data: {maxScaleoutAllowed: '2'}}").await;
    bench.refuses("", "need OpenShift's MachineSets").await;
    bench.set_token(" ").await;
    bench.refuses("", "needs the key token").await;
    bench.set_token("dummy-revoked").await;
    bench.refuses("", "no ClusterVersion").await;
    let version = json!({"apiVersion": "config.openshift.io/v1", "kind": "ClusterVersion", "metadata": {"name": "version"}, "spec": {"clusterID": EXTERNAL_ID}});
    bench.apply(version).await;
    bench.refuses("", "invalid_grant").await;
    bench.set_token(OFFLINE_TOKEN).await;
    bench
        .refuses("--keep-warm 5m", "cannot be used with OCM")
        .await;
    bench.ocm.state().external_id = "another".to_owned();
    bench.refuses("", "no cluster with the external ID").await;
    bench.ocm.state().external_id = EXTERNAL_ID.to_owned();
}

async fn serves_through_ocm(bench: &Bench) {
    let (cluster, job) = (
        Connection::new(bench.server.client()),
        "0.a-long-name-for-a-job",
    );
    // Killed while OCM has made the pool and not yet said so.
    bench.ocm.fail("POST", [Fault::Hang]);
    bench.submit(job, "m5.xlarge", 2).await;
    let mut scaler = bench.spawn("");
    let pool = eventually("a pool", || async { bench.pools().pop() }).await;
    scaler.kill().await.unwrap();
    assert_eq!(pool["replicas"], 2);
    assert_eq!(pool["aws_node_pool"]["instance_type"], "m5.xlarge");
    assert_eq!(pool["labels"][job], job);

    let mut scaler = bench.spawn("");
    for name in ["one", "two"] {
        let status = json!({"conditions": [{"type": "Ready", "status": "True"}]});
        bench.apply(json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": name, "labels": pool["labels"]}, "status": status})).await;
        // No controller manager is there to lift the taint that a new Node gets.
        let node: Node = cluster.get("", name).await.unwrap().unwrap();
        let untainted = json!({"spec": {"taints": null}});
        cluster.patch(&node, untainted).await.unwrap();
    }
    bench.reaches(job, "Provisioned").await;
    bench.submit("next", "p9.huge", 1).await;
    bench.reaches("next", "Waiting").await;
    assert_eq!(
        (bench.pools(), bench.ocm.state().count("POST")),
        (vec![pool], 1)
    );

    // Killed again, likewise in the middle of the release.
    bench.ocm.fail("DELETE", [Fault::Hang]);
    bench
        .wrappers()
        .delete(job, &Default::default())
        .await
        .unwrap();
    eventually("the pool to go", || async {
        bench.pools().is_empty().then_some(())
    })
    .await;
    scaler.kill().await.unwrap();
    assert_eq!(
        bench.wrappers().get(job).await.unwrap().finalizers(),
        ["hostel.dev/capacity"]
    );

    let mut scaler = bench.spawn("");
    for node in cluster.list::<Node>(Filter::default()).await.unwrap() {
        cluster.delete(&node).await.unwrap();
    }
    eventually("the AppWrapper to go", || async {
        bench
            .wrappers()
            .get_opt(job)
            .await
            .unwrap()
            .is_none()
            .then_some(())
    })
    .await;
    let refusal = bench.reaches("next", "Failed").await;
    assert!(
        refusal.contains("the instance type is not supported"),
        "{refusal}"
    );
    assert!(bench.pools().is_empty());
    scaler.kill().await.unwrap();
    let log = bench.log();
    assert!(!log.contains("dummy") && !log.contains("forbidden"));
}

/// The one API server is the management cluster too.
async fn serves_through_node_pools(bench: &Bench) {
    let mut crds = hostel_api::crds::management();
    crds.retain(|crd| crd.spec.group == "hypershift.openshift.io");
    bench.server.install_crds(crds).await;
    let admin = bench.server.kubeconfig_path();
    let flags = format!(
        "--management-kubeconfig {} --template {NAMESPACE}/workers",
        admin.display()
    );
    bench.refuses(&flags, "workers").await;
    bench.apply(TEMPLATE).await;

    let _scaler = bench.spawn(&flags);
    bench.submit("train", "g4dn.xlarge", 1).await;
    let management = Connection::new(bench.server.client());
    let made = || async {
        let filter = Filter::labels(hostel_scaler::claim::POOL);
        management.list::<NodePool>(filter).await.unwrap().pop()
    };
    let name = eventually("a NodePool", made).await.name_any();

    let mut status = Command::new(crate::harness::program_under_test());
    status.env("HOSTEL_HOME", bench.scratch.path().join("home"));
    status.args(["status", "--kubeconfig"]).arg(admin);
    let text = run(&mut status, "").await.ok();
    assert!(
        text.contains("for AppWrapper instascale-system/train"),
        "{text}"
    );
    let json = run(status.args(["-o", "json"]), "").await.json();
    let pools = json["poolsWithoutCluster"].as_array().unwrap();
    let workloads: Vec<_> = pools
        .iter()
        .map(|pool| (pool["name"].clone(), pool["workload"].clone()))
        .collect();
    let train = json!({"kind": "AppWrapper", "namespace": NAMESPACE, "name": "train"});
    assert_eq!(
        workloads,
        [(json!(name), train), (json!("workers"), Value::Null)]
    );

    bench
        .wrappers()
        .delete("train", &Default::default())
        .await
        .unwrap();
    eventually("the NodePool to go", || async {
        made().await.is_none().then_some(())
    })
    .await;
}
