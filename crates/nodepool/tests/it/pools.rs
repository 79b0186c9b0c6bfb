//! The pool controller against a real API server.

use hostel_api::names::control_plane_namespace;
use hostel_testkit::eventually;
use kube::api::{Patch, PatchParams};
use serde_json::{Value, json};

use crate::harness::{Operator, items, name, text};

const OWNED: [&str; 6] = [
    "Secret",
    "ConfigMap",
    "LocalMachineTemplate",
    "MachineDeployment",
    "MachineSet",
    "MachineHealthCheck",
];
const KUBELET: &str = "{apiVersion: machineconfiguration.openshift.io/v1, kind: KubeletConfig, \
                       metadata: {name: k}, spec: {kubeletConfig: {maxPods: 50}}}";
const TUNED: &str =
    "{apiVersion: tuned.openshift.io/v1, kind: Tuned, metadata: {name: t}, spec: {}}";

/// An available cluster whose control plane is not really there.
struct Cluster<'a> {
    operator: &'a Operator,
    name: String,
    namespace: String,
    home: String,
}

impl<'a> Cluster<'a> {
    async fn new(operator: &'a Operator, name: &str) -> Self {
        let namespace = operator.server.namespace("pools").await;
        let home = control_plane_namespace(&namespace, name);
        operator.make_namespace(&home).await;
        let ca = json!({"kind": "Secret", "metadata": {"name": "ignition-server-ca-cert"}, "stringData": {"tls.crt": "CA"}});
        operator.put(&home, ca).await.unwrap();
        let cluster = json!({
            "kind": "HostedCluster",
            "metadata": {"name": name},
            "spec": {"release": {"image": "1.34.3"}, "platform": {"type": "Local"}, "infraID": name},
            "status": {"kubeconfig": {"name": "k"}, "ignitionEndpoint": "ignition.invalid:443"},
        });
        operator.put(&namespace, cluster).await.unwrap();
        operator.catch_up().await;
        Self {
            operator,
            name: name.to_owned(),
            namespace,
            home,
        }
    }

    async fn add_pool(&self, name: &str, fields: Value) {
        let mut spec = json!({
            "clusterName": self.name, "release": {"image": "1.34.3"}, "replicas": 2,
            "platform": {"type": "Local"}, "management": {"upgradeType": "Replace"},
        });
        spec.as_object_mut()
            .unwrap()
            .extend(fields.as_object().unwrap().clone());
        let pool = json!({"kind": "NodePool", "metadata": {"name": name}, "spec": spec});
        self.operator.put(&self.namespace, pool).await.unwrap();
        self.until(name, "UpdatingVersion", |_| true).await;
    }

    /// Gives the pools that name it a ConfigMap of each kind that is copied.
    async fn add_config_map(&self, name: &str) -> Value {
        let map = json!({"kind": "ConfigMap", "metadata": {"name": name}, "data": {"config": KUBELET, "tuning": TUNED}});
        self.operator.put(&self.namespace, map).await.unwrap();
        json!({"config": [{"name": name}], "tuningConfig": [{"name": name}]})
    }

    async fn until(&self, pool: &str, kind: &str, holds: impl Fn(&Value) -> bool) -> Value {
        eventually(&format!("{kind} of {pool}"), || async {
            let pool = self.operator.get(&self.namespace, "NodePool", pool).await?;
            let current = |it: &&Value| {
                it["type"] == kind && it["observedGeneration"] == pool["metadata"]["generation"]
            };
            items(&pool["status"]["conditions"])
                .iter()
                .find(current)
                .filter(|it| holds(it))
                .cloned()
        })
        .await
    }

    async fn owned_by(&self, pool: &str) -> Vec<Value> {
        let mut owned = Vec::new();
        for kind in OWNED {
            owned.extend(self.operator.list(&self.home, kind).await);
        }
        let owner = format!("{}/{pool}", self.namespace);
        owned.retain(|it| it["metadata"]["annotations"][hostel_api::keys::NODE_POOL] == owner);
        owned
    }

