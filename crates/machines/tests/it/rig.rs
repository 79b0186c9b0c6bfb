//! One HostedCluster with a pool's worth of objects, and shorthand for driving it.

use std::sync::{Arc, OnceLock};

use hostel_api::capi::{Machine, MachineDeployment, condition};
use hostel_api::conditions::Condition;
use hostel_api::infra::LocalMachine;
use hostel_api::names;
use hostel_machines::Providers;
use hostel_reconcile::{Connection, Filter, Guests, Object};
use hostel_testkit::{ApiServer, eventually};
use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;
use serde_json::{Value, json};

use crate::fake::Fake;

/// Has a dot, which a node name made from it must not have.
pub const POOL: &str = "my.pool";

pub fn connect(server: &ApiServer) -> Connection {
    Connection::from_config(server.config()).unwrap()
}

pub async fn operate(management: Connection, fake: Arc<Fake>) {
    let guests = Guests::new(&management);
    hostel_machines::run(
        management,
        guests,
        Providers::default().with::<LocalMachine>(fake),
    )
    .await;
}

/// The controllers watch all namespaces, so tests that share a server share one set of them.
fn shared_operator(server: &'static ApiServer) -> Arc<Fake> {
    static FAKE: OnceLock<Arc<Fake>> = OnceLock::new();
    let start = || {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()
            .unwrap();
        let _inside = runtime.enter();
        let (management, fake) = (connect(server), Arc::new(Fake::new(connect(server))));
        let provider = Arc::clone(&fake);
        std::thread::spawn(move || runtime.block_on(operate(management, provider)));
        fake
    };
    Arc::clone(FAKE.get_or_init(start))
}

pub struct Rig<'a> {
    pub server: &'a ApiServer,
    pub api: Connection,
    pub fake: Arc<Fake>,
    /// Holds the HostedCluster `guest`.
    pub home: String,
    /// The control plane namespace.
    pub namespace: String,
}

