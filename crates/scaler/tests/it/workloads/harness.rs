//! One API server that is both the management cluster and the hosted one. A scaler serves all of a
//! cluster's namespaces, so the tests take turns.

use std::{collections::BTreeMap, sync::Arc};

use hostel_api::node_pool::NodePool;
use hostel_reconcile::{Connection, Guests};
use hostel_scaler::backend::PoolSpec;
use hostel_testkit::{ApiServer, Options, eventually};
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::{
    Api, Client, ResourceExt,
    api::{ApiResource, DynamicObject, GroupVersionKind, Patch},
};
use serde_json::{Value, json};
use tokio::{
    sync::{Mutex, OwnedMutexGuard},
    task::JoinHandle,
};

pub const NO_ROOM: &str = "Insufficient resources to dispatch AppWrapper.";

#[derive(Clone, Copy)]
pub struct Kind(&'static str, &'static str, &'static str, &'static str);

pub const WRAPPER: Kind = Kind(
    "workload.codeflare.dev",
    "v1beta1",
    "AppWrapper",
    "appwrappers",
);
pub const REQUEST: Kind = Kind(
    "autoscaling.x-k8s.io",
    "v1",
    "ProvisioningRequest",
    "provisioningrequests",
);
pub const POOL: Kind = Kind(
    "hypershift.openshift.io",
    "v1beta1",
    "NodePool",
    "nodepools",
);
pub const CLUSTER: Kind = Kind(
    "hypershift.openshift.io",
    "v1beta1",
    "HostedCluster",
    "hostedclusters",
);
pub const POLICY: Kind = Kind(
    "hostel.dev",
    "v1alpha1",
    "CapacityPolicy",
    "capacitypolicies",
);
pub const POD: Kind = Kind("", "v1", "Pod", "pods");
pub const EVENT: Kind = Kind("", "v1", "Event", "events");
pub const NODE: Kind = Kind("", "v1", "Node", "nodes");

pub struct Fixture {
    pub server: OwnedMutexGuard<ApiServer>,
    pub namespace: String,
    client: Client,
}

/// Stops the scaler wherever it is, when dropped.
pub struct Running(JoinHandle<()>, Connection);

impl Running {
    pub fn start<F: Future<Output = ()> + Send + 'static>(
        client: Client,
        run: impl FnOnce(Connection) -> F,
    ) -> Self {
        let connection = Connection::new(client);
        Self(tokio::spawn(run(connection.clone())), connection)
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.0.abort();
        self.1.close();
    }
}

pub fn upstream_file(path: &str) -> String {
    std::fs::read_to_string(hostel_testkit::upstream().unwrap().join(path)).unwrap()
}

pub async fn install_workload_kinds(server: &ApiServer) {
    let files = [
        "appwrappers.workload.codeflare.dev.v1beta1",
        "provisioningrequests.autoscaling.x-k8s.io",
    ];
    let read = |file| {
        serde_saphyr::from_str::<CustomResourceDefinition>(&upstream_file(&format!(
            "crds/{file}.yaml"
        )))
    };
    server
        .install_crds(files.map(|file| read(file).unwrap()).into())
        .await;
}

pub async fn start_server() -> ApiServer {
    let crds = hostel_api::crds::management();
    ApiServer::start(Options {
        crds,
        ..Options::default()
    })
    .await
}

impl Fixture {
    /// `None` without upstream's CRDs.
    pub async fn new() -> Option<Self> {
        static SERVER: tokio::sync::OnceCell<Arc<Mutex<ApiServer>>> =
            tokio::sync::OnceCell::const_new();
        hostel_testkit::upstream()?;
        let server = SERVER.get_or_init(|| async {
            let server = start_server().await;
            install_workload_kinds(&server).await;
            Arc::new(Mutex::new(server))
        });
        let fixture = Self::on(Arc::clone(server.await)).await;
        for kind in [WRAPPER, REQUEST, POLICY, CLUSTER, POOL, NODE] {
            let all = Api::<DynamicObject>::all_with(fixture.client.clone(), &resource(kind));
            for object in all.list(&Default::default()).await.unwrap() {
                let (api, name) = (
                    fixture.api_in(kind, &object.namespace().unwrap_or_default()),
                    object.name_any(),
                );
                let strip = Patch::Merge(json!({"metadata": {"finalizers": null}}));
                let _ = api.patch(&name, &Default::default(), &strip).await;
                let _ = api.delete(&name, &Default::default()).await;
            }
        }
        Some(fixture)
    }

