//! The in-place updater between two real API servers. The test plays the pool and the agents.

use hostel_api::{
    capi::{Machine, MachineSet, PAUSED_ANNOTATION, SKIP_REMEDIATION_ANNOTATION},
    keys,
    names::control_plane_namespace,
    node_update::{self, NodeUpdate, offer},
};
use hostel_nodepool::{
    capi::{RELEASE_VERSION, handshake},
    in_place, tokens,
};
use hostel_reconcile::{Connection, Filter, Guests, Object};
use hostel_testkit::{ApiServer, Options, Writes, eventually};
use k8s_openapi::api::{
    core::v1::{Node, Secret},
    rbac::v1::{Role, RoleBinding},
};
use kube::ResourceExt;
use serde_json::{Value, json};
use tokio::task::JoinSet;

/// The management server is this test's own, since other tests' controllers would take up its objects.
struct Site {
    updater: JoinSet<()>,
    served: Option<Connection>,
    management: ApiServer,
    hosted: ApiServer,
    home: String,
}

async fn put(server: &ApiServer, namespace: &str, api_version: &str, mut object: Value) {
    object["apiVersion"] = api_version.into();
    server.apply_yaml(namespace, &object.to_string()).await;
}

async fn read<K: Object>(server: &ApiServer, namespace: &str, name: &str) -> K {
    Connection::new(server.client())
        .get(namespace, name)
        .await
        .unwrap()
        .unwrap()
}

async fn annotate<K: Object>(server: &ApiServer, object: K, annotations: Value) {
    let patch = json!({"metadata": {"annotations": annotations}});
    Connection::new(server.client())
        .patch(&object, patch)
        .await
        .unwrap();
}

fn machine_spec(pool: &str, revision: &str, version: &str) -> Value {
    json!({
        "clusterName": "c",
        "version": version,
        "bootstrap": {"dataSecretName": tokens::user_data_secret_name(pool, revision)},
        "infrastructureRef": {"apiGroup": "infrastructure.hostel.dev", "kind": "LocalMachine", "name": pool},
        "deletion": {"nodeDrainTimeoutSeconds": 90},
    })
}

impl Site {
    async fn start() -> Self {
        let options = Options {
            crds: hostel_api::crds::management(),
            ..Options::default()
        };
        let (management, hosted) = tokio::join!(
            ApiServer::start(options),
            ApiServer::start(Options::default())
        );
        let home = control_plane_namespace("default", "c");
        put(
            &management,
            "",
            "v1",
            json!({"kind": "Namespace", "metadata": {"name": home}}),
        )
        .await;
        put(
            &hosted,
            "",
            "v1",
            json!({"kind": "Namespace", "metadata": {"name": keys::SYSTEM_NAMESPACE}}),
        )
        .await;
        let kubeconfig = json!({"kind": "Secret", "metadata": {"name": "c"}, "stringData": {"kubeconfig": hosted.kubeconfig()}});
        put(&management, "default", "v1", kubeconfig).await;
        let cluster = json!({
            "kind": "HostedCluster", "metadata": {"name": "c"},
            "spec": {"release": {"image": "1.34.3"}, "platform": {"type": "Local"}},
            "status": {"kubeconfig": {"name": "c"}},
        });
        put(
            &management,
            "default",
            "hypershift.openshift.io/v1beta1",
            cluster,
        )
        .await;
        Self {
            updater: JoinSet::new(),
            served: None,
            management,
            hosted,
            home,
        }
    }

    /// Returns what the new updater writes to the management cluster.
    async fn restart_updater(&mut self) -> Writes {
        self.updater.shutdown().await;
        let (client, writes) = self.management.counting_client();
        let served = Connection::new(client);
        self.updater
            .spawn(in_place::run(served.clone(), Guests::new(&served)));
        self.served
            .replace(served)
            .iter()
            .for_each(Connection::close);
        writes
    }

    /// What the pool controller writes for a revision.
    async fn aim(&self, pool: &str, replicas: usize, revision: &str, version: &str) {
        let owner = format!("default/{pool}");
        let user_data = json!({
            "kind": "Secret", "stringData": {"value": format!("{pool} {revision}")},
            "metadata": {
                "name": tokens::user_data_secret_name(pool, revision),
                "labels": {tokens::LABEL: "user-data"},
                "annotations": {keys::NODE_POOL: owner},
            },
        });
        put(&self.management, &self.home, "v1", user_data).await;
        let annotations = json!({keys::NODE_POOL: owner, handshake::TARGET: revision, handshake::MAX_UNAVAILABLE: "1"});
        let set = json!({
            "kind": "MachineSet", "metadata": {"name": pool, "annotations": annotations},
            "spec": {
                "clusterName": "c", "replicas": replicas, "selector": {"matchLabels": {"pool": pool}},
                "template": {"spec": machine_spec(pool, revision, version)},
            },
        });
        put(
            &self.management,
            &self.home,
            "cluster.x-k8s.io/v1beta2",
            set,
        )
        .await;
    }

