//! Objects that are forced out neither double nor leak machines, and hold up no later deletion.

use hostel_api::capi::{Machine, MachineDeployment, MachineSet};
use hostel_reconcile::Filter;
use hostel_testkit::eventually;
use kube::{Resource, ResourceExt};
use serde_json::{Value, json};

use super::{PLANE, gone, hosts, names};
use crate::harness::{Cluster, Host};

const STRIP: &str = r#"--type merge -p {"metadata":{"finalizers":null}}"#;

struct Scene<'a> {
    host: &'a Host,
    management: Cluster,
    /// The names and UIDs of the Machines that must stay.
    machines: Vec<(String, String)>,
}

#[test]
fn machines_outlive_their_owners_and_are_taken_back() {
    Host::with(async |host| {
        host.up("--simulated --nodes 2").await;
        let create = "create nodepool local --name kept --cluster-name demo --simulated \
                      --node-count 1 --node-upgrade-type InPlace";
        host.hostel(create).await.ok();
        let management = host.management().await;
        management.settled_pool("kept", 1).await;
        let scene = Scene {
            host,
            machines: management.machines("demo").await,
            management,
        };
        let before = hosts(host);
        scene.owners_are_orphaned().await;
        scene.an_infrastructure_object_is_deleted().await;
        scene.pools_are_forced_out_and_made_again().await;
        assert_eq!(hosts(host), before);
        scene.what_is_left_can_be_destroyed().await;
    });
}

impl Scene<'_> {
    async fn kubectl(&self, arguments: &str) {
        self.management.kubectl(arguments).await.ok();
    }

    /// Waits until each Machine has its chain of owners, and fails as soon as one is added or lost.
    async fn whole_again(&self) {
        let (api, all) = (&self.management.api, || Filter::namespace(PLANE));
        eventually("the Machines to be taken back", || async {
            let deployments = api.list::<MachineDeployment>(all()).await.unwrap();
            let sets = api.list::<MachineSet>(all()).await.unwrap();
            let machines = api.list::<Machine>(all()).await.unwrap();
            let staying = machines
                .iter()
                .filter(|it| it.metadata.deletion_timestamp.is_none());
            let found = Vec::from_iter(staying.map(|it| (it.name_any(), it.uid().unwrap())));
            assert_eq!(found, self.machines);
            let is_kept =
                |set: &MachineSet| set.name_any() == "kept" || is_owned(set, &deployments);
            (sets.iter().all(is_kept) && machines.iter().all(|it| is_owned(it, &sets)))
                .then_some(())
        })
        .await;
        self.management.settled_pool("demo", 2).await;
        self.management.settled_pool("kept", 1).await;
    }

    async fn owners_are_orphaned(&self) {
        let current = "machineset -l cluster.x-k8s.io/deployment-name=demo";
        for what in ["machinedeployment demo", current, "machineset kept"] {
            let allow = "hostel.dev/allow-deletion=true";
            self.kubectl(&format!("-n {PLANE} annotate {what} {allow}"))
                .await;
            self.kubectl(&format!("-n {PLANE} delete {what} --cascade=orphan"))
                .await;
            self.whole_again().await;
        }
    }

    async fn an_infrastructure_object_is_deleted(&self) {
        let what = format!("-n {PLANE} localmachine {}", self.machines[0].0);
        let get = format!("get {what} -o jsonpath={{.spec}}");
        let spec = self.management.kubectl(&get).await.ok();
        self.kubectl(&format!("delete {what}")).await;
        // A simulated host runs in the operator, and resumes only through its object.
        self.host.kill("operator").await;
        eventually("the LocalMachine to be made again", || async {
            (self.management.kubectl(&get).await.stdout == spec).then_some(())
        })
        .await;
    }

    async fn manifest(&self, pool: &str) -> Value {
        let get = format!("get nodepool {pool} -o json");
        let mut manifest = self.management.kubectl(&get).await.json();
        manifest["metadata"] = json!({"name": pool});
        manifest.as_object_mut().unwrap().remove("status");
        manifest
    }

    async fn pools_are_forced_out_and_made_again(&self) {
        let manifests = [self.manifest("demo").await, self.manifest("kept").await];
        self.kubectl("delete nodepool demo kept --cascade=orphan")
            .await;
        assert_eq!(self.management.machines("demo").await, self.machines);
        let status = self.host.hostel("status").await.stdout;
        assert!(
            status.contains("hostel destroy nodepool -n clusters --name kept"),
            "{status}"
        );

        let mut other = manifests[0].clone();
        other["spec"]["management"] = json!({"upgradeType": "InPlace"});
        self.management.apply(other).await;
        self.kubectl(r#"wait nodepool/demo --timeout 5m --for jsonpath={.status.conditions[?(@.type=="Ready")].reason}=MachinesLeftBehind"#).await;
        self.kubectl("delete nodepool demo").await;

        for manifest in manifests {
            self.management.apply(manifest).await;
        }
        self.whole_again().await;
    }

    async fn what_is_left_can_be_destroyed(&self) {
        let (host, management) = (self.host, &self.management);
        self.kubectl("delete nodepool kept --cascade=orphan").await;
        host.hostel("destroy nodepool --name kept").await.ok();
        assert_eq!(hosts(host).len(), 2);

        // With no operator, neither finalizer has its effect, and the Machines have no owner at all.
        host.up("--no-operator").await;
        self.kubectl(&format!("patch nodepool demo {STRIP}")).await;
        self.kubectl("delete nodepool demo").await;
        for kind in ["machinedeployment", "machineset"] {
            let name = names(management, &format!("-n {PLANE} {kind}"))
                .await
                .remove(0);
            let what = format!("-n {PLANE} {kind} {name}");
            self.kubectl(&format!("annotate {what} hostel.dev/allow-deletion=true"))
                .await;
            self.kubectl(&format!("patch {what} {STRIP}")).await;
            self.kubectl(&format!("delete {what} --cascade=orphan"))
                .await;
        }
        // The garbage collector is done with this long before an operator sees it.
        self.kubectl("delete hostedcluster demo --cascade=orphan --wait=false")
            .await;
        host.up("--empty").await;
        gone(management, "hostedcluster demo").await;
        assert_eq!(hosts(host).len(), 2);
        assert!(host.pid("etcd.clusters-demo").await.is_some());

        host.hostel("destroy cluster --name demo").await.ok();
        gone(management, &format!("namespace {PLANE}")).await;
        assert!(hosts(host).is_empty());
    }
}

fn is_owned(child: &impl Resource, owners: &[impl Resource]) -> bool {
    let mut uids = child.owner_references().iter().map(|it| &it.uid);
    uids.any(|uid| {
        let mut owners = owners.iter().map(Resource::meta);
        owners.any(|it| it.uid.as_ref() == Some(uid) && it.deletion_timestamp.is_none())
    })
}