    async fn delete_pool(&self, pool: &str) {
        self.operator
            .delete(&self.namespace, "NodePool", pool)
            .await;
        let gone = || async {
            self.operator
                .get(&self.namespace, "NodePool", pool)
                .await
                .is_none()
                .then_some(())
        };
        eventually("the pool to go", gone).await;
        assert_eq!(self.owned_by(pool).await, [Value::Null; 0]);
    }
}

fn writes_in(operator: &Operator, namespace: &str) -> Vec<String> {
    operator
        .writes
        .take()
        .into_iter()
        .filter(|write| write.contains(namespace))
        .collect()
}

/// The value of the first metric whose line contains all of `parts`.
fn metric(parts: &[&str]) -> Option<f64> {
    let metrics = hostel_reconcile::metrics::encode();
    let line = metrics
        .lines()
        .find(|line| parts.iter().all(|part| line.contains(part)))?;
    line.rsplit(' ').next()?.parse().ok()
}

#[tokio::test]
async fn a_new_pool_costs_six_writes_and_a_restart_none() {
    let mut operator = Operator::start().await;
    let cluster = Cluster::new(&operator, "c").await;
    for upgrade_type in ["Replace", "InPlace"] {
        let management = json!({"upgradeType": upgrade_type});
        cluster
            .add_pool(
                &upgrade_type.to_lowercase(),
                json!({"management": management}),
            )
            .await;
        operator.catch_up().await;
        let writes = writes_in(&operator, &cluster.namespace);
        assert_eq!(writes.len(), 6, "{writes:#?}");
    }
    cluster
        .add_pool("configured", cluster.add_config_map("both").await)
        .await;

    let namespace = cluster.namespace;
    operator.stop().await;
    operator.resume();
    operator.catch_up().await;
    operator.catch_up().await;
    assert_eq!(writes_in(&operator, &namespace), [""; 0]);
}

#[tokio::test]
async fn the_scale_subresource_resizes_a_pool_without_parsing_its_configuration_again() {
    let operator = Operator::start().await;
    let cluster = Cluster::new(&operator, "c").await;
    cluster
        .add_pool("p", cluster.add_config_map("both").await)
        .await;
    let parses = metric(&["hostel_nodepool_config_parses_total"]).unwrap();

    let scale = Patch::Merge(json!({"spec": {"replicas": 5}}));
    operator
        .api(&cluster.namespace, "NodePool")
        .patch_scale("p", &PatchParams::default(), &scale)
        .await
        .unwrap();
    cluster.until("p", "UpdatingVersion", |_| true).await;
    let deployment = operator
        .get(&cluster.home, "MachineDeployment", "p")
        .await
        .unwrap();
    assert_eq!(deployment["spec"]["replicas"], 5);
    assert_eq!(
        metric(&["hostel_nodepool_config_parses_total"]),
        Some(parses)
    );

    let status = json!({"observedGeneration": 2, "replicas": 5, "upToDateReplicas": 5, "availableReplicas": 5});
    operator
        .patch(
            &cluster.home,
            "MachineDeployment",
            "p",
            json!({"status": status}),
        )
        .await
        .unwrap();
    cluster
        .until("p", "Ready", |it| it["status"] == "True")
        .await;
    eventually("the metric to follow the status", || async {
        let series = "hypershift_nodepools_available_replicas";
        (metric(&[series, &cluster.namespace]) == Some(5.0)).then_some(())
    })
    .await;

    cluster
        .add_pool("p", json!({"config": [{"name": "absent"}]}))
        .await;
    cluster.add_pool("p", json!({})).await;
    eventually("events for the refusal and the rollout", || async {
        let events = operator.list(&cluster.namespace, "Event").await;
        let seen = |reason| events.iter().any(|event| event["reason"] == reason);
        (seen("InvalidConfiguration") && seen("RolloutStarted")).then_some(())
    })
    .await;
}