    pub async fn on(server: Arc<Mutex<ApiServer>>) -> Self {
        let server = server.lock_owned().await;
        let fixture = Self {
            namespace: server.namespace("work").await,
            client: server.client(),
            server,
        };
        fixture
            .apply("{apiVersion: v1, kind: ServiceAccount, metadata: {name: default}}")
            .await;
        fixture
    }

    fn api_in(&self, kind: Kind, namespace: &str) -> Api<DynamicObject> {
        match kind.2 {
            "Node" => Api::all_with(self.client.clone(), &resource(kind)),
            _ => Api::namespaced_with(self.client.clone(), namespace, &resource(kind)),
        }
    }

    pub fn api(&self, kind: Kind) -> Api<DynamicObject> {
        self.api_in(kind, &self.namespace)
    }

    pub async fn apply(&self, yaml: &str) {
        self.server.apply_yaml(&self.namespace, yaml).await;
    }

    pub async fn get(&self, kind: Kind, name: &str) -> Option<Value> {
        Some(json!(self.api(kind).get_opt(name).await.unwrap()?))
    }

    pub async fn patch(&self, kind: Kind, name: &str, patch: Value) {
        self.api(kind)
            .patch(name, &Default::default(), &Patch::Merge(patch))
            .await
            .unwrap();
    }

    pub async fn set_status(&self, kind: Kind, name: &str, status: Value) {
        let patch = Patch::Merge(json!({"status": status}));
        self.api(kind)
            .patch_status(name, &Default::default(), &patch)
            .await
            .unwrap();
    }

    pub async fn delete(&self, kind: Kind, name: &str) {
        self.api(kind)
            .delete(name, &Default::default())
            .await
            .unwrap();
    }

