//! NUMA topology on real nodes.

mod rig;

use std::{fs, os::unix::fs::symlink, path::Path};

use hostel_api::numa::{NodeResourceTopology, Topology};
use hostel_numa::exporter::{
    FINGERPRINT_ATTRIBUTE, POLICY_ATTRIBUTE, SCOPE_ATTRIBUTE, fingerprint,
};
use hostel_reconcile::Filter;
use hostel_testkit::eventually;
use hostel_tuned::CpuList;
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::ResourceExt;
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use serde_json::json;

use self::rig::{POOL, Rig};
use crate::harness::{Host, run};

const TOPOLOGY: &str = include_str!("../../../../../examples/numa/topology.yaml");
const PERFORMANCE: &str = include_str!("../../../../../examples/tuning-performance.yaml");
const KUBELET: &str = "--bootstrap-kubeconfig";
const EXPORTER: &str = "numa exporter";

fn attribute(report: &Topology, name: &str) -> Option<String> {
    report
        .attributes
        .iter()
        .find(|it| it.name == name)
        .map(|it| it.value.clone())
}

impl Rig<'_> {
    fn attribute(&self, name: &str) -> Option<String> {
        attribute(&self.report()?.spec, name)
    }

    async fn restart_kubelet(&self) {
        let kubelet = self.process(KUBELET).await;
        kill(Pid::from_raw(kubelet.try_into().unwrap()), Signal::SIGKILL).unwrap();
    }
}

#[test]
fn the_report_follows_the_pods_of_a_pool_with_a_performance_profile() {
    Host::with_root(async |host| {
        let profile = PERFORMANCE.replace(
            "      cpu:",
            "      numa: {topologyPolicy: restricted}\n      cpu:",
        );
        let pool = POOL.replace(
            "config: [{name: pinning}]",
            "tuningConfig: [{name: performance}]",
        );
        let rig = Rig::start(host, &format!("{profile}---\n{pool}")).await;
        let (guest, node) = (&rig.guest, &rig.node);
        let archives = || {
            fs::read_dir(host.home.path().join("images/clusters-demo"))
                .unwrap()
                .count()
        };
        assert_eq!(archives(), 0);
        guest.apply(TOPOLOGY.replace("fast", "fats")).await;
        guest
            .kubectl("wait numaresop/numaresourcesoperator --for condition=Degraded --timeout 120s")
            .await
            .ok();

        // Nothing but events can explain a new report.
        rig.export(json!({"infoRefreshMode": "Events", "podsFingerprinting": "Enabled"}))
            .await;
        assert_eq!(archives(), 1);
        let cpus: u64 = rig.free("cpu").iter().sum();
        let memory = || rig.free("memory").iter().sum::<u64>();
        let (all_memory, exporter) = (memory(), rig.process(EXPORTER).await);
        assert_eq!(
            rig.attribute(POLICY_ATTRIBUTE).as_deref(),
            Some("restricted")
        );
        let owner = guest
            .api
            .get::<Node>("", node)
            .await
            .unwrap()
            .unwrap()
            .uid();
        assert_eq!(
            Some(&rig.report().unwrap().owner_references()[0].uid),
            owner.as_ref()
        );

        let pinned = rig.pin("pinned", "exec sleep 3600").await;
        rig.await_free_cpus(cpus - 1).await;
        eventually(
            "the pod's memory and the node's pods to be reported",
            || async {
                let pods = guest
                    .api
                    .list::<Pod>(Filter::fields(format!("spec.nodeName={node}")))
                    .await
                    .ok()?;
                let names = pods.iter().map(|pod| {
                    pod.metadata
                        .namespace
                        .as_deref()
                        .zip(pod.metadata.name.as_deref())
                        .unwrap()
                });
                (rig.attribute(FINGERPRINT_ATTRIBUTE)? == fingerprint(names)
                    && all_memory - memory() == 64 << 20)
                    .then_some(())
            },
        )
        .await;
        let shown = host.hostel("numa show --cluster demo -o json").await.json();
        assert_eq!(
            json!([shown["nodes"][0]["name"], shown["nodes"][0]["pool"]]),
            json!([node, "fast"])
        );
        host.hostel("numa show").await.failed_with("--cluster");

        // A kubelet that dies while starting the pod may give its CPU up for good.
        guest
            .kubectl("wait pod/pinned --for condition=Ready --timeout 120s")
            .await
            .ok();
        // No report may say that the pod's CPU is free while the kubelet finds its feet.
        let seen = std::sync::Arc::new(parking_lot::Mutex::new(Vec::new()));
        let record = std::sync::Arc::clone(&seen);
        guest
            .api
            .cache::<NodeResourceTopology>()
            .on_touch(move |report| record.lock().push(report.spec.zones.clone()));
        rig.restart_kubelet().await;
        guest.api.delete(&*rig.report().unwrap()).await.unwrap();
        eventually("the report to be made again", || async { rig.report() }).await;
        assert!(
            seen.lock().windows(2).all(|pair| pair[0] == pair[1]),
            "{seen:#?}"
        );
        guest.api.delete(&pinned).await.unwrap();
        rig.await_free_cpus(cpus).await;
        assert_eq!(rig.process(EXPORTER).await, exporter);

        rig.export(json!({"infoRefreshPeriod": "1s", "podsFingerprinting": "Disabled"}))
            .await;
        rig.pin("periodic", "exec sleep 3600").await;
        rig.await_free_cpus(cpus - 1).await;
        assert_eq!(rig.attribute(FINGERPRINT_ATTRIBUTE), None);

        guest
            .kubectl("delete numaresop numaresourcesoperator")
            .await
            .ok();
        let left = "get daemonsets,configmaps,serviceaccounts,clusterroles,validatingadmissionpolicies,noderesourcetopologies \
                    -n hostel-system -l hostel.dev/managed-by=numa -o name";
        eventually("all of it to be removed", || async {
            guest.kubectl(left).await.ok().is_empty().then_some(())
        })
        .await;
    });
}

