//! One API server with upstream's definitions, which can pass for each platform.

use std::{path::Path, sync::Arc};

use hostel_api::{conditions::Condition, keys, manifest};
use hostel_numa::{install, platform::Choice};
use hostel_reconcile::{Connection, Guests, Object};
use hostel_testkit::{ApiServer, Options, eventually};
use k8s_openapi::api::core::v1::Node;
use serde_json::{Value, json};
use tokio::{sync::OnceCell, task::JoinSet};

pub const NAMESPACE: &str = keys::SYSTEM_NAMESPACE;
pub const IMAGE: &str = "registry.example/hostel:1";
const POOL_LABEL: &str = "example.com/pool";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Platform {
    Hostel,
    HyperShift,
    OpenShift,
    Kubernetes,
}

pub struct World {
    pub server: &'static ApiServer,
    pub admin: Connection,
}

/// Applies the operator's manifests, and returns a connection with its account's rights alone.
pub async fn install_operator(server: &ApiServer) -> Connection {
    for object in install::manifests(NAMESPACE, IMAGE, &[]).unwrap() {
        server.apply_yaml("", &object.to_string()).await;
    }
    let operator = as_operator(server);
    eventually("the operator's rights", || async {
        operator.list::<Node>(Default::default()).await.ok()
    })
    .await;
    operator
}

fn as_operator(server: &ApiServer) -> Connection {
    let account = format!("system:serviceaccount:{NAMESPACE}:{}", install::NAME);
    Connection::new(server.client_as(&account, &[]))
}

pub async fn install_upstream(server: &ApiServer, upstream: &Path, names: &[&str]) {
    let read = |name: &&str| {
        let documents = manifest::read_file(&upstream.join(format!("crds/{name}.yaml"))).unwrap();
        documents[0].decode().unwrap()
    };
    server.install_crds(names.iter().map(read).collect()).await;
}

pub const OPENSHIFT_KINDS: [&str; 2] = [
    "machineconfigpools.machineconfiguration.openshift.io",
    "kubeletconfigs.machineconfiguration.openshift.io",
];

async fn start(upstream: &Path) -> ApiServer {
    let crds = vec![
        hostel_api::crds::hosted_cluster(),
        hostel_api::crds::node_pool(),
    ];
    let server = ApiServer::start(Options {
        crds,
        ..Options::default()
    })
    .await;
    install_operator(&server).await;
    install_upstream(&server, upstream, &OPENSHIFT_KINDS).await;
    let numa = [
        "numaresourcesoperators.nodetopology.openshift.io",
        "numaresourcesschedulers.nodetopology.openshift.io",
        "noderesourcetopologies.topology.node.k8s.io",
    ];
    install_upstream(&server, upstream, &numa).await;
    let misnamed = "{apiVersion: nodetopology.openshift.io/v1, kind: NUMAResourcesOperator, metadata: {name: x}}";
    eventually(
        "upstream's definitions to take the place of ours",
        || async {
            let refusal = server.try_apply_yaml("", misnamed).await.err()?;
            refusal.to_string().contains("singleton").then_some(())
        },
    )
    .await;
    server
}

