//! The MachineSet back end against OpenShift's own CRD. The tests play its controllers.

use hostel_reconcile::Connection;
use hostel_scaler::backend::{
    Backend,
    BackendError::{Refused, Unavailable},
    Pool, PoolSpec,
    machine_set::{MachineSets, Strategy},
};
use hostel_testkit::{ApiServer, Writes, eventually};
use k8s_openapi::api::core::v1::Node;
use kube::{
    Api, ResourceExt,
    api::{ApiResource, DynamicObject, GroupVersionKind, Patch, PatchParams},
};
use serde_json::{Value, json};

use crate::{permissions, pool_specs::pool};

const MACHINE_CRD: &str = "
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: machines.machine.openshift.io}
spec:
  group: machine.openshift.io
  scope: Namespaced
  names: {kind: Machine, plural: machines}
  versions:
  - name: v1beta1
    served: true
    storage: true
    schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}
";

const GPU_SET: &str = "
apiVersion: machine.openshift.io/v1beta1
kind: MachineSet
metadata:
  name: gpu
  labels: {machine.openshift.io/cluster-api-cluster: c, hive.openshift.io/managed: 'true'}
  annotations: {machine.openshift.io/vCPU: '4', machine.openshift.io/memoryMb: '16384', machine.openshift.io/GPU: '1'}
spec:
  replicas: 9
  selector:
    matchLabels: {machine.openshift.io/cluster-api-machineset: gpu}
  template:
    metadata:
      labels: {machine.openshift.io/cluster-api-machineset: gpu}
    spec:
      taints: [{key: gpu, effect: NoSchedule}]
      providerSpec:
        value: {instanceType: g4dn.xlarge, ami: {id: ami-1}}
";

struct OpenShift {
    server: &'static ApiServer,
    namespace: String,
    strategy: Strategy,
}

impl OpenShift {
    async fn start(strategy: Strategy) -> Option<Self> {
        let path = hostel_testkit::upstream()?.join("crds/machinesets.machine.openshift.io.yaml");
        let crds = [&std::fs::read_to_string(path).unwrap(), MACHINE_CRD];
        let server = ApiServer::shared().await;
        server
            .install_crds(crds.map(|crd| serde_saphyr::from_str(crd).unwrap()).into())
            .await;
        permissions::grant(server).await;
        let namespace = server.namespace("machine-api").await;
        server.apply_yaml(&namespace, GPU_SET).await;
        let cluster = Self {
            server,
            namespace,
            strategy,
        };
        cluster.boot("gpu", "old").await;
        Some(cluster)
    }

    /// A new one for every step, as after a restart.
    fn backend(&self) -> MachineSets {
        let client = self.server.client_as(permissions::USER, &[]);
        MachineSets::new(Connection::new(client), &self.namespace, self.strategy)
    }

    fn counting(&self) -> (MachineSets, Writes) {
        let (client, writes) = self.server.counting_client();
        (
            MachineSets::new(Connection::new(client), &self.namespace, self.strategy),
            writes,
        )
    }

    fn api(&self, kind: &str) -> Api<DynamicObject> {
        let kind = GroupVersionKind::gvk("machine.openshift.io", "v1beta1", kind);
        Api::namespaced_with(
            self.server.client(),
            &self.namespace,
            &ApiResource::from_gvk(&kind),
        )
    }

    async fn get(&self, kind: &str, name: &str) -> Value {
        json!(self.api(kind).get_opt(name).await.unwrap())
    }

    async fn patch(&self, kind: &str, name: &str, patch: Value) {
        let (params, patch) = (PatchParams::default(), Patch::Merge(patch));
        self.api(kind).patch(name, &params, &patch).await.unwrap();
    }

    async fn replicas(&self, set: &str) -> Value {
        self.get("MachineSet", set).await["spec"]["replicas"].take()
    }

    /// Makes a Machine from the set's template. It has no phase and no Node yet.
    async fn boot(&self, set: &str, name: &str) {
        let owner = self.get("MachineSet", set).await;
        let mut machine = owner["spec"]["template"].clone();
        machine["apiVersion"] = owner["apiVersion"].clone();
        machine["kind"] = json!("Machine");
        machine["metadata"]["name"] = json!(name);
        machine["metadata"]["finalizers"] = json!(["machine.openshift.io/drain"]);
        machine["metadata"]["ownerReferences"] = json!([{"apiVersion": owner["apiVersion"], "kind": "MachineSet", "name": set, "uid": owner["metadata"]["uid"]}]);
        self.server
            .apply_yaml(&self.namespace, &machine.to_string())
            .await;
    }

    async fn join(&self, machine: &str) -> String {
        let name = format!("{}-{machine}", self.namespace);
        let node = format!(
            "{{apiVersion: v1, kind: Node, metadata: {{name: {name}, labels: {{own: label}}}}}}"
        );
        self.server.apply_yaml("", &node).await;
        self.patch(
            "Machine",
            machine,
            json!({"status": {"nodeRef": {"name": name}}}),
        )
        .await;
        name
    }