#[tokio::test]
async fn deletion_needs_no_cluster_and_spares_a_pool_whose_name_extends_it() {
    let operator = Operator::start().await;
    let cluster = Cluster::new(&operator, "c").await;
    // Both pools' copies would be called `a-b-b`.
    cluster
        .add_pool("b", cluster.add_config_map("a-b").await)
        .await;
    cluster
        .add_pool("b-b", cluster.add_config_map("a").await)
        .await;
    let neighbour = cluster.owned_by("b-b").await;
    assert_eq!((cluster.owned_by("b").await.len(), neighbour.len()), (6, 6));

    operator
        .delete(&cluster.namespace, "HostedCluster", "c")
        .await;
    cluster
        .until("b", "Ready", |it| it["reason"] == "ClusterNotFound")
        .await;
    operator
        .delete(&cluster.namespace, "ConfigMap", "a-b")
        .await;
    operator
        .delete(&cluster.home, "Secret", "ignition-server-ca-cert")
        .await;
    cluster.delete_pool("b").await;
    assert_eq!(cluster.owned_by("b-b").await, neighbour);
    let mut secrets = neighbour
        .iter()
        .filter(|it| it.get("type").is_some())
        .peekable();
    assert!(secrets.peek().is_some() && secrets.all(|it| it["metadata"]["finalizers"].is_null()));
}

#[tokio::test]
async fn the_secrets_of_a_pool_that_vanished_are_swept() {
    let mut operator = Operator::start().await;
    let cluster = Cluster::new(&operator, "c").await;
    cluster.add_pool("p", json!({})).await;
    let Cluster {
        namespace, home, ..
    } = cluster;
    operator.stop().await;
    operator
        .patch(
            &namespace,
            "NodePool",
            "p",
            json!({"metadata": {"finalizers": null}}),
        )
        .await
        .unwrap();
    operator.delete(&namespace, "NodePool", "p").await;
    operator.resume();
    eventually("only the CA to be left", || async {
        let secrets = operator.list(&home, "Secret").await;
        (Vec::from_iter(secrets.iter().map(name)) == ["ignition-server-ca-cert"]).then_some(())
    })
    .await;
}

#[tokio::test]
async fn the_longest_names_and_oddest_values_work_to_the_end() {
    let operator = Operator::start().await;
    let cluster = Cluster::new(&operator, &"c".repeat(63)).await;
    let mut fields = cluster
        .add_config_map(&["m".repeat(50).as_str(); 4].join("."))
        .await;
    fields["nodeDrainTimeout"] = json!("500000h");
    fields["nodeVolumeDetachTimeout"] = json!("1ns");
    fields["nodeLabels"] =
        json!({"k".repeat(63): "", format!("{}b/k", "a.".repeat(126)): "v".repeat(63)});
    fields["replicas"] = json!(i32::MAX);
    let dotted = format!("{}p", "p.".repeat(31));
    for (pool, upgrade_type) in [
        (&*"p".repeat(63), "Replace"),
        (&dotted, "InPlace"),
        (&dotted[32..], "Replace"),
        ("0", "InPlace"),
    ] {
        fields["management"] = json!({"upgradeType": upgrade_type});
        cluster.add_pool(pool, fields.clone()).await;
        operator.catch_up().await;
        let writes = writes_in(&operator, &cluster.namespace);
        assert_eq!(
            (cluster.owned_by(pool).await.len(), writes.len()),
            (6, 8),
            "{writes:#?}"
        );
        cluster.delete_pool(pool).await;
        operator.writes.take();
    }
}

#[tokio::test]
async fn an_object_of_someone_else_is_not_taken_over_and_the_pool_says_so() {
    let operator = Operator::start().await;
    let cluster = Cluster::new(&operator, "c").await;
    cluster.add_pool("first", json!({})).await;
    let spec = operator
        .get(&cluster.home, "MachineDeployment", "first")
        .await
        .unwrap()["spec"]
        .take();
    let theirs = json!({"kind": "MachineDeployment", "metadata": {"name": "p"}, "spec": spec});
    operator.put(&cluster.home, theirs).await.unwrap();

    tokio::join!(cluster.add_pool("p", json!({})), async {
        let failure = cluster
            .until("p", "ReconciliationSucceeded", |it| it["status"] == "False")
            .await;
        assert!(
            text(&failure["message"]).contains("already exists"),
            "{failure}"
        );
        assert_eq!(
            operator
                .get(&cluster.home, "MachineDeployment", "p")
                .await
                .unwrap()["spec"],
            spec
        );
        operator
            .delete(&cluster.home, "MachineDeployment", "p")
            .await;
    });
}
