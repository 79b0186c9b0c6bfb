//! One API server, through kubectl and through a typed connection.

use std::path::PathBuf;

use hostel_api::{capi::Machine, conditions, node_pool::NodePool};
use hostel_packages::BUSYBOX_IMAGE;
use hostel_reconcile::{Connection, Filter};
use hostel_testkit::eventually;
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::ResourceExt;
use serde_json::json;
use tokio::process::Command;

use super::{Host, Ran, run};

pub struct Cluster {
    pub api: Connection,
    pub kubeconfig: PathBuf,
    kubectl: PathBuf,
    namespace: &'static str,
}

impl Cluster {
    pub(super) async fn new(
        host: &Host,
        kubeconfig: &str,
        name: &str,
        namespace: &'static str,
    ) -> Self {
        let path = host.scratch().join(format!("{name}.kubeconfig"));
        std::fs::write(&path, kubeconfig).unwrap();
        Self {
            api: Connection::from_kubeconfig(kubeconfig).await.unwrap(),
            kubeconfig: path,
            kubectl: host.kubectl.clone(),
            namespace,
        }
    }

    /// The same server, with other `credentials` of a kubeconfig's user.
    pub async fn with_user(&self, host: &Host, name: &str, credentials: serde_json::Value) -> Self {
        let mut kubeconfig = json!(kube::config::Kubeconfig::read_from(&self.kubeconfig).unwrap());
        kubeconfig["users"][0]["user"] = credentials;
        host.cluster(name, &kubeconfig.to_string()).await
    }

    /// kubectl with the words of `arguments`.
    pub fn command(&self, arguments: &str) -> Command {
        let mut command = Command::new(&self.kubectl);
        command
            .env("KUBECONFIG", &self.kubeconfig)
            .env("KUBECACHEDIR", self.kubeconfig.with_extension("cache"));
        command
            .args(["-n", self.namespace])
            .args(arguments.split_whitespace())
            .kill_on_drop(true);
        command
    }

    pub async fn kubectl(&self, arguments: &str) -> Ran {
        run(&mut self.command(arguments), "").await
    }

    /// `kubectl apply` of YAML or JSON.
    pub async fn apply(&self, manifests: impl ToString) {
        run(&mut self.command("apply -f -"), &manifests.to_string())
            .await
            .ok();
    }

    /// Runs a shell script in a pod.
    pub async fn exec(&self, pod: &str, script: &str) -> Ran {
        run(
            self.command(&format!("exec {pod} -- sh -c")).arg(script),
            "",
        )
        .await
    }

    /// Starts a busybox pod with label `app=NAME` on `node`, with the node's root at /host, and waits until it can be entered.
    pub async fn start_pod(&self, name: &str, node: &str, script: &str) {
        self.apply(json!({
            "apiVersion": "v1", "kind": "Pod",
            "metadata": {"name": name, "labels": {"app": name}},
            "spec": {
                "nodeName": node,
                "terminationGracePeriodSeconds": 0,
                "volumes": [{"name": "host", "hostPath": {"path": "/"}}],
                "containers": [{
                    "name": "main", "image": BUSYBOX_IMAGE, "command": ["sh", "-c", script],
                    "volumeMounts": [{"name": "host", "mountPath": "/host"}],
                }],
            },
        }))
        .await;
        eventually(&format!("pod {name} to run"), || async {
            let pod = self.api.get::<Pod>("default", name).await.ok()??;
            (pod.status?.phase? == "Running" && self.exec(name, "true").await.code == Some(0))
                .then_some(())
        })
        .await;
    }

    /// Waits until there are exactly `count` Nodes, all Ready, and returns their sorted names.
    pub async fn ready_nodes(&self, count: usize) -> Vec<String> {
        eventually(&format!("{count} Ready nodes"), || async {
            let nodes = self.api.list::<Node>(Filter::default()).await.ok()?;
            let is_ready = |node: &Node| {
                let mut conditions = node
                    .status
                    .iter()
                    .flat_map(|status| status.conditions.iter().flatten());
                conditions.any(|condition| condition.type_ == "Ready" && condition.status == "True")
            };
            (nodes.len() == count && nodes.iter().all(is_ready))
                .then(|| nodes.iter().map(ResourceExt::name_any).collect())
        })
        .await
    }

    /// On the management cluster: waits until the pool has acted on its spec and is in no rollout.
    pub async fn settled_pool(&self, name: &str, count: usize) {
        eventually(&format!("pool {name} to settle"), || async {
            let pool = self.api.get::<NodePool>("clusters", name).await.ok()??;
            let status = pool.status?;
            let current = conditions::find(&status.conditions, "Ready")?.observed_generation
                == pool.metadata.generation;
            let [ready, updating] = ["Ready", "UpdatingConfig"]
                .map(|kind| conditions::is_true(&status.conditions, kind));
            (current && ready && !updating && usize::try_from(status.replicas) == Ok(count))
                .then_some(())
        })
        .await;
    }

    /// On the management cluster: the sorted names and UIDs of the Machines of hosted cluster `name`.
    pub async fn machines(&self, name: &str) -> Vec<(String, String)> {
        let machines = self
            .api
            .list::<Machine>(Filter::namespace(format!("clusters-{name}")))
            .await
            .unwrap();
        machines
            .iter()
            .map(|machine| (machine.name_any(), machine.uid().unwrap()))
            .collect()
    }
}