impl<'a> Rig<'a> {
    pub async fn shared(prefix: &str) -> Rig<'static> {
        let server = ApiServer::shared().await;
        Rig::on(server, shared_operator(server), prefix).await
    }

    pub async fn on(server: &'a ApiServer, fake: Arc<Fake>, prefix: &str) -> Self {
        let home = server.namespace(prefix).await;
        let namespace = names::control_plane_namespace(&home, "guest");
        let rig = Self {
            server,
            api: connect(server),
            fake,
            home,
            namespace,
        };
        let cluster = json!({
            "apiVersion": "hypershift.openshift.io/v1beta1",
            "kind": "HostedCluster",
            "metadata": {"name": "guest"},
            "spec": {"release": {"image": "1.34.3"}, "platform": {"type": "Local"}},
            "status": {"kubeconfig": {"name": "kubeconfig"}},
        });
        rig.publish_kubeconfig(&server.kubeconfig()).await;
        server.apply_yaml(&rig.home, &cluster.to_string()).await;
        rig.apply(
            json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": rig.namespace}}),
        )
        .await;
        rig.apply(
            json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "default"}}),
        )
        .await;
        for (name, value) in [
            ("works", "works"),
            ("newer", "works"),
            ("silent", "silent"),
            ("hangs", "hangs"),
            ("full", "full"),
        ] {
            rig.apply(secret(name, "value", value)).await;
        }
        rig.apply(json!({
            "apiVersion": "infrastructure.hostel.dev/v1alpha1",
            "kind": "LocalMachineTemplate",
            "metadata": {"name": "small"},
            "spec": {"template": {"spec": {"simulated": true, "instanceType": "m5.large"}}},
        }))
        .await;
        rig
    }

    pub async fn publish_kubeconfig(&self, text: &str) {
        self.server
            .apply_yaml(
                &self.home,
                &secret("kubeconfig", "kubeconfig", text).to_string(),
            )
            .await;
    }

    pub async fn apply(&self, object: Value) {
        self.server
            .apply_yaml(&self.namespace, &object.to_string())
            .await;
    }

    /// Applies a MachineDeployment or MachineSet whose hosts boot from the Secret `data`.
    pub async fn pool(&self, kind: &str, name: &str, replicas: i32, data: &str) {
        self.apply(pool(kind, name, replicas, data)).await;
    }

    /// A MachineDeployment whose Machines are all available.
    pub async fn running(&self, replicas: i32) -> Vec<Machine> {
        self.pool("MachineDeployment", POOL, replicas, "works")
            .await;
        self.settled(replicas).await
    }

    pub async fn get<K: Object>(&self, name: &str) -> Option<K> {
        self.api.get(&self.namespace, name).await.unwrap()
    }

    pub async fn all<K: Object>(&self) -> Vec<K> {
        self.api
            .list(Filter {
                namespace: Some(self.namespace.clone()),
                ..Filter::default()
            })
            .await
            .unwrap()
    }

    pub async fn node(&self, name: &str) -> Option<Node> {
        self.api.get("", name).await.unwrap()
    }

    pub async fn edit(&self, spec: Value) {
        let deployment = self.get::<MachineDeployment>(POOL).await.unwrap();
        self.api
            .patch(&deployment, json!({"spec": spec}))
            .await
            .unwrap();
    }

    pub async fn boot_from(&self, data: &str) {
        self.edit(json!({"template": {"spec": {"bootstrap": {"dataSecretName": data}}}}))
            .await;
    }

    /// Waits until the deployment reports that it has finished, and checks the report.
    pub async fn settled(&self, replicas: i32) -> Vec<Machine> {
        eventually("the deployment to settle", || async {
            let deployment = self.get::<MachineDeployment>(POOL).await?;
            let status = deployment.status?;
            let counters = [
                status.replicas,
                status.available_replicas,
                status.up_to_date_replicas,
            ];
            (status.observed_generation == deployment.metadata.generation
                && counters == [Some(replicas); 3])
                .then_some(())
        })
        .await;
        let machines = self.all::<Machine>().await;
        assert_eq!(machines.len(), usize::try_from(replicas).unwrap());
        assert!(machines.iter().all(|machine| machine.is(condition::READY)));
        assert_eq!(self.hosts(), names_of(&machines));
        machines
    }

    /// Waits for a condition on the current generation whose reason or message contains `text`.
    pub async fn says<K: Object>(&self, name: &str, kind: &str, text: &str) -> Condition {
        eventually(&format!("{kind} of {name} to say {text:?}"), || async {
            let object = self.get::<K>(name).await?;
            let conditions: Vec<Condition> =
                serde_json::from_value(json!(object)["status"]["conditions"].take()).ok()?;
            conditions.into_iter().find(|found| {
                found.type_ == kind
                    && found.observed_generation == object.meta().generation
                    && (found.reason == text || found.message.contains(text))
            })
        })
        .await
    }

    pub async fn gone<K: Object>(&self, name: &str) {
        eventually(&format!("{name} to go"), || async {
            self.get::<K>(name).await.is_none().then_some(())
        })
        .await;
    }

    pub fn hosts(&self) -> Vec<String> {
        let state = self.fake.state.lock();
        state
            .hosts
            .iter()
            .filter(|id| id.namespace == self.namespace)
            .map(|id| id.name.clone())
            .collect()
    }

    pub fn peak(&self) -> usize {
        self.fake.state.lock().peak[&self.namespace]
    }

    pub async fn set_ready(&self, node: &str, status: &str) {
        let condition = json!({"type": "Ready", "status": status, "lastTransitionTime": "2020-01-01T00:00:00Z"});
        let node = self.node(node).await.unwrap();
        self.api
            .patch_subresource(
                &node,
                "status",
                json!({"status": {"conditions": [condition]}}),
            )
            .await
            .unwrap();
    }
}

impl Drop for Rig<'_> {
    fn drop(&mut self) {
        let mut violations = self.fake.state.lock().violations.clone();
        violations.retain(|(id, _)| id.namespace == self.namespace);
        assert!(
            violations.is_empty() || std::thread::panicking(),
            "{violations:?}"
        );
    }
}

pub fn secret(name: &str, key: &str, value: &str) -> Value {
    json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "stringData": {key: value}})
}

pub fn pool(kind: &str, name: &str, replicas: i32, data: &str) -> Value {
    json!({
        "apiVersion": "cluster.x-k8s.io/v1beta2",
        "kind": kind,
        "metadata": {"name": name},
        "spec": {
            "clusterName": "infra",
            "replicas": replicas,
            "selector": {"matchLabels": {"pool": name}},
            "template": {
                "metadata": {"labels": {"pool": name}, "annotations": {hostel_api::keys::NODE_POOL: format!("clusters/{name}")}},
                "spec": {
                    "clusterName": "infra",
                    "bootstrap": {"dataSecretName": data},
                    "infrastructureRef": {"apiGroup": "infrastructure.hostel.dev", "kind": "LocalMachineTemplate", "name": "small"},
                },
            },
        },
    })
}

pub fn health_check(checks: Value, limit: Value) -> Value {
    json!({
        "apiVersion": "cluster.x-k8s.io/v1beta2",
        "kind": "MachineHealthCheck",
        "metadata": {"name": POOL},
        "spec": {
            "clusterName": "infra",
            "selector": {"matchLabels": {"pool": POOL}},
            "checks": checks,
            "remediation": {"triggerIf": {"unhealthyLessThanOrEqualTo": limit}},
        },
    })
}

pub fn names_of(machines: &[Machine]) -> Vec<String> {
    machines.iter().map(ResourceExt::name_any).collect()
}
