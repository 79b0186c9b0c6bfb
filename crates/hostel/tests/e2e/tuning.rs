//! Tuning on real nodes, from the first boot to its removal, and `hostel tuning render`.

use std::collections::BTreeSet;
use std::sync::Arc;

use hostel_api::capi::Machine;
use hostel_api::conditions;
use hostel_api::node_pool::NodePool;
use hostel_packages::{BUSYBOX_IMAGE, DEFAULT_VERSION};
use hostel_testkit::eventually;
use kube::ResourceExt;
use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::harness::{Cluster, Host, run};

const HUGE_PAGES: &str = include_str!("../../../../examples/tuning-hugepages.yaml");
const PERFORMANCE: &str = include_str!("../../../../examples/tuning-performance.yaml");
const BACKLOG: &str = "cat /proc/sys/net/core/somaxconn";
const COMMAND_LINE: &str = "cat /host/proc/cmdline";
const OWN_CPUS: &str = "awk '/Cpus_allowed_list/ {print $2}' /proc/self/status";

#[test]
fn a_pool_boots_tuned_and_follows_its_tuning() {
    Host::with_root(async |host| {
        let host_wide = || {
            [
                "vm/swappiness",
                "vm/max_map_count",
                "vm/nr_hugepages",
                "kernel/pid_max",
            ]
            .map(|name| std::fs::read(format!("/proc/sys/{name}")).ok())
        };
        let untouched = host_wide();
        host.up("--nodes 0").await;
        let (management, guest) = (host.management().await, host.guest("demo").await);
        let ever_made = Arc::new(Mutex::new(BTreeSet::new()));
        let made = Arc::clone(&ever_made);
        management
            .api
            .cache::<Machine>()
            .on_touch(move |machine| made.lock().extend([machine.name_any()]));
        let machines_made = || ever_made.lock().len();

        management.apply(HUGE_PAGES).await;
        set_pool(&management, 2, &["hugepages"]).await;
        await_condition(&management, "TuningApplied", "AsExpected").await;
        let nodes = guest.ready_nodes(2).await;
        for node in &nodes {
            start_pod(&guest, node, on_node(node)).await;
            assert!(
                output(&guest, node, COMMAND_LINE)
                    .await
                    .ends_with("hugepagesz=2M hugepages=128")
            );
        }
        assert_eq!(machines_made(), 2);

        let before = output(&guest, &nodes[0], BACKLOG).await;
        let sysctls = "[sysctl]\n            net.core.somaxconn=${f:exec:echo:-n:12345}\n            vm.swappiness=3\n            [bootloader]";
        management
            .apply(HUGE_PAGES.replace("[bootloader]", sysctls))
            .await;
        for node in &nodes {
            await_output(&guest, node, BACKLOG, "12345").await;
        }
        let refusal = await_condition(&management, "TuningApplied", "SettingsRefused").await;
        assert!(
            refusal.contains("vm.swappiness was refused: it is host-wide"),
            "{refusal}"
        );
        management.apply(HUGE_PAGES).await;
        await_output(&guest, &nodes[0], BACKLOG, &before).await;
        assert_eq!(machines_made(), 2);

        set_pool(&management, 1, &["hugepages"]).await;
        let old = guest.ready_nodes(1).await.remove(0);
        management.apply(PERFORMANCE).await;
        set_pool(&management, 1, &["performance"]).await;
        let pinned = successor(&guest, &old).await;
        await_condition(
            &management,
            "performance.operator.openshift.io/Available",
            "AsExpected",
        )
        .await;
        let guaranteed = json!({"runtimeClassName": "performance-pinned", "resources": {"limits": {"cpu": 1, "memory": "64Mi"}}});
        start_pod(&guest, "guaranteed", guaranteed).await;
        start_pod(&guest, "ordinary", on_node(&pinned)).await;
        let own = output(&guest, "guaranteed", OWN_CPUS).await;
        assert!(
            own.parse::<u32>().is_ok_and(|cpu| cpu != 0),
            "the pod has CPUs {own}"
        );
        let shared: hostel_tuned::CpuList =
            output(&guest, "ordinary", OWN_CPUS).await.parse().unwrap();
        assert!(shared.shared_with(&own.parse().unwrap()).is_empty());
        let line = output(&guest, "ordinary", COMMAND_LINE).await;
        assert!(
            line.contains("isolcpus=managed_irq,1") && !line.contains("hugepages"),
            "{line}"
        );
        assert_eq!(machines_made(), 3);

        set_pool(&management, 1, &[]).await;
        let plain = successor(&guest, &pinned).await;
        start_pod(&guest, "plain", on_node(&plain)).await;
        assert!(
            !output(&guest, "plain", COMMAND_LINE)
                .await
                .contains("isolcpus")
        );
        let config = guest
            .kubectl(&format!("get --raw /api/v1/nodes/{plain}/proxy/configz"))
            .await
            .json();
        assert_eq!(config["kubeletconfig"]["cpuManagerPolicy"], "none");
        assert_eq!(guest.kubectl("get runtimeclasses -o name").await.ok(), "");
        assert_eq!(machines_made(), 4);
        assert_eq!(host_wide(), untouched);
    });
}

