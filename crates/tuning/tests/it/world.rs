//! A hosted cluster with the tuning controller running, on real API servers. The tests stand in
//! for the node pool and machine controllers, and for the kubelets.

use std::collections::BTreeMap;

use hostel_api::conditions::{self, Condition};
use hostel_api::tuned::{self, NAMESPACE, Profile};
use hostel_api::tuning_status::{Gate, STARTUP_TAINT, Verdict, input_hash};
use hostel_api::{keys, names};
use hostel_reconcile::{Connection, Filter, Guests};
use hostel_testkit::{ApiServer, Options, Writes, eventually};
use hostel_tuning::node::{self, Host};
use k8s_openapi::api::core::v1::{ConfigMap, Node};
use kube::ResourceExt;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::sync::{Mutex as AsyncMutex, MutexGuard, OnceCell};
use tokio::task::JoinSet;

pub fn tuned(name: &str, text: &str, priority: i64, matches: Value) -> String {
    json!({"apiVersion": "tuned.openshift.io/v1", "kind": "Tuned", "metadata": {"name": name}, "spec": {
        "profile": [{"name": name, "data": text}],
        "recommend": [{"profile": name, "priority": priority, "match": matches}],
    }})
    .to_string()
}

pub fn performance(spec: Value) -> String {
    json!({"apiVersion": "performance.openshift.io/v2", "kind": "PerformanceProfile", "metadata": {"name": "fast"}, "spec": spec}).to_string()
}

/// A controller serves every cluster that it sees, so two tests' controllers would meet.
static TURN: AsyncMutex<()> = AsyncMutex::const_new(());
static HOSTED: OnceCell<ApiServer> = OnceCell::const_new();
const NAMESPACE_OF_POOLS: &str = "clusters";

/// One pool, named after its test, in the one hosted cluster.
pub struct World {
    pub pool: &'static str,
    pub namespace: String,
    pub management: Connection,
    pub guest: Connection,
    pub guest_server: &'static ApiServer,
    /// The controller's writes to the management cluster.
    pub writes: Writes,
    server: &'static ApiServer,
    inputs: Mutex<Option<String>>,
    controller: JoinSet<()>,
    agents: Mutex<JoinSet<()>>,
    _turn: MutexGuard<'static, ()>,
}

fn namespace(name: &str) -> Value {
    json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}})
}

async fn apply(server: &ApiServer, place: &str, objects: &[Value]) {
    for object in objects {
        server.apply_yaml(place, &object.to_string()).await;
    }
}