    /// Cluster `demo`, which is this very server, with a simulated template.
    pub async fn host(&self) {
        let secret = json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "admin"},
            "stringData": {"kubeconfig": self.server.kubeconfig()}});
        self.apply(&secret.to_string()).await;
        self.apply(
            "apiVersion: hypershift.openshift.io/v1beta1
kind: HostedCluster
metadata: {name: demo}
spec: {release: {image: 1.34.3}, platform: {type: Local}}
---
apiVersion: hypershift.openshift.io/v1beta1
kind: NodePool
metadata: {name: base}
spec:
  clusterName: demo
  release: {image: 1.33.5}
  replicas: 1
  management: {upgradeType: Replace}
  platform: {type: Local, local: {simulated: true}}
  tuningConfig: [{name: fast}]
  taints: [{key: system, effect: NoSchedule}]",
        )
        .await;
        self.set_status(CLUSTER, "demo", json!({"kubeconfig": {"name": "admin"}}))
            .await;
    }

    /// `fields` are further fields of the spec, in YAML's flow style.
    pub async fn policy(&self, fields: &str) {
        let warm = if fields.contains("keepWarm") {
            ""
        } else {
            ", keepWarm: 0s"
        };
        self.apply(&format!(
            "{{apiVersion: hostel.dev/v1alpha1, kind: CapacityPolicy, metadata: {{name: limits}}, spec: {{clusterName: demo, template: base, {fields}{warm}}}}}"
        ))
        .await;
    }

    pub fn operator(&self) -> Running {
        Running::start(self.server.client(), |management| {
            let guests = Guests::new(&management);
            hostel_scaler::run(management, guests)
        })
    }

    /// An AppWrapper that MCAD could not dispatch, with `count` pods for each type, a node each.
    pub async fn wrap(&self, name: &str, types: &str, count: u32) {
        let entry = json!({"replicas": count, "requests": {"cpu": 3}});
        let entries: Vec<_> = types.split('_').map(|_| &entry).collect();
        let wrapper = json!({
            "apiVersion": "workload.codeflare.dev/v1beta1", "kind": "AppWrapper",
            "metadata": {"name": name, "labels": {"orderedinstance": types}},
            "spec": {"resources": {"GenericItems": [{"custompodresources": entries}]}},
        });
        self.apply(&wrapper.to_string()).await;
        self.back_off(name).await;
    }

    pub async fn back_off(&self, name: &str) {
        let conditions = json!([{"type": "Backoff", "status": "True", "message": NO_ROOM}]);
        self.set_status(
            WRAPPER,
            name,
            json!({"state": "Pending", "conditions": conditions}),
        )
        .await;
    }

    /// A request for `count` pods of 2 CPUs, made as Kueue makes it.
    pub async fn request(&self, name: &str, class: &str, count: u32, parameters: Value) {
        let container = json!({"name": "c", "image": "i", "resources": {"requests": {"cpu": "2"}}});
        let template = json!({"apiVersion": "v1", "kind": "PodTemplate", "metadata": {"name": format!("ppt-{name}")},
            "template": {"spec": {"containers": [container]}}});
        let request = json!({
            "apiVersion": "autoscaling.x-k8s.io/v1", "kind": "ProvisioningRequest", "metadata": {"name": name},
            "spec": {"provisioningClassName": class, "parameters": parameters,
                "podSets": [{"count": count, "podTemplateRef": {"name": format!("ppt-{name}")}}]},
        });
        self.apply(&format!("{template}\n---\n{request}")).await;
    }

    /// Waits for the state, and returns the message.
    pub async fn told(&self, kind: Kind, name: &str, state: &str) -> String {
        eventually(&format!("{name} is {state}"), || async {
            let annotations = &self.get(kind, name).await?["metadata"]["annotations"];
            let message = annotations["hostel.dev/capacity-message"].as_str()?;
            (annotations["hostel.dev/capacity-state"] == state).then(|| message.to_owned())
        })
        .await
    }

    /// Waits until the condition is True, and returns its reason.
    pub async fn condition(&self, kind: Kind, name: &str, type_: &str) -> String {
        eventually(&format!("{name} has {type_}"), || async {
            let object = self.get(kind, name).await?;
            let mut conditions = object["status"]["conditions"].as_array()?.iter();
            let found = conditions.find(|it| it["type"] == type_ && it["status"] == "True")?;
            Some(found["reason"].as_str()?.to_owned())
        })
        .await
    }

    /// Waits until the scaler has this many pools.
    pub async fn pools(&self, count: usize) -> Vec<NodePool> {
        let api = Api::<NodePool>::namespaced(self.client.clone(), &self.namespace);
        let ours = kube::api::ListParams::default().labels("hostel.dev/capacity-policy=limits");
        eventually(&format!("{count} pools"), || async {
            Some(api.list(&ours).await.unwrap().items).filter(|pools| pools.len() == count)
        })
        .await
    }

    pub async fn boot(&self, pool: &NodePool) {
        self.boot_spec(&PoolSpec {
            name: pool.name_any(),
            replicas: pool.spec.replicas.unwrap().unsigned_abs(),
            labels: pool.spec.node_labels.clone(),
            ..PoolSpec::default()
        })
        .await;
    }

    pub async fn boot_spec(&self, pool: &PoolSpec) {
        for number in 0..pool.replicas {
            self.node(&format!("{}-{number}", pool.name), &pool.labels)
                .await;
        }
    }

    /// A Ready node of 4 CPUs.
    pub async fn node(&self, name: &str, labels: &BTreeMap<String, String>) {
        let node = json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": name, "labels": labels}});
        self.apply(&node.to_string()).await;
        // No controller manager is there to lift the taint that a new Node gets.
        self.patch(NODE, name, json!({"spec": {"taints": null}}))
            .await;
        let status = json!({"allocatable": {"cpu": "4", "memory": "64Gi", "pods": "110", "nvidia.com/gpu": "1"}, "conditions": [{"type": "Ready", "status": "True"}]});
        self.set_status(NODE, name, status).await;
    }
}

fn resource(Kind(group, version, kind, plural): Kind) -> ApiResource {
    ApiResource::from_gvk_with_plural(&GroupVersionKind::gvk(group, version, kind), plural)
}
