//! Reports of machines that are laid out as files.

use std::fs;

use hostel_testkit::proptest_config;
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use proptest::prelude::*;

use super::{
    kubelet::{Allocatable, Container, Devices, Memory, NodeId, Place, Pod},
    report::report,
    *,
};

const GIB: u64 = 1 << 30;

fn sysfs(files: &[(&str, &str)]) -> tempfile::TempDir {
    let root = tempfile::tempdir().unwrap();
    for (name, text) in files {
        let path = root.path().join("devices/system").join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, format!("{text}\n")).unwrap();
    }
    root
}

/// Node 0 has everything, node 2 no memory and node 10 no CPU.
fn sparse() -> Machine {
    let root = sysfs(&[
        ("node/online", "0,2,10"),
        ("node/node0/cpulist", "0-1,4-5"),
        (
            "node/node0/meminfo",
            "Node 0 MemTotal:  8388608 kB\nNode 0 MemFree: 5 kB",
        ),
        ("node/node0/distance", "10 21 32"),
        ("node/node0/hugepages/hugepages-2048kB/nr_hugepages", "512"),
        ("node/node0/hugepages/hugepages-1048576kB/nr_hugepages", "0"),
        ("node/node2/cpulist", "2-3"),
        ("node/node2/meminfo", "Node 2 MemTotal: 0 kB"),
        ("node/node2/distance", "21 10 40"),
        ("node/node10/cpulist", ""),
        ("node/node10/meminfo", "Node 10 MemTotal: 4194304 kB"),
        ("node/node10/distance", "32 40 10"),
    ]);
    machine::read(root.path()).unwrap()
}

fn on(nodes: &[i64]) -> Option<Place> {
    let nodes: Vec<_> = nodes.iter().map(|&id| NodeId { id }).collect();
    (!nodes.is_empty()).then_some(Place { nodes })
}

fn memory(resource: &str, bytes: u64, nodes: &[i64]) -> Memory {
    Memory {
        resource: resource.to_owned(),
        bytes,
        place: on(nodes),
    }
}

fn devices(resource: &str, ids: &[&str], nodes: &[i64]) -> Devices {
    let ids = ids.iter().map(|&id| id.to_owned()).collect();
    Devices {
        resource: resource.to_owned(),
        ids,
        place: on(nodes),
    }
}

fn pod(name: &str, cpus: &[i64], memory: Vec<Memory>, devices: Vec<Devices>) -> Pod {
    let container = Container {
        cpus: cpus.to_vec(),
        memory,
        devices,
    };
    Pod {
        name: name.to_owned(),
        namespace: "ns".to_owned(),
        containers: vec![container],
    }
}

fn allocatable() -> Allocatable {
    Allocatable {
        cpus: vec![1, 2, 3, 4, 5],
        memory: vec![
            memory("memory", 6 * GIB, &[0]),
            memory("memory", 0, &[2]),
            memory("memory", 4 * GIB, &[10]),
            memory("hugepages-2Mi", GIB / 2, &[0]),
            memory("hugepages-1Gi", 0, &[0]),
        ],
        devices: vec![
            devices("a.io/nic", &["n0"], &[2]),
            devices("a.io/nic", &["n1"], &[2]),
            devices("a.io/nowhere", &["x"], &[]),
            devices("a.io/unknown", &["y"], &[-1]),
        ],
    }
}

fn pods() -> Vec<Pod> {
    let mut reusing = pod(
        "reusing",
        &[2],
        vec![],
        vec![devices("a.io/nic", &["n0"], &[2])],
    );
    reusing.containers.push(reusing.containers[0].clone());
    vec![
        pod(
            "pinned",
            &[1, 4],
            vec![memory("hugepages-2Mi", GIB / 4, &[0])],
            vec![],
        ),
        pod(
            "spanning",
            &[],
            vec![memory("memory", 5 * GIB, &[0, 10])],
            vec![],
        ),
        reusing,
        pod(
            "shared",
            &[],
            vec![],
            vec![devices("a.io/unknown", &["y"], &[-1])],
        ),
        pod("batch-1", &[5], vec![], vec![]),
    ]
}

fn config() -> Config {
    let pattern = |namespace: &str, name: &str| PodPattern {
        namespace_pattern: namespace.to_owned(),
        name_pattern: name.to_owned(),
    };
    Config {
        pod_exclude: vec![pattern("n?", "batch-*"), pattern("other", "*")],
        ..Config::default()
    }
}

