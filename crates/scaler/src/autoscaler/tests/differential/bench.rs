//! A real API server and scheduler, whose nodes are those of the simulated node model.
//!
//! Pods are tried one at a time, and one that is denied is deleted again, so that every verdict is
//! about a known state. Each is compared with the packer's.

use std::sync::Arc;

use hostel_api::node_model::ZONE;
use hostel_reconcile::{Cache, Connection, ObjectKey};
use hostel_testkit::{ApiServer, Options, eventually};
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::{Api, ResourceExt, api::DeleteParams};
use serde_json::json;

use super::cases::{HOSTNAME, NAMESPACES, ZONES};
use crate::{
    autoscaler::tests::typed,
    demand::pods::{denial, node_name},
    packing::{Context, NodeShape, PodShape, hosts_for, live_nodes},
    surroundings::Surroundings,
};

pub struct Bench {
    api: Connection,
    seen: Cache<Pod>,
    pub context: Context,
    pub nodes: Vec<Arc<Node>>,
    pub bound: Vec<Arc<Pod>>,
    pub verdicts: u32,
    names: u32,
    /// The scheduler may not have seen a change of nodes or a deletion yet.
    is_behind: bool,
    /// A denied pod may still be in its queue, and would take room if any came.
    has_denied: bool,
    _server: ApiServer,
}

