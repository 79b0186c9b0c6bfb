//! Slips in a pool's spec and configuration, and a disk that fills.

use std::{
    fs::{self, File},
    io::Write,
    path::Path,
};

use hostel_api::{capi::Machine, conditions, keys, node_pool::NodePool};
use hostel_local::supervisor::{Supervisor, log_path};
use hostel_reconcile::Filter;
use hostel_testkit::eventually;
use kube::ResourceExt;
use nix::{
    mount::{MntFlags, MsFlags, mount, umount2},
    sched::{CloneFlags, unshare},
};
use serde_json::{Value, json};

use crate::{
    harness::{Cluster, Host, run},
    simulated::pool,
};

fn config_map(name: &str, key: &str, text: impl ToString) -> Value {
    json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}, "data": {key: text.to_string()}})
}

fn config(kind: &str, spec: Value) -> Value {
    json!({"apiVersion": "machineconfiguration.openshift.io/v1", "kind": kind, "metadata": {"name": "c"}, "spec": spec})
}

fn tuned(text: &str, matches: Value) -> Value {
    json!({"apiVersion": "tuned.openshift.io/v1", "kind": "Tuned", "metadata": {"name": "t"}, "spec": {
        "profile": [{"name": "t", "data": text}],
        "recommend": [{"profile": "t", "priority": 10, "match": matches}],
    }})
}

/// A pool of one node that lists the ConfigMap of its own name in `list`.
fn pool_with(name: &str, list: &str) -> Value {
    let mut pool = pool(name, 1, "Replace");
    pool["spec"][list] = json!([{"name": name}]);
    pool
}

/// The pool's Machines that are not being deleted.
async fn machines(management: &Cluster, pool: &str) -> Vec<String> {
    let all = management.api.list::<Machine>(Filter::default()).await;
    let owner = format!("clusters/{pool}");
    (all.unwrap().iter())
        .filter(|it| it.annotations().get(keys::NODE_POOL) == Some(&owner))
        .filter(|it| it.metadata.deletion_timestamp.is_none())
        .map(ResourceExt::name_any)
        .collect()
}

/// The condition's message, if it is False.
async fn complaint(management: &Cluster, pool: &str, kind: &str) -> Option<String> {
    let pool = management.api.get::<NodePool>("clusters", pool).await;
    let status = pool.ok()??.status?;
    let condition = conditions::find(&status.conditions, kind)?;
    (condition.status == "False").then(|| condition.message.clone())
}

/// An edit that loses something, and what the user is to be told about it.
struct Slip {
    pool: &'static str,
    edit: Value,
    condition: &'static str,
    words: &'static str,
}

impl Slip {
    /// Makes the slip, and returns what went wrong.
    async fn make(&self, host: &Host, management: &Cluster) -> Vec<String> {
        let mut faults = Vec::new();
        let before = machines(management, self.pool).await;
        let mut command = host.command("plan -n clusters -f -");
        let plan = run(&mut command, &self.edit.to_string()).await.stdout;
        if !plan.contains(self.words) || !plan.contains("disturb 0 nodes") {
            faults.push(format!("{}: the plan is: {plan}", self.pool));
        }
        management.apply(&self.edit).await;
        let said = eventually("the pool to act on the edit", || async {
            let said = complaint(management, self.pool, self.condition).await;
            match machines(management, self.pool).await == before {
                true => said,
                false => Some("nothing, and its Machines have changed".to_owned()),
            }
        });
        let said = said.await;
        if !said.contains(self.words) {
            faults.push(format!("{}: the pool says {said}", self.pool));
        }
        faults
    }
}

#[test]
fn slips_cost_no_node_and_are_explained() {
    Host::with(async |host| {
        host.up("--simulated --nodes 1").await;
        let management = host.management().await;
        let good = config("MachineConfig", json!({"kernelArguments": ["nosmt"]}));
        let misspelt = config("MachineConfig", json!({"kernelArgument": ["nosmt"]}));
        let kubelet = config(
            "KubeletConfig",
            json!({"kubeletConfig": {"maxPods": "200"}}),
        );
        let tuning = |text| config_map("tuned", "tuning", tuned(text, json!([])));
        let mut unsized_pool = pool("sized", 1, "Replace");
        (unsized_pool["spec"].as_object_mut().unwrap()).remove("replicas");

        let in_config = |pool, key, text: String, words| Slip {
            pool,
            edit: config_map(pool, key, text),
            condition: "ValidMachineConfig",
            words,
        };
        let slips = [
            in_config("key", "confg", good.to_string(), "out of spec.config"),
            in_config("emptied", "config", String::new(), "holds no document"),
            in_config("field", "config", misspelt.to_string(), "kernelArgument:"),
            in_config("kubelet", "config", kubelet.to_string(), "maxPods: must"),
            Slip {
                pool: "tuned",
                edit: tuning("[bootloder]\ncmdline=nosmt"),
                condition: "ValidTuningConfig",
                words: "no plug-in \"bootloder\"",
            },
            Slip {
                pool: "sized",
                edit: unsized_pool,
                condition: "SizeSpecified",
                words: "keeps its size",
            },
        ];
        let rule = json!([{"label": "example.com/absent"}]);
        let mut objects = vec![
            tuning("[bootloader]\ncmdline=nosmt"),
            pool_with("tuned", "tuningConfig"),
            pool("sized", 1, "Replace"),
            config_map(
                "dropped",
                "tuning",
                tuned("[sysctl]\nvm.swappiness=7", rule),
            ),
            pool_with("dropped", "tuningConfig"),
        ];
        for Slip { pool, .. } in &slips[..4] {
            objects.extend([config_map(pool, "config", &good), pool_with(pool, "config")]);
        }
        let objects = json!({"apiVersion": "v1", "kind": "List", "items": objects});
        management.apply(objects).await;

        let (mut faults, mut original) = (Vec::new(), Vec::new());
        for slip in &slips {
            management.settled_pool(slip.pool, 1).await;
            original.push(machines(&management, slip.pool).await);
            faults.extend(slip.make(host, &management).await);
        }
        faults.extend(dropped_tuning_shows(host, &management).await);
        assert!(faults.is_empty(), "{}", faults.join("\n"));

        // The explicit way to remove configuration works, and by then the others have had their time.
        let patch = r#"patch nodepool key --type merge -p {"spec":{"config":[]}}"#;
        management.kubectl(patch).await.ok();
        eventually("the node to be replaced", || async {
            let now = machines(&management, "key").await;
            (now.len() == 1 && now != original[0]).then_some(())
        })
        .await;
        for (slip, original) in slips.iter().zip(original).skip(1) {
            assert_eq!(machines(&management, slip.pool).await, original);
        }
        let status = host.hostel("status").await.ok();
        assert!(status.contains("keeps its size"), "{status}");
    });
}

