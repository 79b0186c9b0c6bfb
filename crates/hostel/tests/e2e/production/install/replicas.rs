//! Operators started as their Deployment says, under the installed roles.

use std::path::PathBuf;

use hostel_api::node_pool::NodePool;
use hostel_control_plane::Credential;
use hostel_reconcile::Connection;
use hostel_testkit::eventually;
use k8s_openapi::{
    ByteString, api::core::v1::Secret,
    apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition,
};
use kube::ResourceExt;
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use serde_json::{Value, json};
use tokio::process::Child;

use super::{
    NAMESPACE, OPERATOR,
    bench::{Bench, hostel},
    holder,
};

const CA: &str = "hostel-ignition-ca";
const CLUSTER: &str = "
apiVersion: hypershift.openshift.io/v1beta1
kind: HostedCluster
metadata: {name: demo}
spec: {release: {image: 1.34.3}, platform: {type: None}}";
const POOL: &str = "
apiVersion: hypershift.openshift.io/v1beta1
kind: NodePool
metadata: {name: late}
spec: {clusterName: demo, release: {image: 1.34.3}, management: {upgradeType: InPlace}, platform: {type: None}}";

pub struct Replica {
    process: Child,
    log: PathBuf,
}

impl Replica {
    pub async fn start(bench: &Bench, namespace: &str, name: &str, flags: &str) -> Self {
        Self::of(bench, namespace, OPERATOR, name, flags).await
    }

    pub async fn of(
        bench: &Bench,
        namespace: &str,
        deployment: &str,
        name: &str,
        flags: &str,
    ) -> Self {
        let path = |extension: &str| bench.scratch.path().join(name).with_extension(extension);
        let account = format!("system:serviceaccount:{namespace}:{OPERATOR}");
        std::fs::write(
            path("kubeconfig"),
            bench.server.kubeconfig_as(&account, &[]),
        )
        .unwrap();
        let container = bench
            .pod_spec_of(namespace, deployment)
            .await
            .containers
            .remove(0);
        let args = container.args.unwrap().into_iter();
        let env = container.env.unwrap().into_iter();
        let process = hostel()
            .args(args.filter(|arg| !arg.starts_with("--metrics-address")))
            .args([
                "--metrics-address=127.0.0.1:0",
                "--ignition-listen=127.0.0.1:0",
            ])
            .args(flags.split_whitespace())
            .envs(env.map(|variable| (variable.name, variable.value.unwrap())))
            .env("HOSTEL_CACHE", path("cache"))
            .env("KUBECONFIG", path("kubeconfig"))
            .stderr(std::fs::File::create(path("log")).unwrap())
            .spawn();
        Self {
            process: process.unwrap(),
            log: path("log"),
        }
    }

    /// Waits for a message that starts with `words`, and returns the rest of it.
    pub async fn says(&self, words: &str) -> String {
        eventually(&format!("the message {words:?}"), || async {
            let log = std::fs::read_to_string(&self.log).unwrap();
            assert!(!log.contains("forbidden"), "{log}");
            let mut lines = log
                .split_inclusive('\n')
                .filter(|line| line.ends_with('\n'));
            lines.find_map(|line| {
                let entry: Value = serde_json::from_str(line).expect(line);
                Some(entry["message"].as_str()?.strip_prefix(words)?.to_owned())
            })
        })
        .await
    }

    async fn identity(&self) -> String {
        let rest = self.says("standing by").await;
        rest.rsplit(' ').next().unwrap().to_owned()
    }

    async fn page(&self, path: &str) -> String {
        let url = self.says("metrics are at ").await;
        get(url.trim_end_matches("/metrics"), None, path)
            .await
            .unwrap()
    }

    async fn serves_ignition_under(&self, authority: &ByteString) {
        let url = format!(
            "https://{}",
            self.says("the Ignition server listens on ").await
        );
        eventually("a certificate from the CA", || {
            get(&url, Some(authority), "/healthz")
        })
        .await;
    }

    fn signal(&self, signal: Signal) {
        kill(
            Pid::from_raw(self.process.id().unwrap().try_into().unwrap()),
            signal,
        )
        .unwrap();
    }