impl Bench {
    pub async fn start() -> Self {
        let api_server_args = vec!["--disable-admission-plugins=TaintNodesByCondition".to_owned()];
        let server = ApiServer::start(Options {
            scheduler: true,
            api_server_args,
            ..Options::default()
        })
        .await;
        let barrier = json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "barrier"}, "spec": {"taints": [{"key": "barrier", "effect": "NoSchedule"}]}, "status": {"allocatable": {"pods": "100"}}});
        let api = Connection::new(server.client());
        api.create::<Node>(&typed(barrier)).await.unwrap();
        for namespace in NAMESPACES {
            server.apply_yaml("", &json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": namespace}}).to_string()).await;
            for zone in ZONES {
                let (name, size, modes) = (
                    format!("{namespace}-{zone}"),
                    json!({"storage": "1Gi"}),
                    ["ReadWriteMany"],
                );
                let place = json!({"required": {"nodeSelectorTerms": [{"matchExpressions": [{"key": ZONE, "operator": "In", "values": [zone]}]}]}});
                let volume = json!({"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": name}, "spec": {"capacity": size, "accessModes": modes, "hostPath": {"path": "/v"}, "nodeAffinity": place}});
                let metadata = json!({"name": zone, "annotations": {"pv.kubernetes.io/bind-completed": "yes"}});
                let claim = json!({"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": metadata, "spec": {"volumeName": name, "accessModes": modes, "resources": {"requests": size}}});
                server
                    .apply_yaml(namespace, &format!("{volume}\n---\n{claim}"))
                    .await;
            }
        }
        let term = json!({"topologyKey": ZONE, "namespaceSelector": {"matchLabels": {"a": "b"}}});
        let needs_all = typed::<Pod>(json!({"spec": {
            "containers": [], "volumes": [{"name": "v", "persistentVolumeClaim": {"claimName": "v"}}],
            "affinity": {"podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}},
        }}));
        let surroundings = Surroundings::new(api.clone(), Arc::new(|| ()));
        let context = eventually("the watches", || async {
            surroundings.context([&needs_all].into_iter(), false)
        })
        .await;
        Self {
            seen: api.cache(),
            api,
            context,
            nodes: Vec::new(),
            bound: Vec::new(),
            verdicts: 0,
            names: 0,
            is_behind: true,
            has_denied: false,
            _server: server,
        }
    }

    fn name(&mut self, prefix: &str) -> String {
        self.names += 1;
        format!("{prefix}-{}", self.names)
    }

    pub async fn add_node(&mut self, shape: &NodeShape, daemon: Option<&Pod>) -> String {
        self.forget_denied().await;
        let name = self.name(&shape.name);
        let mut labels = shape.labels.clone();
        labels.retain(|key, _| !key.contains(':'));
        labels.insert(HOSTNAME.to_owned(), name.clone());
        let status = json!({"capacity": shape.capacity.quantities(), "allocatable": shape.free.quantities(), "conditions": [{"type": "Ready", "status": "True"}]});
        let node = typed(
            json!({"metadata": {"name": name, "labels": labels}, "spec": {"taints": shape.taints}, "status": status}),
        );
        self.nodes
            .push(Arc::new(self.api.create::<Node>(&node).await.unwrap()));
        if let Some(mut daemon) = daemon.cloned() {
            daemon.metadata.name = Some(name.clone());
            daemon.spec.get_or_insert_default().node_name = Some(name.clone());
            self.bound
                .push(Arc::new(self.api.create(&daemon).await.unwrap()));
        }
        self.is_behind = true;
        name
    }

    /// Returns the pods that it had.
    pub async fn remove_node(&mut self, name: &str) -> Vec<Arc<Pod>> {
        let pods = self.remove_pods(|pod| node_name(pod) == Some(name)).await;
        let at = self
            .nodes
            .iter()
            .position(|it| it.name_any() == name)
            .unwrap();
        self.api.delete(&*self.nodes.remove(at)).await.unwrap();
        pods
    }

    pub async fn remove_pods(&mut self, mut goes: impl FnMut(&Pod) -> bool) -> Vec<Arc<Pod>> {
        self.forget_denied().await;
        let pods = Vec::from_iter(self.bound.extract_if(.., |pod| goes(pod)));
        for pod in &pods {
            self.delete(pod).await;
        }
        self.is_behind = true;
        pods
    }

    async fn delete(&self, pod: &Pod) {
        let api = Api::<Pod>::namespaced(self.api.client().clone(), &pod.namespace().unwrap());
        api.delete(&pod.name_any(), &DeleteParams::default().grace_period(0))
            .await
            .unwrap();
    }

    pub fn room(&self) -> Vec<NodeShape> {
        live_nodes(
            self.nodes.iter().map(Arc::as_ref),
            self.bound.iter().map(Arc::as_ref),
            &self.context,
        )
    }

    /// Makes a pod like `model`. If the scheduler denies it, it is returned as it then was.
    pub async fn place(&mut self, model: &Pod) -> Option<Arc<Pod>> {
        self.catch_up().await;
        let mut pod = Pod {
            spec: model.spec.clone(),
            ..Pod::default()
        };
        pod.spec.get_or_insert_default().node_name = None;
        let (meta, from) = (&mut pod.metadata, model.metadata.clone());
        (
            meta.name,
            meta.namespace,
            meta.labels,
            meta.owner_references,
        ) = (
            Some(self.name("pod")),
            from.namespace,
            from.labels,
            from.owner_references,
        );
        let (room, shape) = (self.room(), PodShape::of_pod(&pod, &self.context).unwrap());
        let hosts = Vec::from_iter(hosts_for(&room, &shape).map(|it| it.name.as_str()));
        let pod = self
            .run(&pod, |it| node_name(it).or(denial(it)).is_some())
            .await;
        self.verdicts += 1;
        if let Some(node) = node_name(&pod) {
            assert!(
                hosts.contains(&node),
                "the packer denies {node} to {}",
                json!(*pod)
            );
            self.bound.push(pod);
            return None;
        }
        assert!(
            hosts.is_empty(),
            "the packer allows {hosts:?} to {}",
            json!(*pod)
        );
        self.has_denied = true;
        self.delete(&pod).await;
        Some(pod)
    }

    async fn run(&self, pod: &Pod, is_done: impl Fn(&Pod) -> bool) -> Arc<Pod> {
        let mut changes = self.seen.changes();
        self.api.create(pod).await.unwrap();
        loop {
            if let Some(pod) = self.seen.find(&ObjectKey::of(pod)).filter(|it| is_done(it)) {
                return pod;
            }
            tokio::time::timeout(std::time::Duration::from_secs(120), changes.next())
                .await
                .expect("the scheduler's verdict");
        }
    }

    async fn forget_denied(&mut self) {
        if std::mem::take(&mut self.has_denied) {
            self.is_behind = true;
            self.catch_up().await;
        }
    }

    /// Watches deliver in order, so a pod that needs the latest change of a node has seen all before it.
    async fn catch_up(&mut self) {
        if !std::mem::take(&mut self.is_behind) {
            return;
        }
        let mark = self.name("mark");
        let barrier = typed::<Node>(json!({"metadata": {"name": "barrier"}}));
        self.api
            .patch(&*barrier, json!({"metadata": {"labels": {"mark": mark}}}))
            .await
            .unwrap();
        let spec = json!({"nodeSelector": {"mark": mark}, "tolerations": [{"operator": "Exists"}], "containers": [{"name": "c", "image": "any"}]});
        let probe = self
            .run(
                &typed(json!({"metadata": {"namespace": "default", "name": mark}, "spec": spec})),
                |it| node_name(it).is_some(),
            )
            .await;
        self.delete(&probe).await;
    }
}
