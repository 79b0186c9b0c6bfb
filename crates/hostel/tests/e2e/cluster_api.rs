//! Pools under the real Cluster API manager.
//!
//! `HOSTEL_TEST_CLUSTER_API_MANAGER` names its program, and `HOSTEL_TEST_CLUSTER_API_CONFIG` the
//! directory `config` of the sources that it was built from.

use std::path::{Path, PathBuf};

use hostel_api::{capi::Machine, infra::LocalMachine, keys, node_pool::NodePool};
use hostel_control_plane::{Credential, Identity};
use hostel_reconcile::Filter;
use hostel_testkit::eventually;
use k8s_openapi::{ByteString, api::core::v1::Node};
use kube::ResourceExt;
use serde_json::{Value, json};
use tokio::process::{Child, Command};

use crate::{
    harness::{Cluster, Host},
    workload::patch,
};

const PLANE: &str = "clusters-demo";
const WEBHOOKS: &str = "127.0.0.1:9443";

#[test]
#[ignore = "needs a build of Cluster API's manager"]
fn cluster_api_itself_creates_rolls_and_deletes_pools() {
    let [program, config] = ["MANAGER", "CONFIG"].map(|name| {
        let variable = format!("HOSTEL_TEST_CLUSTER_API_{name}");
        PathBuf::from(std::env::var_os(&variable).expect(&variable))
    });
    // Root, for the network namespace: the manager's webhooks listen on every interface.
    Host::with_root(async |host| {
        host.up("--simulated --nodes 1").await;
        let (management, guest) = (host.management().await, host.guest("demo").await);
        let inherited = management.machines("demo").await;
        let _manager = Manager::start(host, &management, &program, &config).await;
        management
            .kubectl(&format!(
                "-n {PLANE} wait cluster --all --for condition=Available --timeout 120s"
            ))
            .await
            .ok();

        let create = "create nodepool local --simulated --cluster-name demo";
        host.hostel(&format!("{create} --name web --replicas 2 --auto-repair"))
            .await
            .ok();
        let created = settled(&management, &guest, "web", 2, &[]).await;
        let machines = management
            .api
            .list::<Machine>(Filter::default())
            .await
            .unwrap();
        for machine in machines
            .iter()
            .filter(|it| created.contains(&it.name_any()))
        {
            // Only Cluster API itself writes this.
            assert!(
                machine
                    .status
                    .as_ref()
                    .unwrap()
                    .other
                    .contains_key("deprecated")
            );
        }

        let kubelet = json!({
            "apiVersion": "machineconfiguration.openshift.io/v1", "kind": "KubeletConfig",
            "metadata": {"name": "dense"}, "spec": {"kubeletConfig": {"maxPods": 200}},
        });
        let data = json!({"config": kubelet.to_string()});
        management.apply(json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "dense"}, "data": data})).await;
        patch(
            &management,
            "nodepool web",
            json!({"spec": {"config": [{"name": "dense"}]}}),
        )
        .await;
        settled(&management, &guest, "web", 2, &created).await;

        host.hostel("destroy nodepool --name web").await.ok();
        assert_eq!(management.machines("demo").await, inherited);
        assert_eq!(guest.ready_nodes(1).await, [inherited[0].0.clone()]);
        let hosts = management.api.list::<LocalMachine>(Filter::default());
        assert_eq!(hosts.await.unwrap().len(), 1);

        a_brought_machine_is_provisioned(host, &management).await;
        host.hostel("destroy cluster --name demo").await.ok();
        let left = management.kubectl("get cluster-api -A -o name").await;
        assert_eq!(left.ok(), "");
    });
}

/// Waits until `pool` has `count` Ready Nodes, none of them in `old`, and says that it is done.
async fn settled(
    management: &Cluster,
    guest: &Cluster,
    pool: &str,
    count: i32,
    old: &[String],
) -> Vec<String> {
    eventually(&format!("new nodes in pool {pool}"), || async {
        let of_pool = Filter::labels(format!("{}={pool}", keys::NODE_POOL));
        let nodes = guest.api.list::<Node>(of_pool).await.ok()?;
        let names: Vec<_> = nodes.iter().map(ResourceExt::name_any).collect();
        let status = management
            .api
            .get::<NodePool>("clusters", pool)
            .await
            .ok()??
            .status?;
        let is = |kind: &str| hostel_api::conditions::is_true(&status.conditions, kind);
        let done = is("Ready") && is("AllNodesHealthy") && !is("UpdatingConfig");
        let all_new = !names.iter().any(|name| old.contains(name));
        (done && all_new && status.replicas == count && names.len() == count as usize)
            .then_some(names)
    })
    .await
}

