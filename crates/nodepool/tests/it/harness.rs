//! An API server on which only the pool controller runs, and one test at a time.

use hostel_reconcile::Connection;
use hostel_testkit::{ApiServer, Options, Writes, eventually};
use kube::api::{Api, ApiResource, DynamicObject, GroupVersionKind, Patch, PatchParams};
use serde_json::{Value, json};
use tokio::sync::{Mutex, MutexGuard, OnceCell};
use tokio::task::JoinHandle;

/// Not the shared server: the controller would act on the pools that other tests keep by hand.
static SERVER: OnceCell<ApiServer> = OnceCell::const_new();
static TURN: Mutex<()> = Mutex::const_new(());

pub struct Operator {
    pub server: &'static ApiServer,
    pub client: kube::Client,
    /// What the controller has written since it started.
    pub writes: Writes,
    running: (Connection, JoinHandle<()>),
    _turn: MutexGuard<'static, ()>,
}

fn launch(server: &ApiServer) -> (Writes, (Connection, JoinHandle<()>)) {
    let (client, writes) = server.counting_client();
    let connection = Connection::new(client);
    (
        writes,
        (
            connection.clone(),
            tokio::spawn(hostel_nodepool::run(connection)),
        ),
    )
}

impl Operator {
    pub async fn start() -> Self {
        let turn = TURN.lock().await;
        let options = || Options {
            crds: hostel_api::crds::management(),
            ..Options::default()
        };
        let server = SERVER.get_or_init(|| ApiServer::start(options())).await;
        let (writes, running) = launch(server);
        Self {
            server,
            client: server.client(),
            writes,
            running,
            _turn: turn,
        }
    }

    pub async fn stop(&mut self) {
        self.running.1.abort();
        let _ = (&mut self.running.1).await;
        self.running.0.close();
    }

    pub fn resume(&mut self) {
        (self.writes, self.running) = launch(self.server);
    }

    /// Returns once the controller has had a reconcile at all that was queued before.
    pub async fn catch_up(&self) {
        let namespace = self.server.namespace("sentinel").await;
        let spec = json!({
            "clusterName": "absent", "release": {"image": "1.34.3"},
            "platform": {"type": "None"}, "management": {"upgradeType": "Replace"},
        });
        self.put(
            &namespace,
            json!({"kind": "NodePool", "metadata": {"name": "last"}, "spec": spec}),
        )
        .await
        .unwrap();
        let answered = || async {
            self.get(&namespace, "NodePool", "last")
                .await?
                .get("status")
                .map(drop)
        };
        eventually("the sentinel pool's status", answered).await;
    }

    pub fn api(&self, namespace: &str, kind: &str) -> Api<DynamicObject> {
        Api::namespaced_with(self.client.clone(), namespace, &resource(kind))
    }

    pub async fn get(&self, namespace: &str, kind: &str, name: &str) -> Option<Value> {
        self.api(namespace, kind)
            .get_opt(name)
            .await
            .unwrap()
            .map(|object| json!(object))
    }

    pub async fn list(&self, namespace: &str, kind: &str) -> Vec<Value> {
        let list = self
            .api(namespace, kind)
            .list(&Default::default())
            .await
            .unwrap();
        list.iter().map(|object| json!(object)).collect()
    }

    pub async fn patch(
        &self,
        namespace: &str,
        kind: &str,
        name: &str,
        patch: Value,
    ) -> kube::Result<()> {
        let (api, params) = (self.api(namespace, kind), PatchParams::default());
        match patch.get("status") {
            Some(_) => api
                .patch_status(name, &params, &Patch::Merge(patch))
                .await
                .map(drop),
            None => api
                .patch(name, &params, &Patch::Merge(patch))
                .await
                .map(drop),
        }
    }

    pub async fn delete(&self, namespace: &str, kind: &str, name: &str) {
        self.api(namespace, kind)
            .delete(name, &Default::default())
            .await
            .unwrap();
    }

    /// Creates `object`, or replaces its spec and data and merges its metadata.
    pub async fn put(&self, namespace: &str, mut object: Value) -> kube::Result<()> {
        let (kind, name) = (text(&object["kind"]).to_owned(), name(&object).to_owned());
        object["apiVersion"] = json!(resource(&kind).api_version);
        let status = object.as_object_mut().unwrap().remove("status");
        if let Some(live) = self.get(namespace, &kind, &name).await {
            let body = |it: &Value| json!({"spec": it["spec"], "data": it["data"]});
            let mut patch =
                hostel_reconcile::merge_patch(&body(&live), &body(&object)).unwrap_or(json!({}));
            patch["metadata"] = object["metadata"].take();
            self.patch(namespace, &kind, &name, patch).await?;
        } else {
            let object = serde_json::from_value(object).unwrap();
            self.api(namespace, &kind)
                .create(&Default::default(), &object)
                .await?;
        }
        match status {
            Some(status) => {
                self.patch(namespace, &kind, &name, json!({"status": status}))
                    .await
            }
            None => Ok(()),
        }
    }

    pub async fn make_namespace(&self, name: &str) {
        let namespace = format!("{{apiVersion: v1, kind: Namespace, metadata: {{name: {name}}}}}");
        self.server.apply_yaml("default", &namespace).await;
    }
}

pub fn resource(kind: &str) -> ApiResource {
    let (group, version) = match kind {
        "ConfigMap" | "Event" | "Secret" => ("", "v1"),
        "HostedCluster" | "NodePool" => ("hypershift.openshift.io", "v1beta1"),
        "AWSMachineTemplate" => ("infrastructure.cluster.x-k8s.io", "v1beta2"),
        "LocalMachineTemplate" => ("infrastructure.hostel.dev", "v1alpha1"),
        _ => ("cluster.x-k8s.io", "v1beta2"),
    };
    ApiResource::from_gvk(&GroupVersionKind::gvk(group, version, kind))
}

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

pub fn name(object: &Value) -> &str {
    text(&object["metadata"]["name"])
}

pub fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}
