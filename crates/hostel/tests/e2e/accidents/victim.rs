//! A hosted cluster that accidents happen to, and the accidents that are the same on either runtime.

use std::{cell::Cell, collections::BTreeSet, fs, process::Stdio};

use hostel_api::{capi::Machine, hosted_cluster::HostedCluster};
use hostel_reconcile::Filter;
use hostel_testkit::eventually;
use k8s_openapi::api::core::v1::{ConfigMap, Node};
use kube::ResourceExt;
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use serde_json::{Value, json};
use tokio::process::Command;

use crate::harness::{Cluster, Host, Ran, finish, run};

pub const BACKUP: &str = "good.tar.gz";
const WITNESS: &str = "acknowledged-";

/// Cluster `name` of namespace `clusters`.
pub struct Victim<'a> {
    pub host: &'a Host,
    pub management: &'a Cluster,
    pub guest: &'a Cluster,
    pub name: &'a str,
    /// How many writes the cluster must have, and how many of them the backup has.
    writes: Cell<usize>,
    saved_writes: Cell<usize>,
}

impl<'a> Victim<'a> {
    pub fn new(host: &'a Host, management: &'a Cluster, guest: &'a Cluster, name: &'a str) -> Self {
        Self {
            host,
            management,
            guest,
            name,
            writes: Cell::new(0),
            saved_writes: Cell::new(0),
        }
    }

    pub fn plane(&self) -> String {
        format!("clusters-{}", self.name)
    }

    fn command(&self, arguments: &str) -> Command {
        let kubeconfig = self.management.kubeconfig.display();
        (self.host).command(&format!("--kubeconfig {kubeconfig} {arguments}"))
    }

    pub async fn hostel(&self, arguments: &str) -> Ran {
        run(&mut self.command(arguments), "").await
    }

    /// kubectl in the control plane's namespace.
    pub async fn in_plane(&self, arguments: &str) -> Ran {
        let arguments = format!("-n {} {arguments}", self.plane());
        self.management.kubectl(&arguments).await
    }

    pub async fn back_up(&self) {
        self.write().await;
        let backup = format!("backup --name {} -f {BACKUP} --overwrite", self.name);
        self.hostel(&backup).await.ok();
        self.saved_writes.set(self.writes.get());
    }

    /// Restores, and checks that only `--replace` costs the writes since the backup.
    pub async fn restore(&self, flags: &str) -> Value {
        let restore = format!("restore -f {BACKUP} --timeout 3m -o json {flags}");
        let result = self.hostel(&restore).await.json();
        let replaces = flags.contains("--replace");
        if replaces {
            self.writes.set(self.saved_writes.get());
        }
        self.has_every_write().await;
        assert_eq!(result["keptData"], !replaces);
        result
    }

    /// A Secret, which only the right keys can read back, and a ConfigMap.
    pub async fn write(&self) {
        let name = format!("{WITNESS}{}", self.writes.get());
        let object = |kind| json!({"apiVersion": "v1", "kind": kind, "metadata": {"name": name}, "data": {"word": "a2VwdA=="}});
        let list = json!({"apiVersion": "v1", "kind": "List", "items": [object("Secret"), object("ConfigMap")]});
        eventually("a write to be acknowledged", || async {
            let applied = run(&mut self.guest.command("apply -f -"), &list.to_string()).await;
            (applied.code == Some(0)).then_some(())
        })
        .await;
        self.writes.set(self.writes.get() + 1);
    }

    pub async fn has_every_write(&self) {
        let names = eventually("the cluster to answer", || async {
            let listed = self.guest.kubectl("get secrets,configmaps -o name").await;
            (listed.code == Some(0)).then_some(listed.stdout)
        });
        assert_eq!(names.await.matches(WITNESS).count(), 2 * self.writes.get());
    }

    /// The UIDs of the Nodes, once each Machine has one and is ready.
    pub async fn nodes(&self) -> BTreeSet<String> {
        eventually("every Machine to have its Node", || async {
            // With kubectl, which reads its kubeconfig anew each time.
            let machines = self.in_plane("get machines -o json").await.stdout;
            let mut machines: Value = serde_json::from_str(&machines).ok()?;
            let machines: Vec<Machine> = serde_json::from_value(machines["items"].take()).ok()?;
            let nodes = self.guest.api.list::<Node>(Filter::default()).await.ok()?;
            let is_ready =
                |it: &Machine| it.is("Ready") && it.metadata.deletion_timestamp.is_none();
            (machines.iter().all(is_ready) && machines.len() == nodes.len())
                .then(|| nodes.iter().filter_map(ResourceExt::uid).collect())
        })
        .await
    }

    /// Waits until `hostel status` says `words`, and returns all that it says.
    pub async fn status_says(&self, words: &str) -> String {
        eventually(&format!("status to say {words:?}"), || async {
            Some(self.hostel("status").await.stdout).filter(|text| text.contains(words))
        })
        .await
    }

    pub async fn becomes_ready(&self) {
        eventually("the cluster and its pools to be Ready", || async {
            let status = self.hostel(&format!("status {} -o json", self.name)).await;
            let status: Value = serde_json::from_str(&status.stdout).ok()?;
            let cluster = &status["clusters"][0];
            let mut all = cluster["pools"].as_array()?.iter().chain([cluster]);
            all.all(|it| it["state"] == "Ready").then_some(())
        })
        .await;
    }