    /// A Machine of `pool` and its Ready Node, on revision `a`.
    async fn join(&self, pool: &str, name: &str) {
        let node = json!({
            "kind": "Node", "metadata": {"name": name, "annotations": {node_update::CURRENT: "a"}},
            "status": {"conditions": [{"type": "Ready", "status": "True"}]},
        });
        put(&self.hosted, "", "v1", node).await;
        let machine = json!({
            "kind": "Machine", "metadata": {"name": name, "annotations": {keys::NODE_POOL: format!("default/{pool}")}},
            "spec": machine_spec(pool, "a", "1.33.4"),
            "status": {"nodeRef": {"name": name}},
        });
        put(
            &self.management,
            &self.home,
            "cluster.x-k8s.io/v1beta2",
            machine,
        )
        .await;
    }

    async fn set(&self, pool: &str) -> MachineSet {
        read(&self.management, &self.home, pool).await
    }

    async fn noted(&self, pool: &str, key: &str, words: &str) {
        eventually(&format!("{key} to say {words:?}"), || async {
            self.set(pool)
                .await
                .annotations()
                .get(key)?
                .contains(words)
                .then_some(())
        })
        .await;
    }

    async fn machine_note(&self, name: &str, key: &str) -> Option<String> {
        read::<Machine>(&self.management, &self.home, name)
            .await
            .annotations()
            .get(key)
            .cloned()
    }

    /// The nodes that are updating, each with its target.
    async fn updating(&self) -> Vec<String> {
        let nodes = Connection::new(self.hosted.client())
            .list::<Node>(Filter::default())
            .await
            .unwrap();
        let updates = nodes
            .iter()
            .map(|node| (node.name_any(), NodeUpdate::of(node)));
        updates
            .filter(|(_, u)| u.is_under_way())
            .map(|(name, u)| format!("{name}:{}", u.desired.unwrap()))
            .collect()
    }

    async fn report(&self, name: &str, state: &str, current: &str, reason: &str) {
        let said = json!({node_update::STATE: state, node_update::CURRENT: current, node_update::REASON: reason});
        annotate(
            &self.hosted,
            read::<Node>(&self.hosted, "", name).await,
            said,
        )
        .await;
    }

    /// A pool's update Secret as a node sees it, or `None` if it is forbidden.
    async fn offer_for(&self, node: &str, pool: &str) -> Option<Secret> {
        let as_node = Connection::new(
            self.hosted
                .client_as(&format!("system:node:{node}"), &["system:nodes"]),
        );
        match as_node
            .get(keys::SYSTEM_NAMESPACE, &format!("update-{pool}"))
            .await
        {
            Err(error) if error.code == Some(403) => None,
            outcome => outcome.unwrap(),
        }
    }

    async fn offers_are_gone(&self) {
        let (hosted, ours) = (
            Connection::new(self.hosted.client()),
            Filter::namespace(keys::SYSTEM_NAMESPACE),
        );
        eventually("the offers to go", || async {
            hosted
                .list::<Secret>(ours.clone())
                .await
                .unwrap()
                .is_empty()
                .then_some(())
        })
        .await;
        assert!(hosted.list::<Role>(ours.clone()).await.unwrap().is_empty());
        assert!(hosted.list::<RoleBinding>(ours).await.unwrap().is_empty());
    }
}