#[test]
fn a_pod_takes_a_cpu_of_one_of_two_zones() {
    Host::with_root(async |host| {
        let rig = Rig::start(host, POOL).await;
        let cpus = fake_two_zones(rig.process(KUBELET).await).await;
        rig.restart_kubelet().await;
        rig.guest.apply(TOPOLOGY).await;
        rig.available().await;
        assert_eq!(rig.free("cpu"), [0, cpus]);
        let report = json!(rig.report().unwrap());
        assert_eq!(
            report["zones"][1]["costs"],
            json!([{"name": "node-0", "value": 21}, {"name": "node-1", "value": 10}])
        );
        assert_eq!(
            report["zones"][0]["resources"],
            json!([
                {"name": "cpu", "capacity": "1", "allocatable": "0", "available": "0"},
                // Without the memory manager, each zone offers that of both.
                {"name": "memory", "capacity": "2147483648", "allocatable": "2147483648", "available": "2147483648"},
            ])
        );
        assert_eq!(rig.attribute(SCOPE_ATTRIBUTE).as_deref(), Some("pod"));

        rig.pin("pinned", "until [ -e /tmp/end ]; do sleep 0.1; done")
            .await;
        rig.await_free_cpus(cpus - 1).await;
        assert_eq!(rig.free("cpu"), [0, cpus - 1]);
        let others = rig
            .guest
            .api
            .list::<Pod>(Filter::fields("metadata.name!=pinned"));
        let others = others.await.unwrap();
        let others = Vec::from_iter(others.iter().filter_map(|pod| {
            pod.metadata
                .namespace
                .as_deref()
                .zip(pod.metadata.name.as_deref())
        }));
        assert_eq!(
            rig.attribute(FINGERPRINT_ATTRIBUTE),
            Some(fingerprint(
                others.iter().copied().chain([("default", "pinned")])
            ))
        );
        let drawn = host.hostel("numa show --cluster demo").await.ok();
        assert!(
            drawn.contains("└─ node-1") && drawn.contains(&format!("{} of {cpus} free", cpus - 1)),
            "{drawn}"
        );

        // It ends by itself, and stays in the API.
        eventually("the pod to be told to end", || async {
            rig.guest
                .exec("pinned", "echo told; touch /tmp/end")
                .await
                .stdout
                .contains("told")
                .then_some(())
        })
        .await;
        rig.await_free_cpus(cpus).await;
        let ended = Some(fingerprint(others));
        eventually("the fingerprint to lose the pod", || async {
            (rig.attribute(FINGERPRINT_ATTRIBUTE) == ended).then_some(())
        })
        .await;

        // The operator on its own, from its manifests, in a namespace of its own.
        let image =
            "get daemonset numaresourcesoperator-fast -n hostel-system -o jsonpath={..image}";
        let image = rig.guest.kubectl(image).await.ok();
        rig.guest
            .kubectl("delete numaresop numaresourcesoperator")
            .await
            .ok();
        let manifests = host
            .hostel(&format!("numa operator --render --image {image}"))
            .await
            .ok();
        run(
            &mut rig.guest.command("apply -n hostel-numa -f -"),
            &manifests,
        )
        .await
        .ok();
        eventually("the operator to lead", || async {
            let log = rig
                .guest
                .kubectl("logs -n hostel-numa deployment/hostel-numa-operator")
                .await;
            log.stdout.contains("the platform is Hosted").then_some(())
        })
        .await;
    });
}

/// Shows the node of `process` CPU 0 in one zone and the others in a second. Returns how many those are.
async fn fake_two_zones(process: u32) -> u64 {
    const FAKE: &str = "/run/two-zones";
    let online: CpuList = fs::read_to_string("/sys/devices/system/cpu/online")
        .unwrap()
        .trim()
        .parse()
        .unwrap();
    let first: CpuList = "0".parse().unwrap();
    let rest = online.without(&first);
    let root = format!("/proc/{process}/root{FAKE}");
    for (id, cpus, distance) in [(0, &first, "10 21"), (1, &rest, "21 10")] {
        let zone = Path::new(&root).join(format!("node{id}"));
        fs::create_dir_all(zone.join("hugepages")).unwrap();
        fs::write(zone.join("cpulist"), format!("{cpus}\n")).unwrap();
        fs::write(zone.join("distance"), format!("{distance}\n")).unwrap();
        fs::write(
            zone.join("meminfo"),
            format!("Node {id} MemTotal:  1048576 kB\n"),
        )
        .unwrap();
        for cpu in cpus.iter() {
            symlink(
                format!("../../cpu/cpu{cpu}"),
                zone.join(format!("cpu{cpu}")),
            )
            .unwrap();
        }
    }
    for list in ["online", "possible"] {
        fs::write(Path::new(&root).join(list), "0-1\n").unwrap();
    }
    let mut mount = tokio::process::Command::new("nsenter");
    mount.args(["--mount", "--pid", "--target", &process.to_string()]);
    run(
        mount.args(["mount", "--bind", FAKE, "/sys/devices/system/node"]),
        "",
    )
    .await
    .ok();
    rest.len() as u64
}