    async fn node(&self, name: &str) -> Node {
        Api::all(self.server.client()).get(name).await.unwrap()
    }

    /// Finishes the deletions that have begun, and names those Machines.
    async fn drain(&self) -> Vec<String> {
        let mut gone = Vec::new();
        for machine in self.api("Machine").list(&Default::default()).await.unwrap() {
            if machine.metadata.deletion_timestamp.is_some() {
                assert_eq!(
                    machine.annotations()["machine.openshift.io/delete-machine"],
                    "true"
                );
                self.patch(
                    "Machine",
                    &machine.name_any(),
                    json!({"metadata": {"finalizers": null}}),
                )
                .await;
                gone.push(machine.name_any());
            }
        }
        gone
    }

    async fn list(&self) -> Vec<Pool> {
        self.backend().list().await.unwrap()
    }

    async fn release(&self, spec: &PoolSpec) {
        let pool = Pool {
            spec: spec.clone(),
            ..Pool::default()
        };
        self.backend().delete(&pool).await.unwrap();
    }
}

fn gpus(name: &str, replicas: u32, workload: &str) -> PoolSpec {
    pool(name, "g4dn.xlarge", replicas, workload)
}

#[tokio::test]
async fn reuse_takes_only_the_machines_that_it_added_and_gives_back_only_those() {
    let Some(cluster) = OpenShift::start(Strategy::Reuse).await else {
        return;
    };
    let before = cluster.get("MachineSet", "gpu").await;
    let (a, b) = (gpus("a", 1, "wa"), gpus("b", 2, "wb"));
    for pool in [&a, &a, &b] {
        cluster.backend().create(pool).await.unwrap();
    }
    assert_eq!(cluster.replicas("gpu").await, 12);
    for name in ["x", "y", "z"] {
        cluster.boot("gpu", name).await;
    }
    let (old, x) = (cluster.join("old").await, cluster.join("x").await);
    cluster
        .patch(
            "Machine",
            "z",
            json!({"status": {"errorMessage": "no capacity"}}),
        )
        .await;
    let pools = cluster.list().await;
    assert_eq!((&pools[0].spec, &pools[1].spec), (&a, &b));
    assert_eq!(pools[1].problem.as_deref(), Some("Machine z: no capacity"));
    assert_eq!(cluster.node(&x).await.labels()["wa"], "wa");
    assert_eq!(cluster.node(&old).await.labels().len(), 1);

    let (backend, writes) = cluster.counting();
    backend.list().await.unwrap();
    assert_eq!(writes.take(), [""; 0]);

    cluster.release(&b).await;
    cluster.release(&b).await;
    assert_eq!(cluster.replicas("gpu").await, 10);
    assert!(cluster.list().await[1].deleting);
    assert!(matches!(
        cluster.backend().create(&b).await,
        Err(Unavailable(_))
    ));
    assert_eq!(cluster.drain().await, ["y", "z"]);
    assert_eq!(cluster.list().await.len(), 1);

    cluster.release(&a).await;
    assert_eq!(cluster.drain().await, ["x"]);
    assert_eq!(cluster.list().await, []);
    assert!(matches!(
        cluster.backend().update(&a).await,
        Err(Unavailable(_))
    ));
    let after = cluster.get("MachineSet", "gpu").await;
    assert_eq!(after["spec"], before["spec"]);
    assert_eq!(
        after["metadata"]["annotations"],
        before["metadata"]["annotations"]
    );
}

#[tokio::test]
async fn a_hand_over_relabels_running_nodes_and_drops_the_surplus() {
    for (strategy, set, base) in [(Strategy::Reuse, "gpu", 9), (Strategy::Duplicate, "a", 0)] {
        let Some(cluster) = OpenShift::start(strategy).await else {
            return;
        };
        cluster
            .backend()
            .create(&gpus("a", 2, "first"))
            .await
            .unwrap();
        cluster.boot(set, "x").await;
        cluster.boot(set, "y").await;
        let node = cluster.join("x").await;
        cluster.list().await;

        let next = gpus("a", 1, "second");
        cluster.backend().update(&next).await.unwrap();
        assert_eq!(cluster.replicas(set).await, base + 1);
        assert_eq!(cluster.drain().await, ["y"]);
        let node = cluster.node(&node).await;
        let mut labels = node.labels().clone();
        assert_eq!(labels.remove("own").as_deref(), Some("label"));
        assert_eq!(labels, next.labels);
        let taints = node.spec.unwrap().taints.unwrap();
        assert_eq!(
            Vec::from_iter(taints.iter().filter_map(|taint| taint.value.as_ref())),
            ["second"]
        );
        let machine = cluster.get("Machine", "x").await;
        assert_eq!(machine["spec"]["metadata"]["labels"], json!(next.labels));
        assert_eq!(
            machine["spec"]["taints"],
            json!([{"key": "gpu", "effect": "NoSchedule"}, next.taints[0]])
        );
    }
}