/// Pool `dropped` has one rule, which fits no node.
async fn dropped_tuning_shows(host: &Host, management: &Cluster) -> Option<String> {
    let arguments = "get nodepool dropped -o jsonpath={.status.conditions[?(@.type==\"TuningApplied\")].status}";
    eventually("the node to report on its tuning", || async {
        let status = management.kubectl(arguments).await.stdout;
        let is_available = complaint(management, "dropped", "Ready").await;
        let is_available = is_available.is_none_or(|why| !why.contains("nodes are available"));
        (is_available && ["True", "False"].contains(&&*status)).then_some(())
    })
    .await;
    let unready = complaint(management, "dropped", "Ready").await;
    let status = host.hostel("status").await.ok();
    let shows = unready.is_some_and(|why| why.contains("example.com/absent"))
        && status.contains("pool dropped  Degraded");
    (!shows).then(|| format!("dropped: the status is: {status}"))
}

/// Appends to `path` until the disk has no room for another byte of it.
fn fill(path: &Path) {
    let mut file = File::options()
        .create(true)
        .append(true)
        .open(path)
        .unwrap();
    let lines = vec![b'\n'; 1 << 20];
    while file.write(&lines).is_ok() {}
}

#[test]
fn every_process_recovers_when_a_full_disk_is_freed() {
    Host::with_root(async |host| {
        let (home, none) = (host.home.path(), None::<&str>);
        unshare(CloneFlags::CLONE_NEWNS).unwrap();
        mount(none, "/", none, MsFlags::MS_REC | MsFlags::MS_PRIVATE, none).unwrap();
        fs::create_dir(home).unwrap();
        let (tmpfs, size) = (Some("tmpfs"), Some("size=1200m,mode=700"));
        mount(tmpfs, home, tmpfs, MsFlags::empty(), size).unwrap();
        host.up("--nodes 1").await;
        let (management, guest) = (host.management().await, host.guest("demo").await);
        let node = guest.ready_nodes(1).await.remove(0);
        guest.kubectl("create configmap before").await.ok();
        let supervisor = Supervisor::connect(&host.home).await.unwrap().unwrap();
        let original = management.machines("demo").await;

        // Each is killed, as it would crash at its next write, and then finds no room to start.
        let units = Vec::from_iter(
            supervisor
                .list()
                .await
                .unwrap()
                .into_iter()
                .map(|it| it.name),
        );
        let mut crashing =
            Vec::from_iter(units.iter().filter(|it| {
                it.starts_with("node.") || it.starts_with("etcd") || *it == "operator"
            }));
        crashing.sort_by_key(|it| !it.starts_with("node."));
        assert_eq!(crashing.len(), 4, "{units:?}");
        let filler = home.join("filler");
        for unit in crashing {
            fill(&filler);
            fill(&log_path(&host.home, "supervisor"));
            host.kill(unit).await;
            eventually(&format!("{unit} to be tried again"), || async {
                let state = supervisor.state(unit).await.unwrap()?;
                (state.restarts > 0).then_some(())
            })
            .await;
        }
        fs::remove_file(filler).unwrap();

        eventually("both clusters to take writes", || async {
            for cluster in [&management, &guest] {
                let mut command = cluster.command("apply -f -");
                let after = config_map("after", "key", "value").to_string();
                (run(&mut command, &after).await.code == Some(0)).then_some(())?;
            }
            Some(())
        })
        .await;
        guest.kubectl("get configmap before").await.ok();
        guest.start_pod("proof", &node, "sleep 600").await;
        management.apply(pool("later", 1, "Replace")).await;
        management.settled_pool("later", 1).await;
        assert!(management.machines("demo").await.contains(&original[0]));

        host.hostel("down").await.ok();
        umount2(home, MntFlags::MNT_DETACH).unwrap();
    });
}
