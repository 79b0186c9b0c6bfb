//! `backup` and `restore`, after each way of losing a cluster.

use std::{collections::BTreeMap, fs, os::unix::fs::PermissionsExt};

use hostel_api::node_pool::NodePool;
use hostel_local::supervisor::Supervisor;
use hostel_testkit::eventually;
use k8s_openapi::api::core::v1::ConfigMap;
use serde_json::{Value, json};

use crate::harness::{Cluster, Host, Ran};

const FILE: &str = "saved.tar.gz";
/// Kinds that come and go by themselves, or with a node.
const FLEETING: &str = "events leases nodes csinodes pods profiles certificatesigningrequests \
                        endpoints endpointslices componentstatuses";

/// A backup of a hosted cluster in namespace `clusters`, on either runtime.
pub struct Saved<'a> {
    host: &'a Host,
    management: &'a Cluster,
    guest: &'a Cluster,
    name: &'a str,
    objects: BTreeMap<String, Value>,
}

/// The UID and contents of every lasting object, by kind, namespace and name.
async fn objects(guest: &Cluster) -> BTreeMap<String, Value> {
    let kinds = guest
        .kubectl("api-resources --verbs list -o name")
        .await
        .ok();
    let is_fleeting = |kind: &str| {
        FLEETING
            .split(' ')
            .any(|it| kind.split('.').next() == Some(it))
    };
    let kinds = Vec::from_iter(kinds.lines().filter(|kind| !is_fleeting(kind))).join(",");
    let list = guest
        .kubectl(&format!("get {kinds} -A -o json"))
        .await
        .json();
    let items = list["items"].as_array().unwrap().iter();
    // The operator rewrites these: tokens rotate, and a tunnel that is made again has another port.
    let is_rewritten = |it: &Value| {
        it["type"] == "bootstrap.kubernetes.io/token"
            || (it["kind"] == "ConfigMap" && it["metadata"]["name"] == "hostel-tunnel")
    };
    (items.filter(|it| !is_rewritten(it)))
        .map(|it| {
            let meta = &it["metadata"];
            let key = format!("{} {} {}", it["kind"], meta["namespace"], meta["name"]);
            (
                key,
                json!([meta["uid"], it["data"], it["spec"], it["rules"]]),
            )
        })
        .collect()
}

impl<'a> Saved<'a> {
    /// Adds some objects to the cluster, and backs it up.
    pub async fn of(
        host: &'a Host,
        management: &'a Cluster,
        guest: &'a Cluster,
        name: &'a str,
    ) -> Self {
        for object in ["secret generic", "configmap"] {
            let create = format!("create {object} precious --from-literal word=hunter2");
            guest.kubectl(&create).await.ok();
        }
        let saved = Self {
            objects: objects(guest).await,
            host,
            management,
            guest,
            name,
        };
        let backup = format!("backup --name {name} -f {FILE} -o json");
        let summary = saved.hostel(&backup).await.json();
        assert!(summary["etcdKeys"].as_u64().unwrap() > 100, "{summary}");
        saved
    }

    async fn hostel(&self, arguments: &str) -> Ran {
        let kubeconfig = self.management.kubeconfig.display();
        (self
            .host
            .hostel(&format!("--kubeconfig {kubeconfig} {arguments}")))
        .await
    }

    /// Checks, with the kubeconfig from before the backup, that every object is back.
    async fn restore(&self, flags: &str) -> Value {
        let restore = format!("restore -f {FILE} --timeout 3m -o json {flags}");
        let result = self.hostel(&restore).await.json();

        assert_eq!(result["warnings"], json!([]));
        let found = objects(self.guest).await;
        let mut lost = self.objects.clone();
        lost.retain(|key, before| found.get(key) != Some(before));
        assert!(lost.is_empty(), "lost or changed: {:?}", lost.keys());
        result
    }

    /// Restores over the cluster, after `mishap`. The Machines stay, and `node` keeps working.
    pub async fn restore_in_place(&self, node: &str, mishap: impl Future<Output = ()>) {
        let guest = self.guest;
        let machines = self.management.machines(self.name).await;
        guest.kubectl("delete secret precious").await.ok();
        let later = guest.kubectl("create configmap later -o json").await.json();
        mishap.await;

        let refused = self.hostel(&format!("restore -f {FILE}")).await;
        refused.failed_with("add --replace");
        self.restore("--replace").await;
        let found = guest.api.get::<ConfigMap>("default", "later").await;
        assert!(found.unwrap().is_none());
        // A watcher that has seen more than the backup holds is sent back to list.
        let revision = later["metadata"]["resourceVersion"].as_str().unwrap();
        let watch =
            format!("/api/v1/configmaps?watch=1&timeoutSeconds=5&resourceVersion={revision}");
        let answer = guest.kubectl(&format!("get --raw {watch}")).await;
        assert!(format!("{answer:?}").contains("too old"), "{answer:?}");
        guest
            .start_pod("after-restore", node, "exec sleep 3600")
            .await;
        assert_eq!(self.management.machines(self.name).await, machines);
    }