    pub async fn loses_its_keys(&self) {
        let nodes = self.nodes().await;
        self.write().await;
        self.in_plane("delete secret control-plane-keys").await.ok();
        self.status_says("control-plane-keys is gone").await;
        self.restore("").await;
        self.becomes_ready().await;
        assert_eq!(self.nodes().await, nodes);
    }

    /// `lose` deletes etcd's data and ends its processes. The cluster is then restored.
    pub async fn loses_its_data(&self, lose: impl Future<Output = ()>) -> Value {
        let machines = self.management.machines(self.name).await;
        let good = fs::read(self.host.scratch().join(BACKUP)).unwrap();
        lose.await;
        let says = eventually("status to say to restore", || async {
            let found = self.guest.api.get::<ConfigMap>("default", "acknowledged-0");
            // An API server whose etcd is down lets a request wait.
            let found = tokio::time::timeout(std::time::Duration::from_secs(1), found).await;
            assert!(!matches!(found, Ok(Ok(None))), "etcd has started empty");
            let cluster = self
                .management
                .api
                .get::<HostedCluster>("clusters", self.name);
            cluster.await.ok()??.data_loss().map(str::to_owned)
        });
        assert!(says.await.contains("hostel restore -f BACKUP --replace"));
        let status = self.status_says("has lost its").await;
        assert!(
            status.contains(&format!("clusters/{}  Blocked", self.name)),
            "{status}"
        );

        let backup = format!("backup --name {} -f {BACKUP} --overwrite", self.name);
        self.hostel(&backup).await.failed_with("hostel restore");
        assert!(fs::read(self.host.scratch().join(BACKUP)).unwrap() == good);
        let result = self.restore("--replace").await;
        assert_eq!(self.management.machines(self.name).await, machines);
        result
    }

    pub async fn interrupted_backups_leave_nothing(&self) {
        let folder = self.host.scratch().join("interrupted");
        let backup = format!("backup --name {} -f interrupted/backup.tar.gz", self.name);
        for signal in [Signal::SIGTERM, Signal::SIGKILL] {
            let caught = eventually("to catch a backup while it writes", || async {
                let _ = fs::remove_dir_all(&folder);
                fs::create_dir(&folder).unwrap();
                let mut command = self.command(&backup);
                let command = command.stdout(Stdio::piped()).stderr(Stdio::piped());
                let mut process = command.spawn().unwrap();
                let pid = process.id().unwrap();
                let is_writing = || {
                    let open = fs::read_dir(format!("/proc/{pid}/fd"))
                        .into_iter()
                        .flatten();
                    let mut files = open
                        .flatten()
                        .filter_map(|it| fs::read_link(it.path()).ok());
                    files.any(|file| file.starts_with(&folder))
                };
                while process.try_wait().unwrap().is_none() {
                    if is_writing() {
                        kill(Pid::from_raw(pid.try_into().unwrap()), signal).unwrap();
                        break;
                    }
                    std::thread::yield_now();
                }
                finish(process).await;
                // It may have been just about to finish.
                (!folder.join("backup.tar.gz").exists()).then_some(())
            });
            caught.await;
            let left = Vec::from_iter(fs::read_dir(&folder).unwrap().flatten());
            assert!(left.is_empty(), "{signal} left {left:?}");
        }
    }

    /// The HostedCluster as its user wrote it, for applying it again as a GitOps tool would.
    pub async fn manifest(&self) -> Value {
        let get = format!("-n clusters get hostedcluster {} -o json", self.name);
        let mut cluster = self.management.kubectl(&get).await.json();
        cluster["metadata"] = json!({"name": self.name});
        cluster["status"].take();
        cluster["spec"]["infraID"].take();
        cluster["spec"]["clusterID"].take();
        cluster
    }

    /// The management cluster has lost the cluster's objects and keys, but its data and hosts are there.
    pub async fn is_taken_over(&self, manifest: &Value) -> Value {
        let status = self
            .status_says(&format!("cluster clusters/{}  Unknown", self.name))
            .await;
        assert!(status.contains("hostel restore"), "{status}");
        // A namesake neither starts over the data, nor takes it along when it is deleted.
        let delete = format!("-n clusters delete hostedcluster {}", self.name);
        for then in [Some(delete), None] {
            let mut apply = self.management.command("-n clusters apply -f -");
            run(&mut apply, &manifest.to_string()).await.ok();
            self.status_says("has left its data, which is kept").await;
            if let Some(delete) = then {
                self.management.kubectl(&delete).await.ok();
            }
        }
        let result = self.restore("").await;
        assert_eq!(result["deletedMachines"], json!([]));
        result
    }

    /// Deletes objects with their finalizers taken off. The operator must be away.
    pub async fn force_out(&self, namespace: &str, kinds: &str) {
        let kubectl = async |arguments: String| {
            let arguments = format!("-n {namespace} {arguments}");
            self.management.kubectl(&arguments).await.ok()
        };
        let names = kubectl(format!("get {kinds} -o name")).await;
        let patch = json!({"metadata": {"finalizers": null, "annotations": {"hostel.dev/allow-deletion": "true"}}});
        kubectl(format!("patch {names} --type merge -p {patch}")).await;
        kubectl(format!("delete {names} --ignore-not-found")).await;
    }
}
