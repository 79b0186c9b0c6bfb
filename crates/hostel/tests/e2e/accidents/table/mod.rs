//! Deletes, empties and orphans every kind of object and every folder that hostel keeps, one at a time.
//!
//! `HOSTEL_ACCIDENT=TEXT` runs only the accidents whose names contain that text.

pub mod objects;

use std::{collections::BTreeSet, fs, path::Path};

use hostel_testkit::eventually;
use serde_json::json;

use self::{Outcome::*, objects::Row};
use super::victim::Victim;
use crate::harness::{Host, walk};

/// Unless it says otherwise, every acknowledged write and every node is there afterwards.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Outcome {
    /// The API server refuses, with these words.
    Refused(&'static str),
    /// hostel makes it again.
    Heals,
    /// Status says these words, and the user applies their manifests again.
    Reapply(&'static str),
    /// Status says these words, and `hostel restore` puts back what is missing.
    Restore(&'static str),
    /// The same with `--replace`, which costs the writes since the backup.
    RestoreData(&'static str),
    /// It was the order to replace one node.
    Replaces,
    NotApplicable,
}

pub const HEALS: [Outcome; 3] = [Heals; 3];
pub const CANNOT_BE_EMPTIED: [Outcome; 3] = [Heals, NotApplicable, Heals];
const OF_A_POOL: [Outcome; 3] = [Refused("hostel destroy nodepool"), Heals, Heals];
const NAMESPACE: [Outcome; 3] = [
    Refused("hostel destroy cluster"),
    NotApplicable,
    Refused("hostel destroy cluster"),
];
pub const KEYS: Outcome = Restore("`hostel restore -f BACKUP` puts them back");

/// The outcomes of deleting, emptying and orphaning.
const OBJECTS: &[Row] = &[
    ("namespace/clusters-demo", NAMESPACE),
    ("namespace/clusters", NAMESPACE),
    (
        "hostedcluster/",
        [
            Refused("protected"),
            Heals,
            Reapply("clusters/demo  Unknown"),
        ],
    ),
    (
        "nodepool/demo",
        [Refused("protected"), Heals, Reapply("demo")],
    ),
    (
        "nodepool/kept",
        [Refused("protected"), Heals, Reapply("kept")],
    ),
    ("capacitypolicy/", [Reapply(""), Heals, Reapply("")]),
    ("configmap/settings-", HEALS),
    (
        "configmap/settings",
        [
            Restore("settings"),
            Reapply("settings"),
            Reapply("settings"),
        ],
    ),
    (
        "configmap/pages",
        [Restore("pages"), Reapply("pages"), Reapply("pages")],
    ),
    (
        "secret/ssh",
        [Restore("ssh"), Reapply("ssh"), Reapply("ssh")],
    ),
    ("secret/demo-admin-kubeconfig", HEALS),
    ("secret/control-plane-keys", [KEYS; 3]),
    ("secret/ignition-server-ca-cert", HEALS),
    ("secret/operator-kubeconfig", HEALS),
    ("secret/token-", HEALS),
    ("secret/user-data-", HEALS),
    ("configmap/cluster-ca", HEALS),
    ("configmap/hostel-tuning-", HEALS),
    ("configmap/tuned-", HEALS),
    ("configmap/nto-mc-", HEALS),
    ("machinedeployment/", OF_A_POOL),
    ("machineset/demo", OF_A_POOL),
    ("machineset/kept", OF_A_POOL),
    ("machinehealthcheck/", HEALS),
    ("localmachinetemplate/", CANNOT_BE_EMPTIED),
    ("localmachine/", HEALS),
    ("machine/", [Replaces, Heals, Replaces]),
];

const LOST_DATA: Outcome = RestoreData("has lost its data");
const LOST_MANAGEMENT: Outcome = Restore("cluster clusters/demo  Unknown");

/// Folders of the home, with the outcome of deleting one while the home is down or emptying it while it runs.
const FOLDERS: &[(&str, Outcome)] = &[
    ("logs", Heals),
    ("locks", Heals),
    ("images", Heals),
    ("supervisor", Heals),
    ("planes/clusters-demo/kube-apiserver", Heals),
    ("planes/clusters-demo/data", LOST_DATA),
    ("planes/clusters-demo", LOST_DATA),
    ("planes/management/data", LOST_MANAGEMENT),
    ("planes/management", LOST_MANAGEMENT),
    ("planes", RestoreData("cluster clusters/demo  Unknown")),
    // These are the hosts' own disks.
    ("simulated", Replaces),
    ("nodes", Replaces),
];

pub fn is_chosen(accident: &str) -> bool {
    let chosen = std::env::var("HOSTEL_ACCIDENT").map_or(true, |text| accident.contains(&text));
    if chosen {
        eprintln!("{} {accident}", jiff::Timestamp::now());
    }
    chosen
}

impl Victim<'_> {
    /// Waits for status to name the trouble, and does what it says.
    async fn follow(&self, outcome: Outcome, manifests: &str) {
        if let Reapply(words) | Restore(words) | RestoreData(words) = outcome {
            eventually(&format!("status to say {words:?}"), || async {
                let status = self.hostel("status").await.stdout;
                // The lines of objects that are well name them too.
                let mut trouble = status
                    .lines()
                    .filter(|line| !line.contains("  Ready") && !line.contains("  pid "));
                (words.is_empty() || trouble.any(|line| line.contains(words))).then_some(())
            })
            .await;
        }
        match outcome {
            Reapply(_) => self.management.apply(manifests).await,
            Restore(_) => drop(self.restore("").await),
            RestoreData(_) => drop(self.restore("--replace").await),
            Refused(_) | Heals | Replaces | NotApplicable => {}
        }
    }

    async fn loses_folder(&self, folder: &str, keep_empty: bool, outcome: Outcome) {
        let (host, nodes) = (self.host, self.nodes().await);
        self.back_up().await;
        self.write().await;
        // A node whose disk is gone notices that only when it boots.
        if !keep_empty || outcome == Replaces {
            host.hostel("down").await.ok();
        }
        let path = host.home.path().join(folder);
        eventually("a moment in which nothing is written there", || async {
            fs::remove_dir_all(&path).ok()
        })
        .await;
        if keep_empty {
            fs::create_dir_all(&path).unwrap();
        }
        if ["planes", "planes/management", "planes/management/data"].contains(&folder) {
            let refused = host.hostel("up --isolated --timeout 1m").await;
            refused.failed_with("`hostel up --empty`");
        }
        host.up("--empty").await;
        // A management plane that starts from nothing has new keys.
        fs::copy(host.home.kubeconfig(), &self.management.kubeconfig).unwrap();
        self.follow(outcome, "").await;
        if outcome == Replaces {
            let status = self.status_says("is gone").await;
            let lost = status
                .lines()
                .filter(|line| line.contains("─ machine ") && !line.contains("  Ready"));
            let lost = Vec::from_iter(
                lost.filter_map(|line| line.split("machine ").nth(1)?.split(' ').next()),
            );
            assert_eq!(lost.len(), 1, "{status}");
            self.in_plane(&format!("delete machine {} --timeout 2m", lost[0]))
                .await
                .ok();
            let status = self.hostel("status").await.ok();
            assert!(!status.contains(lost[0]), "its process is left: {status}");
        }
        self.becomes_ready().await;
        self.has_every_write().await;
        let kept = self.nodes().await.intersection(&nodes).count();
        assert_eq!(kept, nodes.len() - usize::from(outcome == Replaces));
    }
}

/// Pools `demo` and `kept` with a node each, and all that they can refer to.
fn manifests(demo_is_simulated: bool) -> String {
    let object = |api_version: &str, kind: &str, name: &str, mut rest: serde_json::Value| {
        (rest["apiVersion"], rest["kind"]) = (json!(api_version), json!(kind));
        rest["metadata"]["name"] = json!(name);
        rest
    };
    let protected = json!({"annotations": {"hostel.dev/protected": "true"}});
    let pool = |name, upgrade_type, simulated: bool, tuning: &[&str]| {
        let spec = json!({
            "clusterName": "demo", "release": {"image": "1.34.3"}, "replicas": 1,
            "management": {"upgradeType": upgrade_type, "autoRepair": true},
            "platform": {"type": "Local", "local": {"simulated": simulated}},
            "config": [{"name": "settings"}],
            "tuningConfig": Vec::from_iter(tuning.iter().map(|name| json!({"name": name}))),
        });
        object(
            HYPERSHIFT,
            "NodePool",
            name,
            json!({"metadata": protected, "spec": spec}),
        )
    };
    let kubelet = json!({"spec": {"kubeletConfig": {"maxPods": 50}}});
    let kubelet = object(
        "machineconfiguration.openshift.io/v1",
        "KubeletConfig",
        "dense",
        kubelet,
    );
    let tuned = json!({"spec": {
        "profile": [{"name": "pages", "data": "[main]\ninclude=openshift-node\n[bootloader]\ncmdline_pages=nosmt\n"}],
        "recommend": [{"profile": "pages", "priority": 20}],
    }});
    let tuned = object("tuned.openshift.io/v1", "Tuned", "pages", tuned);
    let cluster = json!({"release": {"image": "1.34.3"}, "platform": {"type": "Local"}, "sshKey": {"name": "ssh"}});
    let policy = json!({"clusterName": "demo", "template": "demo", "maxNodes": 1});
    let items = [
        object(
            "v1",
            "ConfigMap",
            "settings",
            json!({"data": {"config": kubelet.to_string()}}),
        ),
        object(
            "v1",
            "ConfigMap",
            "pages",
            json!({"data": {"tuning": tuned.to_string()}}),
        ),
        object(
            "v1",
            "Secret",
            "ssh",
            json!({"stringData": {"id_rsa.pub": "ssh-ed25519 AAAA test"}}),
        ),
        object(
            HYPERSHIFT,
            "HostedCluster",
            "demo",
            json!({"metadata": protected, "spec": cluster}),
        ),
        pool("demo", "Replace", demo_is_simulated, &[]),
        pool("kept", "InPlace", true, &["pages"]),
        object(
            "hostel.dev/v1alpha1",
            "CapacityPolicy",
            "demo",
            json!({"spec": policy}),
        ),
    ];
    json!({"apiVersion": "v1", "kind": "List", "items": items}).to_string()
}

const HYPERSHIFT: &str = "hypershift.openshift.io/v1beta1";

async fn with_victim(host: &Host, manifests: &str, test: impl AsyncFnOnce(&Victim)) {
    host.up("--empty").await;
    let management = host.management().await;
    management.kubectl("create namespace clusters").await.ok();
    management.apply(manifests).await;
    for pool in ["demo", "kept"] {
        management.settled_pool(pool, 1).await;
    }
    let guest = host.guest("demo").await;
    let victim = Victim::new(host, &management, &guest, "demo");
    victim.becomes_ready().await;
    victim.back_up().await;
    test(&victim).await;
}

#[test]
#[ignore = "in the slow suite"]
fn no_accident_to_an_object_costs_a_write_or_a_node() {
    Host::with(async |host| {
        let manifests = manifests(true);
        with_victim(host, &manifests, async |victim| {
            victim.assert_covered_by(OBJECTS).await;
            victim.suffers(OBJECTS, &manifests).await;
        })
        .await;
    });
}

#[test]
#[ignore = "in the slow suite"]
fn no_accident_to_a_folder_costs_a_write_or_a_node() {
    Host::with_root(async |host| {
        with_victim(host, &manifests(false), async |victim| {
            let home = host.home.path();
            let name = |path: &Path| path.strip_prefix(home).unwrap().display().to_string();
            let folders = walk(home, 1).into_iter().filter(|path| path.is_dir());
            let mut left = BTreeSet::from_iter(folders.map(|path| name(&path)));
            left.retain(|folder| FOLDERS.iter().all(|row| row.0 != folder));
            assert!(left.is_empty(), "the table lacks {left:?}");
            for (folder, outcome) in FOLDERS {
                for (verb, keep_empty) in [("Delete", false), ("Empty", true)] {
                    if is_chosen(&format!("{verb} {folder}")) {
                        victim.loses_folder(folder, keep_empty, *outcome).await;
                    }
                }
            }
        })
        .await;
    });
}