impl World {
    /// `None` without upstream's files. A cluster has one operator, so tests take turns.
    pub async fn take() -> Option<(Self, tokio::sync::MutexGuard<'static, ()>)> {
        static SERVER: OnceCell<ApiServer> = OnceCell::const_new();
        static TURN: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());
        let upstream = hostel_testkit::upstream()?;
        let turn = TURN.lock().await;
        let server = SERVER.get_or_init(|| start(&upstream)).await;
        let world = Self {
            server,
            admin: Connection::new(server.client()),
        };
        for name in ["clusters", "clusters-c", "openshift-config-managed"] {
            world
                .apply("v1", "Namespace", json!({"metadata": {"name": name}}))
                .await;
        }
        Some((world, turn))
    }

    pub async fn apply(&self, api: &str, kind: &str, mut object: Value) {
        (object["apiVersion"], object["kind"]) = (api.into(), kind.into());
        self.server
            .apply_yaml("clusters", &object.to_string())
            .await;
    }

    /// The operator runs until the set is dropped.
    pub async fn run(&self, platform: Platform) -> JoinSet<()> {
        let choice = match platform {
            Platform::Hostel => return self.host_itself().await,
            Platform::HyperShift => Choice::Hosted,
            Platform::OpenShift => Choice::OpenShift,
            Platform::Kubernetes => kubernetes(),
        };
        run_inside(as_operator(self.server), choice)
    }

    async fn host_itself(&self) -> JoinSet<()> {
        let secret = json!({"metadata": {"name": "admin"}, "stringData": {"kubeconfig": self.server.kubeconfig()}});
        self.apply("v1", "Secret", secret).await;
        let cluster = json!({
            "metadata": {"name": "c"},
            "spec": {"release": {"image": "1.34.3"}, "platform": {"type": "Local"}},
            "status": {"kubeconfig": {"name": "admin"}},
        });
        self.apply("hypershift.openshift.io/v1beta1", "HostedCluster", cluster)
            .await;
        let management = Connection::new(self.server.client());
        let guests = Guests::new(&management);
        let mut tasks = JoinSet::new();
        tasks.spawn(hostel_numa::run(management, guests, |_| {
            Arc::new(IMAGE.to_owned())
        }));
        tasks
    }

    /// Makes a pool as the platform has them, and returns the label of its nodes.
    pub async fn add_pool(&self, platform: Platform, name: &str) -> Value {
        let labels = match platform {
            Platform::Hostel | Platform::HyperShift => json!({keys::NODE_POOL: name}),
            Platform::OpenShift => json!({format!("node-role.kubernetes.io/{name}"): ""}),
            Platform::Kubernetes => json!({POOL_LABEL: name}),
        };
        match platform {
            Platform::Hostel => {
                let spec = json!({
                    "clusterName": "c", "release": {"image": "1.34.3"}, "replicas": 0,
                    "management": {"upgradeType": "Replace"}, "platform": {"type": "Local", "local": {}},
                });
                let pool = json!({"metadata": {"name": name}, "spec": spec});
                self.apply("hypershift.openshift.io/v1beta1", "NodePool", pool)
                    .await;
            }
            Platform::OpenShift => {
                self.machine_config_pool(name, json!({"nodeSelector": {"matchLabels": labels}}))
                    .await
            }
            Platform::HyperShift | Platform::Kubernetes => {
                self.apply(
                    "v1",
                    "Node",
                    json!({"metadata": {"name": name, "labels": labels}}),
                )
                .await;
            }
        }
        labels
    }

    pub async fn machine_config_pool(&self, name: &str, spec: Value) {
        let pool = json!({"metadata": {"name": name, "labels": {"pool": name}}, "spec": spec});
        self.apply(
            "machineconfiguration.openshift.io/v1",
            "MachineConfigPool",
            pool,
        )
        .await;
    }

    /// Sets a pool's topology manager as the platform does. Returns the annotations that its group then needs.
    pub async fn configure_kubelets(&self, platform: Platform, pool: &str, policy: &str) -> Value {
        let config = json!({
            "apiVersion": "machineconfiguration.openshift.io/v1", "kind": "KubeletConfig", "metadata": {"name": pool},
            "spec": {"machineConfigPoolSelector": {"matchLabels": {"pool": pool}}, "kubeletConfig": {"topologyManagerPolicy": policy}},
        });
        let namespace = match platform {
            Platform::Hostel => "clusters-c",
            Platform::HyperShift => "openshift-config-managed",
            Platform::OpenShift => {
                self.server.apply_yaml("", &config.to_string()).await;
                return json!({});
            }
            Platform::Kubernetes => return json!({"hostel.dev/topology-manager-policy": policy}),
        };
        let labels = json!({keys::NODE_POOL: pool, keys::KUBELET_CONFIG: "true"});
        let copy = json!({"metadata": {"namespace": namespace, "name": pool, "labels": labels}, "data": {"config": config.to_string()}});
        self.apply("v1", "ConfigMap", copy).await;
        json!({})
    }

    pub async fn get<K: Object>(&self, namespace: &str, name: &str) -> Option<K> {
        self.admin.get(namespace, name).await.unwrap()
    }

    pub async fn remove<K: Object>(&self, name: &str) {
        if let Some(object) = self.get::<K>("", name).await {
            self.admin.delete(&object).await.unwrap();
        }
    }

    /// Waits until condition `kind` is true for the object's present spec and its message has `words`.
    /// Returns the status.
    pub async fn reaches<K: Object>(
        &self,
        name: &str,
        kind: &str,
        reason: &str,
        words: &str,
    ) -> Value {
        let last = parking_lot::Mutex::new(String::new());
        eventually(&format!("{kind} with {reason} and {words:?}"), || async {
            let object: K = self.get("", name).await?;
            let status = json!(object)["status"].take();
            let conditions: Vec<Condition> =
                serde_json::from_value(status["conditions"].clone()).ok()?;
            let holding = conditions.iter().find(|it| it.status == "True")?;
            let seen = format!("{}: {}: {}", holding.type_, holding.reason, holding.message);
            if last.lock().clone() != seen {
                eprintln!("{seen}");
                *last.lock() = seen;
            }
            let is_current = holding.observed_generation == object.meta().generation;
            (is_current
                && holding.type_ == kind
                && holding.reason == reason
                && holding.message.contains(words))
            .then_some(status)
        })
        .await
    }

    /// Plays a workload's controller.
    pub async fn report<K: Object>(&self, name: &str, mut status: Value) {
        let object: K = self.get(NAMESPACE, name).await.unwrap();
        status["observedGeneration"] = json!(object.meta().generation);
        self.admin
            .patch_subresource(&object, "status", json!({"status": status}))
            .await
            .unwrap();
    }
}

pub fn kubernetes() -> Choice {
    Choice::Kubernetes {
        pool_label: POOL_LABEL.to_owned(),
    }
}

pub fn run_inside(cluster: Connection, choice: Choice) -> JoinSet<()> {
    let platform = choice.connect(&cluster);
    let mut tasks = JoinSet::new();
    tasks.spawn(hostel_numa::serve(
        cluster,
        platform,
        NAMESPACE.to_owned(),
        Arc::new(IMAGE.to_owned()),
    ));
    tasks
}