/// Each resource as `zone name capacity allocatable available`.
fn lines(topology: &Topology) -> Vec<String> {
    let mut lines = Vec::new();
    for zone in &topology.zones {
        for it in &zone.resources {
            let amounts =
                [&it.capacity, &it.allocatable, &it.available].map(|amount| match amount {
                    IntOrString::String(text) => text.clone(),
                    IntOrString::Int(number) => number.to_string(),
                });
            lines.push(format!("{} {} {}", zone.name, it.name, amounts.join(" ")));
        }
    }
    lines
}

#[test]
fn sparse_zones_without_cpus_or_memory_are_reported_by_their_ids() {
    let topology = report(
        &sparse(),
        &allocatable(),
        &pods(),
        &config(),
        Fingerprinting::Off,
    );
    assert_eq!(
        lines(&topology),
        [
            "node-0 cpu 4 3 1",
            "node-0 hugepages-2Mi 1073741824 536870912 268435456",
            "node-0 memory 8589934592 6442450944 1073741824",
            "node-2 a.io/nic 2 2 1",
            "node-2 cpu 2 2 1",
            "node-10 cpu 0 0 0",
            "node-10 memory 4294967296 4294967296 0",
        ]
    );
    let costs: Vec<_> = topology.zones[1]
        .costs
        .iter()
        .map(|it| (&*it.name, it.value))
        .collect();
    assert_eq!(costs, [("node-0", 21), ("node-2", 10), ("node-10", 40)]);
    let names: Vec<_> = topology.attributes.iter().map(|it| &*it.name).collect();
    assert_eq!(names, [SCOPE_ATTRIBUTE, POLICY_ATTRIBUTE]);
}

#[test]
fn the_fingerprint_has_the_pods_of_its_method_that_are_not_excluded() {
    for (method, names) in [
        (Fingerprinting::All, "pinned spanning reusing shared"),
        (Fingerprinting::Exclusive, "pinned spanning reusing"),
    ] {
        let attributes = report(&sparse(), &allocatable(), &pods(), &config(), method).attributes;
        assert_eq!(
            attributes[0].value,
            fingerprint(names.split(' ').map(|name| ("ns", name)))
        );
        assert_eq!(attributes[1].value.parse(), Ok(method));
    }
}

#[test]
fn a_kernel_without_numa_has_one_zone() {
    let machine = machine::read(sysfs(&[("cpu/online", "0-3")]).path()).unwrap();
    let topology = report(
        &machine,
        &Allocatable::default(),
        &[],
        &config(),
        Fingerprinting::Off,
    );
    assert_eq!(lines(&topology), ["node-0 cpu 4 0 0"]);
}

#[test]
fn a_file_that_makes_no_sense_is_named() {
    let error = machine::read(sysfs(&[("node/node1/meminfo", "?")]).path()).unwrap_err();
    assert!(error.to_string().contains("node1/meminfo"), "{error}");
}

proptest! {
    #![proptest_config(proptest_config(32))]

    #[test]
    fn the_kubelets_order_makes_no_difference(
        shuffled in Just(pods()).prop_shuffle(),
        cpus in Just(allocatable().cpus).prop_shuffle(),
        memory in Just(allocatable().memory).prop_shuffle(),
        devices in Just(allocatable().devices).prop_shuffle(),
    ) {
        let (machine, method) = (sparse(), Fingerprinting::All);
        prop_assert_eq!(
            report(&machine, &Allocatable { devices, cpus, memory }, &shuffled, &config(), method),
            report(&machine, &allocatable(), &pods(), &config(), method)
        );
    }
}

#[test]
fn without_the_memory_manager_every_zone_offers_all_memory_and_all_pods_are_counted() {
    let allocatable = Allocatable {
        memory: Vec::new(),
        ..allocatable()
    };
    let mut config = Config::default();
    config.kubelet.policy = "single-numa-node".to_owned();
    let pods = [pod("shared", &[], vec![], vec![])];
    let found = report(
        &sparse(),
        &allocatable,
        &pods,
        &config,
        Fingerprinting::Exclusive,
    );
    for zone in &found.zones {
        let memory = zone
            .resources
            .iter()
            .find(|it| it.name == "memory")
            .unwrap();
        assert_eq!(
            memory.available,
            IntOrString::String((12 * GIB).to_string())
        );
    }
    assert_eq!(found.attributes[0].value, fingerprint([("ns", "shared")]));
}