async fn a_brought_machine_is_provisioned(host: &Host, management: &Cluster) {
    host.hostel("create nodepool none --cluster-name demo --name rack")
        .await
        .ok();
    host.hostel("node invite rack --name one --address 192.0.2.7")
        .await
        .ok();
    eventually("the Machine to have its address", || async {
        let machine = management.api.get::<Machine>(PLANE, "one").await.ok()??;
        let addresses = machine.addresses();
        addresses
            .iter()
            .any(|it| it.address == "192.0.2.7")
            .then_some(())
    })
    .await;
}

struct Manager {
    _process: Child,
    log: PathBuf,
}

impl Manager {
    async fn start(host: &Host, management: &Cluster, program: &Path, config: &Path) -> Self {
        let apply = format!(
            "apply --server-side --force-conflicts -f {}",
            config.display()
        );
        management.kubectl(&format!("{apply}/crd/bases")).await.ok();
        management
            .kubectl(&format!("{apply}/rbac/role.yaml"))
            .await
            .ok();
        let directory = host.scratch().join("cluster-api");
        std::fs::create_dir(&directory).unwrap();
        let kubeconfig = directory.join("kubeconfig");
        std::fs::write(&kubeconfig, account(host, management).await).unwrap();
        register_webhooks(management, config, &directory).await;

        let log = directory.join("log");
        let process = Command::new(program)
            .env_clear()
            .arg(format!("--kubeconfig={}", kubeconfig.display()))
            .arg(format!("--webhook-cert-dir={}", directory.display()))
            .args(["--health-addr=0", "--diagnostics-address=0"])
            .stderr(std::fs::File::create(&log).unwrap())
            .kill_on_drop(true)
            .spawn();
        let manager = Self {
            _process: process.unwrap(),
            log,
        };
        eventually("hostel to publish the Cluster", || async {
            let clusters = management.kubectl("get clusters -A -o name").await;
            (!clusters.stdout.is_empty()).then_some(())
        })
        .await;
        manager
    }
}

impl Drop for Manager {
    fn drop(&mut self) {
        let log = std::fs::read_to_string(&self.log).unwrap_or_default();
        let lines: Vec<_> = log.lines().collect();
        if std::thread::panicking() {
            eprintln!("--- Cluster API");
            let last = &lines[lines.len().saturating_sub(40)..];
            last.iter().for_each(|line| eprintln!("{line:.420}"));
        } else {
            assert_eq!(
                lines
                    .iter()
                    .find(|line| line.contains("cannot list") || line.contains("User \\\"system:")),
                None
            );
        }
    }
}

/// A kubeconfig with the manager's own role, and the one that `hostel install` adds to it.
async fn account(host: &Host, management: &Cluster) -> String {
    let rendered = host.hostel("install render -o json --image a").await.json();
    let mut objects = rendered["items"].as_array().unwrap().iter();
    let ours = "hostel-for-cluster-api";
    management
        .apply(objects.find(|it| it["metadata"]["name"] == ours).unwrap())
        .await;
    management
        .kubectl("create serviceaccount manager")
        .await
        .ok();
    for role in ["manager-role", ours] {
        let bind = format!(
            "create clusterrolebinding {role} --clusterrole {role} --serviceaccount clusters:manager"
        );
        management.kubectl(&bind).await.ok();
    }
    let token = management.kubectl("create token manager").await.ok();
    let mut kubeconfig = management.kubectl("config view --raw -o json").await.json();
    kubeconfig["users"][0]["user"] = json!({"token": token.trim()});
    kubeconfig.to_string()
}

async fn register_webhooks(management: &Cluster, config: &Path, directory: &Path) {
    let now = jiff::Timestamp::now();
    let authority = Credential::new_authority("webhooks", now).unwrap();
    let identity = Identity::server("webhooks", vec!["127.0.0.1".to_owned()]);
    let serving = authority.issue(&identity, now).unwrap();
    std::fs::write(directory.join("tls.crt"), serving.certificate).unwrap();
    std::fs::write(directory.join("tls.key"), serving.key).unwrap();
    let bundle = ByteString(authority.certificate.into());
    let text = std::fs::read_to_string(config.join("webhook/manifests.yaml")).unwrap();
    for mut configuration in serde_saphyr::from_multiple::<Value>(&text).unwrap() {
        for webhook in configuration["webhooks"].as_array_mut().unwrap() {
            let path = webhook["clientConfig"]["service"]["path"].as_str().unwrap();
            let url = format!("https://{WEBHOOKS}{path}");
            webhook["clientConfig"] = json!({"url": url, "caBundle": bundle});
        }
        management.apply(configuration).await;
    }
}