impl World {
    pub async fn new(pool: &'static str) -> Self {
        let turn = TURN.lock().await;
        let server = ApiServer::shared().await;
        let control_plane = names::control_plane_namespace(NAMESPACE_OF_POOLS, "c");
        let start = async || {
            let hosted = ApiServer::start(Options {
                crds: tuned::crds(),
                ..Options::default()
            })
            .await;
            apply(&hosted, "default", &[namespace(NAMESPACE)]).await;
            let secret = json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "admin"}, "stringData": {"kubeconfig": hosted.kubeconfig()}});
            let cluster = json!({"apiVersion": "hypershift.openshift.io/v1beta1", "kind": "HostedCluster", "metadata": {"name": "c"},
                "spec": {"release": {"image": "1.34.3"}, "platform": {"type": "Local"}}, "status": {"kubeconfig": {"name": "admin"}}});
            apply(
                server,
                NAMESPACE_OF_POOLS,
                &[
                    namespace(NAMESPACE_OF_POOLS),
                    namespace(&control_plane),
                    secret,
                    cluster,
                ],
            )
            .await;
            hosted
        };
        let guest_server = HOSTED.get_or_init(start).await;
        let mut world = Self {
            pool,
            namespace: control_plane,
            management: Connection::new(server.client()),
            guest: Connection::new(guest_server.client()),
            guest_server,
            writes: Writes::default(),
            server,
            inputs: Mutex::default(),
            controller: JoinSet::new(),
            agents: Mutex::default(),
            _turn: turn,
        };
        world.restart_controller().await;
        world
    }

    pub async fn restart_controller(&mut self) {
        self.controller.shutdown().await;
        let (client, writes) = self.server.counting_client();
        let connection = Connection::new(client);
        self.controller.spawn(hostel_tuning::run(
            connection.clone(),
            Guests::new(&connection),
        ));
        self.writes = writes;
    }

    /// Sets the pool's tuning and mirrors it, and returns the verdict on it.
    pub async fn tune(&self, tuneds: &[String], profile: Option<String>) -> Option<Verdict> {
        let copies = [
            (
                "tuned",
                "tuned",
                (!tuneds.is_empty()).then(|| tuneds.join("\n---\n")),
            ),
            ("pp", "performanceprofile", profile),
        ];
        let texts: Vec<&str> = copies
            .iter()
            .filter_map(|(.., text)| text.as_deref())
            .collect();
        let references: Vec<_> = (0..texts.len())
            .map(|index| json!({"name": format!("source-{index}")}))
            .collect();
        let pool = json!({"apiVersion": "hypershift.openshift.io/v1beta1", "kind": "NodePool", "metadata": {"name": self.pool}, "spec": {
            "clusterName": "c", "release": {"image": "1.34.3"}, "replicas": 2, "management": {"upgradeType": "Replace"},
            "platform": {"type": "Local", "local": {}}, "tuningConfig": references,
        }});
        apply(self.server, NAMESPACE_OF_POOLS, &[pool]).await;
        for (prefix, role, text) in &copies {
            let name = format!("{prefix}-{}", self.pool);
            let labels = json!({keys::NODE_POOL: self.pool, format!("hypershift.openshift.io/{role}-config"): "true"});
            let copy = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name, "labels": labels}, "data": {"tuning": text}});
            match (text, self.config_map(&name).await) {
                (Some(_), _) => apply(self.server, &self.namespace, &[copy]).await,
                (None, Some(live)) => self.management.delete(&live).await.unwrap(),
                (None, None) => {}
            }
        }
        *self.inputs.lock() = (!texts.is_empty()).then(|| input_hash(texts, None));
        self.verdict().await
    }

    /// Waits as the node pool controller does.
    pub async fn verdict(&self) -> Option<Verdict> {
        let inputs = self.inputs.lock().clone();
        eventually("a verdict", || async {
            match Gate::of(inputs.as_deref(), &self.config_maps().await) {
                Gate::Waiting(_) => None,
                Gate::Untuned => Some(None),
                Gate::Judged(verdict) => Some(Some(verdict)),
            }
        })
        .await
    }

    pub async fn condition(&self, kind: &str, reason: &str, words: &str) -> Condition {
        eventually(&format!("{kind} to say {reason} and {words:?}"), || async {
            let verdict = self.verdict().await?;
            conditions::find(&verdict.conditions, kind)
                .filter(|it| it.reason == reason && it.message.contains(words))
                .cloned()
        })
        .await
    }

    async fn config_maps(&self) -> Vec<ConfigMap> {
        let filter = Filter::labels(format!("{}={}", keys::NODE_POOL, self.pool))
            .in_namespace(&self.namespace);
        self.management.list(filter).await.unwrap()
    }

    pub async fn config_map(&self, name: &str) -> Option<ConfigMap> {
        self.management.get(&self.namespace, name).await.unwrap()
    }

    /// What the pool would roll out, by ConfigMap.
    pub async fn generated(&self) -> BTreeMap<String, Value> {
        let mut maps = self.config_maps().await;
        maps.retain(|map| {
            map.labels()
                .contains_key("hypershift.openshift.io/nto-generated-machine-config")
        });
        maps.into_iter()
            .map(|map| {
                (
                    map.name_any(),
                    serde_saphyr::from_str(&map.data.unwrap()["config"]).unwrap(),
                )
            })
            .collect()
    }

    pub fn node_name(&self, suffix: &str) -> String {
        format!("{}-{suffix}", self.pool)
    }

    /// A Machine and its Node, which has the startup taint and no agent yet.
    pub async fn add_node(&self, suffix: &str) -> String {
        let name = self.node_name(suffix);
        let machine = json!({"apiVersion": "cluster.x-k8s.io/v1beta2", "kind": "Machine",
            "metadata": {"name": name, "annotations": {keys::NODE_POOL: format!("{NAMESPACE_OF_POOLS}/{}", self.pool)}},
            "spec": {"clusterName": "c", "bootstrap": {"dataSecretName": "x"}, "infrastructureRef": {"apiGroup": "a.b", "kind": "K", "name": "x"}},
            "status": {"nodeRef": {"name": name}}});
        apply(self.server, &self.namespace, &[machine]).await;
        let taints = json!([{"key": "theirs", "effect": "NoSchedule"}, {"key": STARTUP_TAINT, "effect": "NoSchedule"}]);
        let node: Node =
            serde_json::from_value(json!({"metadata": {"name": name}, "spec": {"taints": taints}}))
                .unwrap();
        self.guest.create(&node).await.unwrap();
        name
    }

    pub fn as_node(&self, name: &str) -> Connection {
        Connection::new(
            self.guest_server
                .client_as(&format!("system:node:{name}"), &["system:nodes"]),
        )
    }

    pub fn start_agent(&self, name: &str, cpus: u32, kernel_arguments: &[String]) {
        self.agents.lock().spawn(node::run(
            self.as_node(name),
            name.to_owned(),
            Host::paper(cpus, None, kernel_arguments.to_vec()),
        ));
    }

    pub async fn node(&self, name: &str) -> Node {
        self.guest.get("", name).await.unwrap().unwrap()
    }

    /// Waits until the node is to have `profile`.
    pub async fn assigned(&self, node: &str, profile: &str) -> Profile {
        eventually(&format!("{node} to be given {profile}"), || async {
            self.guest
                .get::<Profile>(NAMESPACE, node)
                .await
                .unwrap()
                .filter(|it| it.spec.config.tuned_profile == profile)
        })
        .await
    }
}