#[test]
fn render_says_what_it_knows_and_runs_nothing() {
    Host::with(async |host| {
        let render = async |flags: &str, input: &str| {
            run(
                &mut host.command(&format!("tuning render -o json -f - {flags}")),
                input,
            )
            .await
        };
        let known = render("", HUGE_PAGES).await.json();
        assert_eq!(known["profile"], "hugepages");
        assert_eq!(
            known["kernelArguments"],
            json!(["hugepagesz=2M", "hugepages=128"])
        );
        assert_eq!(
            (
                &known["sysctl"]["net.ipv4.tcp_fastopen"],
                &known["needsNode"]
            ),
            (&json!("3"), &json!([]))
        );

        let by_cpus = HUGE_PAGES.replace("=128", "=${f:cpulist_invert:0}");
        assert_eq!(
            render("", &by_cpus).await.json()["needsNode"],
            json!(["online CPUs"])
        );
        assert_eq!(
            render("--cpus 3", &by_cpus).await.json()["kernelArguments"][1],
            "hugepages=1,2"
        );

        let marker = host.scratch().join("ran");
        let by_command = render(
            "",
            &HUGE_PAGES.replace("=128", &format!("=${{f:exec:touch:{}}}", marker.display())),
        )
        .await
        .json();
        assert!(by_command["kernelArgumentsKnown"] == false && !marker.exists());

        let stock = HUGE_PAGES.replace("openshift-node", "realtime");
        let flags = format!("--profiles-dir {}", host.scratch().display());
        render(&flags, &stock)
            .await
            .failed_with("profile \"hugepages\", line 2");
        std::fs::create_dir(host.scratch().join("realtime")).unwrap();
        std::fs::write(
            host.scratch().join("realtime/tuned.conf"),
            "[bootloader]\ncmdline=nosmt",
        )
        .unwrap();
        assert_eq!(
            render(&flags, &stock).await.json()["kernelArguments"][0],
            "nosmt"
        );
    });
}

async fn set_pool(management: &Cluster, replicas: u32, tuning: &[&str]) {
    let tuning: Vec<_> = tuning.iter().map(|name| json!({"name": name})).collect();
    let spec = json!({
        "clusterName": "demo", "release": {"image": DEFAULT_VERSION.to_string()}, "replicas": replicas,
        "management": {"upgradeType": "Replace"}, "platform": {"type": "Local", "local": {}}, "tuningConfig": tuning,
    });
    management.apply(json!({"apiVersion": "hypershift.openshift.io/v1beta1", "kind": "NodePool", "metadata": {"name": "tuned"}, "spec": spec})).await;
}

/// Returns the condition's message.
async fn await_condition(management: &Cluster, kind: &str, reason: &str) -> String {
    eventually(&format!("{kind} to be {reason}"), || async {
        let status = management
            .api
            .get::<NodePool>("clusters", "tuned")
            .await
            .ok()??
            .status?;
        conditions::find(&status.conditions, kind)
            .filter(|it| it.reason == reason)
            .map(|it| it.message.clone())
    })
    .await
}

async fn output(guest: &Cluster, pod: &str, script: &str) -> String {
    guest.exec(pod, script).await.ok().trim().to_owned()
}

async fn await_output(guest: &Cluster, pod: &str, script: &str, expected: &str) {
    let what = format!("`{script}` to print {expected}");
    eventually(&what, || async {
        (guest.exec(pod, script).await.stdout.trim() == expected).then_some(())
    })
    .await;
}

async fn successor(guest: &Cluster, old: &str) -> String {
    eventually(&format!("node {old} to be replaced"), || async {
        guest.ready_nodes(1).await.pop().filter(|node| node != old)
    })
    .await
}

fn on_node(node: &str) -> Value {
    json!({"nodeSelector": {"kubernetes.io/hostname": node}})
}

/// Goes through the scheduler, which the startup taint would stop, and shares the node's network.
async fn start_pod(guest: &Cluster, name: &str, options: Value) {
    let container = json!({
        "name": "main", "image": BUSYBOX_IMAGE, "command": ["sleep", "3600"], "resources": options["resources"],
        "volumeMounts": [{"name": "host", "mountPath": "/host"}],
    });
    let spec = json!({
        "nodeSelector": options["nodeSelector"], "runtimeClassName": options["runtimeClassName"], "hostNetwork": true,
        "terminationGracePeriodSeconds": 0, "volumes": [{"name": "host", "hostPath": {"path": "/"}}], "containers": [container],
    });
    guest
        .apply(json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec}))
        .await;
    await_output(guest, name, "echo up", "up").await;
}