    /// Returns the JSON result of the restore.
    pub async fn destroy_and_restore(&self) -> Value {
        let destroy = format!("destroy cluster --name {}", self.name);
        self.hostel(&destroy).await.ok();
        self.restore("").await
    }
}

#[test]
fn a_cluster_comes_back_with_its_objects_and_its_node() {
    Host::with_root(async |host| {
        host.up("--nodes 1").await;
        let (management, guest) = (host.management().await, host.guest("demo").await);
        let node = guest.ready_nodes(1).await.remove(0);
        management
            .apply(include_str!("../../../../examples/tuning-sysctl.yaml"))
            .await;
        let tune =
            r#"patch nodepool demo --type merge -p {"spec":{"tuningConfig":[{"name":"sysctl"}]}}"#;
        management.kubectl(tune).await.ok();
        guest
            .start_pod(
                "witness",
                &node,
                "echo $RANDOM$RANDOM > /born; exec sleep 3600",
            )
            .await;
        let born = guest.exec("witness", "cat /born").await.ok();
        let still_runs = || async {
            let answer = eventually("the first pod to answer", || async {
                Some(guest.exec("witness", "cat /born").await).filter(|it| it.code == Some(0))
            });
            assert_eq!(answer.await.stdout, born);
        };

        let saved = Saved::of(host, &management, &guest, "demo").await;
        bad_files_are_refused(host).await;

        let lose_data = async {
            fs::remove_dir_all(host.home.path().join("planes/clusters-demo/data")).unwrap();
            host.kill("etcd.clusters-demo").await;
        };
        saved.restore_in_place(&node, lose_data).await;
        still_runs().await;

        lose_objects_and_interrupt_a_restore(host, &management).await;
        assert_eq!(saved.restore("").await["deletedMachines"], json!([]));
        guest
            .start_pod("after-adoption", &node, "exec sleep 3600")
            .await;
        still_runs().await;
        pool_settles(&management).await;
        let machines = management.machines("demo").await;
        assert!(
            matches!(&machines[..], [(name, _)] if *name == node),
            "{machines:?}"
        );

        // Destroying a cluster removes its hosts too.
        let result = saved.destroy_and_restore().await;
        assert_eq!(result["deletedMachines"], json!([node]));
        pool_settles(&management).await;
        assert_ne!(guest.ready_nodes(1).await, [node]);
    });
}

async fn bad_files_are_refused(host: &Host) {
    let path = host.scratch().join(FILE);
    assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    let again = format!("backup --name demo -f {FILE}");
    host.hostel(&again).await.failed_with("add --overwrite");

    let api_server = host.pid("kube-apiserver.clusters-demo").await;
    let sound = fs::read(path).unwrap();
    let mut flipped = sound.clone();
    flipped[sound.len() / 2] ^= 1;
    for bytes in [&flipped, &sound[..sound.len() - 1]] {
        fs::write(host.scratch().join("bad"), bytes).unwrap();
        let refused = host.hostel("restore -f bad --replace").await;
        refused.failed_with("cannot use bad: it is damaged");
    }
    let keys = "-n clusters-demo get secret control-plane-keys -o json";
    let keys = host.management().await.kubectl(keys).await.ok();
    assert!(!keys.contains("restore-"));
    assert_eq!(host.pid("kube-apiserver.clusters-demo").await, api_server);
}

/// As when the management cluster is lost and the hosts are not. With no operator, the restore
/// cannot get past making the objects.
async fn lose_objects_and_interrupt_a_restore(host: &Host, management: &Cluster) {
    let supervisor = Supervisor::connect(&host.home).await.unwrap().unwrap();
    supervisor.remove("operator").await.unwrap();
    let kinds = "hostedclusters,nodepools,machinedeployments,machinesets,machines,localmachines";
    for namespace in ["clusters", "clusters-demo"] {
        let held = format!("-n {namespace} get {kinds} -o name");
        let held = management.kubectl(&held).await.ok();
        let release = r#"--type merge -p {"metadata":{"finalizers":null,"annotations":{"hostel.dev/allow-deletion":"true"}}}"#;
        (management
            .kubectl(&format!("-n {namespace} patch {held} {release}"))
            .await)
            .ok();
        let delete =
            format!("-n {namespace} delete {kinds},secrets,configmaps,localmachinetemplates --all");
        management.kubectl(&delete).await.ok();
    }
    let interrupted = host
        .hostel(&format!("restore -f {FILE} --timeout 1s"))
        .await;
    interrupted.failed_with("the restore is unfinished; run it again");
    host.up("--empty").await;
}

async fn pool_settles(management: &Cluster) {
    eventually("the pool to be ready, with no rollout", || async {
        let pool = management
            .api
            .get::<NodePool>("clusters", "demo")
            .await
            .ok()??;
        let status = pool.status?;
        let is = |kind| hostel_api::conditions::is_true(&status.conditions, kind);
        (is("Ready") && is("AllMachinesReady") && !is("UpdatingConfig")).then_some(())
    })
    .await;
}