    pub async fn stop(&mut self) {
        self.signal(Signal::SIGTERM);
        assert!(self.process.wait().await.unwrap().success());
        self.says("").await;
    }
}

impl Drop for Replica {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let log = std::fs::read_to_string(&self.log).unwrap_or_default();
            eprintln!("--- {}\n{log}", self.log.display());
        }
    }
}

async fn get(url: &str, authority: Option<&ByteString>, path: &str) -> Option<String> {
    let kubeconfig = json!({
        "current-context": "it",
        "contexts": [{"name": "it", "context": {"cluster": "it"}}],
        "clusters": [{"name": "it", "cluster": {"server": url, "certificate-authority-data": authority}}],
    });
    let server = Connection::from_kubeconfig(&kubeconfig.to_string())
        .await
        .unwrap();
    let request = hyper::Request::get(path).body(Vec::new()).unwrap();
    server.client().request_text(request).await.ok()
}

pub async fn serve_together_and_lead_in_turn(bench: &Bench) {
    let api = &bench.api;
    let pools = api.get::<CustomResourceDefinition>("", "nodepools.hypershift.openshift.io");
    let pools = pools.await.unwrap().unwrap();
    api.delete_guarded(&pools).await.unwrap();
    let all = hostel_api::crds::management().len();
    let missing = || async { (bench.definitions().await.len() < all).then_some(()) };
    eventually("the CRD to go", missing).await;

    let mut first = Replica::start(bench, NAMESPACE, "first", "--lease-seconds 15").await;
    first.says("the operator is running").await;
    assert_eq!(bench.definitions().await.len(), all);
    let mut second = Replica::start(bench, NAMESPACE, "second", "--lease-seconds 3600").await;
    second.says("standing by").await;
    assert_eq!(holder(api).await, Some(first.identity().await));
    assert!(first.page("/metrics").await.contains("\nhostel_leader 1\n"));
    assert!(
        second
            .page("/metrics")
            .await
            .contains("\nhostel_leader 0\n")
    );
    second.page("/readyz").await;
    share_one_authority(bench, [&first, &second]).await;

    first.signal(Signal::SIGSTOP);
    bench.server.apply_yaml("default", CLUSTER).await;
    second.says("the operator is running").await;
    second.says("HostedCluster default/demo").await;

    // The second's Lease would last an hour, so only a handover lets the third lead.
    let mut third = Replica::start(bench, NAMESPACE, "third", "").await;
    third.says("standing by").await;
    second.stop().await;
    third.says("the operator is running").await;
    third.stop().await;

    // The first wakes to work that is waiting and a Lease that is free, and touches neither.
    bench.server.apply_yaml("default", POOL).await;
    let pool = || async {
        api.get::<NodePool>("default", "late")
            .await
            .unwrap()
            .unwrap()
    };
    let before = pool().await;
    first.signal(Signal::SIGCONT);
    assert_eq!(first.process.wait().await.unwrap().code(), Some(1));
    first.says("no longer the leader").await;
    assert_eq!(pool().await.resource_version(), before.resource_version());
    assert_eq!(holder(api).await, None);
    api.delete(&before).await.unwrap();
}

async fn share_one_authority(bench: &Bench, replicas: [&Replica; 2]) {
    let stored = || async { bench.api.get::<Secret>(NAMESPACE, CA).await.unwrap() };
    let original = stored().await.unwrap();
    bench.api.delete(&original).await.unwrap();
    let restored = eventually("the CA to be put back", stored).await;
    assert!(restored.data == original.data);
    for replica in replicas {
        replica
            .serves_ignition_under(&restored.data.as_ref().unwrap()["tls.crt"])
            .await;
    }

    let other = Credential::new_authority("other", jiff::Timestamp::now()).unwrap();
    let [certificate, key] = [other.certificate, other.key].map(|pem| ByteString(pem.into()));
    let patch = json!({"data": {"tls.crt": certificate, "tls.key": key}});
    bench.api.patch(&restored, patch).await.unwrap();
    for replica in replicas {
        replica.serves_ignition_under(&certificate).await;
    }
}