#[tokio::test]
async fn a_pool_moves_node_by_node_through_a_pause_a_failure_and_a_restart() {
    let mut site = Site::start().await;
    for (pool, node) in [("web", "web-1"), ("web", "web-2"), ("web-2", "other")] {
        site.join(pool, node).await;
    }
    // An invitation that nobody takes up is no member.
    let mut spec = machine_spec("web", "a", "1.33.4");
    spec["infrastructureRef"]["kind"] = "UserMachine".into();
    let metadata = json!({"name": "invited", "annotations": {keys::NODE_POOL: "default/web"}});
    let invited = json!({"kind": "Machine", "metadata": metadata, "spec": spec});
    put(
        &site.management,
        &site.home,
        "cluster.x-k8s.io/v1beta2",
        invited,
    )
    .await;
    site.aim("web", 2, "a", "1.33.4").await;
    site.aim("web-2", 1, "a", "1.33.4").await;
    site.restart_updater().await;
    site.noted("web", handshake::CURRENT, "a").await;
    site.noted("web-2", handshake::CURRENT, "a").await;

    annotate(
        &site.management,
        site.set("web").await,
        json!({PAUSED_ANNOTATION: "true"}),
    )
    .await;
    site.aim("web", 2, "b", "1.34.3").await;
    site.noted(
        "web",
        handshake::IN_PROGRESS,
        "0 of 2 nodes updated; paused",
    )
    .await;
    assert!(site.updating().await.is_empty());
    annotate(
        &site.management,
        site.set("web").await,
        json!({PAUSED_ANNOTATION: null}),
    )
    .await;
    site.noted("web", handshake::IN_PROGRESS, "updating web-1")
        .await;
    assert_eq!(site.updating().await, ["web-1:b"]);
    assert!(
        site.machine_note("web-1", SKIP_REMEDIATION_ANNOTATION)
            .await
            .is_some()
    );
    assert!(
        site.machine_note("web-2", SKIP_REMEDIATION_ANNOTATION)
            .await
            .is_none()
    );

    // Only the node whose turn it is may read the offer, whatever others claim about themselves.
    let data = eventually("the offer", || site.offer_for("web-1", "web"))
        .await
        .data
        .unwrap();
    let offered = [offer::REVISION, offer::USER_DATA, offer::DRAIN_TIMEOUT]
        .map(|key| str::from_utf8(&data[key].0).unwrap());
    assert_eq!(offered, ["b", "web b", "90"]);
    let claim = json!({node_update::DESIRED: "b", node_update::OFFER: "update-web", keys::NODE_POOL: "default/web"});
    annotate(
        &site.hosted,
        read::<Node>(&site.hosted, "", "other").await,
        claim,
    )
    .await;
    eventually("the stray node to be set right", || async {
        (site.updating().await == ["web-1:b"]).then_some(())
    })
    .await;
    assert!(
        site.offer_for("web-2", "web").await.is_none()
            && site.offer_for("other", "web").await.is_none()
    );

    site.report("web-1", "Degraded", "a", "the disk is full")
        .await;
    site.noted(
        "web",
        handshake::FAILED,
        "halted by web-1 (the disk is full)",
    )
    .await;
    assert!(
        !site
            .set("web")
            .await
            .annotations()
            .contains_key(handshake::IN_PROGRESS)
    );
    site.restart_updater().await;
    site.aim("web", 2, "c", "1.34.3").await;
    eventually("the correction", || async {
        (site.updating().await == ["web-1:c"]).then_some(())
    })
    .await;

    site.report("web-1", "Done", "c", "").await;
    site.noted(
        "web",
        handshake::IN_PROGRESS,
        "1 of 2 nodes updated; updating web-2",
    )
    .await;
    assert_eq!(
        site.machine_note("web-1", RELEASE_VERSION).await.unwrap(),
        "1.34.3"
    );
    assert_eq!(
        site.machine_note("web-2", RELEASE_VERSION).await.unwrap(),
        "1.33.4"
    );
    assert!(
        site.machine_note("web-1", SKIP_REMEDIATION_ANNOTATION)
            .await
            .is_none()
    );
    eventually("the offer to close", || async {
        site.offer_for("web-1", "web").await.is_none().then_some(())
    })
    .await;

    // A machine that was launched before the change joins late.
    site.join("web", "web-3").await;
    site.noted("web", handshake::IN_PROGRESS, "1 of 3").await;
    site.report("web-2", "Done", "c", "").await;
    site.noted(
        "web",
        handshake::IN_PROGRESS,
        "2 of 3 nodes updated; updating web-3",
    )
    .await;
    site.report("web-3", "Done", "c", "").await;
    site.noted("web", handshake::CURRENT, "c").await;
    let set = site.set("web").await;
    assert!(
        ![handshake::IN_PROGRESS, handshake::FAILED]
            .iter()
            .any(|key| set.annotations().contains_key(*key))
    );
    site.offers_are_gone().await;

    // A new updater leaves the settled pool alone, and clears up after one that is deleted.
    let writes = site.restart_updater().await;
    site.aim("web-2", 1, "b", "1.33.4").await;
    site.noted("web-2", handshake::IN_PROGRESS, "updating other")
        .await;
    Connection::new(site.management.client())
        .delete(&site.set("web-2").await)
        .await
        .unwrap();
    site.offers_are_gone().await;
    let writes = writes.take();
    assert!(
        writes
            .iter()
            .all(|write| write.contains("machinesets/web-2") || write.contains("machines/other")),
        "{writes:?}"
    );
}