#[tokio::test]
async fn duplicate_copies_a_machine_set_and_removes_it_after_its_machines() {
    let Some(cluster) = OpenShift::start(Strategy::Duplicate).await else {
        return;
    };
    let (source, spec) = (cluster.get("MachineSet", "gpu").await, gpus("a", 2, "wa"));
    cluster.backend().create(&spec).await.unwrap();
    cluster.backend().create(&spec).await.unwrap();
    let copy = cluster.get("MachineSet", "a").await;
    let template = &copy["spec"]["template"];
    assert_eq!(copy["spec"]["replicas"], 2);
    assert_eq!(
        copy["spec"]["selector"]["matchLabels"],
        json!({"machine.openshift.io/cluster-api-machineset": "a"})
    );
    assert_eq!(
        copy["spec"]["selector"]["matchLabels"],
        template["metadata"]["labels"]
    );
    assert_eq!(template["spec"]["metadata"]["labels"], json!(spec.labels));
    assert_eq!(
        template["spec"]["providerSpec"]["value"]["ami"]["id"],
        "ami-1"
    );
    assert_eq!(
        copy["metadata"]["labels"].get("hive.openshift.io/managed"),
        None
    );
    assert_eq!(
        cluster.list().await,
        [Pool {
            spec: spec.clone(),
            ..Pool::default()
        }]
    );

    cluster.boot("a", "x").await;
    cluster.release(&spec).await;
    assert_eq!(cluster.replicas("a").await, 0);
    assert!(cluster.list().await[0].deleting);
    assert_eq!(cluster.drain().await, ["x"]);
    assert_eq!(cluster.list().await, []);
    assert_eq!(cluster.get("MachineSet", "a").await, Value::Null);
    assert_eq!(cluster.get("MachineSet", "gpu").await, source);

    let taken = cluster.backend().create(&gpus("gpu", 1, "wa")).await;
    assert!(matches!(taken, Err(Refused(why)) if why.contains("did not make")));
}

#[tokio::test]
async fn a_step_cut_short_after_any_write_is_finished_by_the_next() {
    let Some(cluster) = OpenShift::start(Strategy::Reuse).await else {
        return;
    };
    // Drops `step` as soon as it has sent that many writes.
    async fn cut(writes: Writes, after: usize, step: impl Future) {
        let mut step = std::pin::pin!(step);
        std::future::poll_fn(|context| match step.as_mut().poll(context) {
            std::task::Poll::Pending if writes.count() < after => std::task::Poll::Pending,
            _ => std::task::Poll::Ready(()),
        })
        .await;
    }
    for after in 1..=4 {
        let pool = Pool {
            spec: gpus(&format!("p{after}"), 1, "w"),
            ..Pool::default()
        };
        let (backend, writes) = cluster.counting();
        cut(writes, after, backend.create(&pool.spec)).await;
        cluster.backend().create(&pool.spec).await.unwrap();
        eventually("the MachineSet to grow", || async {
            cluster.list().await;
            (cluster.replicas("gpu").await == 10).then_some(())
        })
        .await;
        cluster.boot("gpu", "x").await;

        let (backend, writes) = cluster.counting();
        cut(writes, after, backend.delete(&pool)).await;
        cluster.release(&pool.spec).await;
        assert_eq!(cluster.drain().await, ["x"]);
        assert_eq!(cluster.list().await, []);
        assert_eq!(cluster.replicas("gpu").await, 9);
    }
}

#[tokio::test]
async fn only_types_of_machine_sets_that_nothing_else_scales_are_offered() {
    let Some(cluster) = OpenShift::start(Strategy::Reuse).await else {
        return;
    };
    let shape = cluster.backend().shapes().await.unwrap()["g4dn.xlarge"];
    assert_eq!((shape.cpus, shape.memory_mib, shape.gpus), (4, 16384, 1));
    let unknown = cluster
        .backend()
        .create(&pool("a", "m5.xlarge", 1, "w"))
        .await;
    assert!(
        matches!(unknown, Err(Refused(why)) if why.contains("no MachineSet with the instance type"))
    );

    let autoscaled =
        json!({"machine.openshift.io/cluster-api-autoscaler-node-group-max-size": "12"});
    cluster
        .patch(
            "MachineSet",
            "gpu",
            json!({"metadata": {"annotations": autoscaled}}),
        )
        .await;
    assert!(cluster.backend().instance_types().await.unwrap().is_empty());
    assert!(matches!(
        cluster.backend().create(&gpus("a", 1, "w")).await,
        Err(Refused(_))
    ));
}
