mod neighbours;

use hostel_api::shapes;
use k8s_openapi::api::core::v1::{Node, Pod, Taint};
use proptest::prelude::*;
use serde_json::{Value, json};

use super::*;

const GIB: u64 = 1 << 30;

fn pod(spec: Value) -> PodShape {
    let template = json!({"metadata": {"labels": {"app": "a"}}, "spec": spec});
    PodShape::of_pod(
        &serde_json::from_value(template).unwrap(),
        &Context::default(),
    )
    .unwrap()
}

fn container(requests: Value) -> Value {
    json!({"name": "c", "resources": {"requests": requests}})
}

fn group(count: u32, millis: u64, gib: u64, gpus: u64) -> PodGroup {
    let requests = Resources::from_iter([(CPU, millis), (MEMORY, gib * GIB), (GPU, gpus)]);
    let pod = PodShape::needing(requests);
    PodGroup { pod, count }
}

fn node(name: &str) -> NodeShape {
    NodeShape::simulated(name, shapes::lookup(name).unwrap())
}

fn packed(groups: &[PodGroup], types: &[&str]) -> String {
    let types = Vec::from_iter(types.iter().map(|name| node(name)));
    match pack(groups, &types) {
        Ok(packing) => format!("{:?}", packing.nodes).replace('"', ""),
        Err(unfit) => format!("group {}: {unfit}", unfit.group),
    }
}

fn settings(kubelet: Value, kernel_arguments: &str) -> NodeSettings {
    NodeSettings {
        kubelet: serde_json::from_value(kubelet).unwrap(),
        kernel_arguments: vec![kernel_arguments.to_owned()],
    }
}

#[test]
fn a_pod_needs_the_peak_of_its_life_and_its_overhead() {
    let mut sidecar = container(json!({"cpu": "500m", "memory": "1Gi"}));
    sidecar["restartPolicy"] = json!("Always");
    let shape = pod(json!({
        "initContainers": [container(json!({"memory": "3Gi"})), sidecar, container(json!({"cpu": "4"}))],
        "containers": [
            container(json!({"cpu": "1", "memory": "1536Mi", "hugepages-2Mi": "64Mi"})),
            {"name": "d", "resources": {"requests": {"cpu": "0"}, "limits": {"cpu": "9", "memory": "1Gi", GPU: "2"}}},
        ],
        "overhead": {"cpu": "100m"},
    }));
    insta::assert_snapshot!(shape.requests, @"cpu=4600m, hugepages-2Mi=64Mi, memory=3584Mi, nvidia.com/gpu=2, pods=1");
}

#[test]
fn requests_of_the_whole_pod_replace_its_containers() {
    let shape = pod(json!({
        "resources": {"requests": {"cpu": "3"}, "limits": {"memory": "8Gi"}},
        "containers": [container(json!({"cpu": "1", "memory": "1Gi"}))],
    }));
    assert_eq!(shape.requests.to_string(), "cpu=3, memory=1Gi, pods=1");
}

#[test]
fn an_amount_that_is_no_quantity_is_named() {
    let requests = serde_json::from_value(json!({"cpu": "two"})).unwrap();
    let error = Resources::parse(&requests).unwrap_err();
    assert!(error.to_string().starts_with("the amount of cpu, two, "));
}

#[test]
fn affinity_terms_are_alternatives_and_their_requirements_all_hold() {
    let mut node = node("m5.xlarge");
    node.labels.insert("rack".into(), "7".into());
    let requiring = |terms: Value| {
        let required =
            json!({"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}});
        pod(json!({"containers": [], "affinity": {"nodeAffinity": required}}))
    };
    let rule =
        |key, operator, value: &str| json!({"key": key, "operator": operator, "values": [value]});
    for (key, operator, value, holds) in [
        ("rack", "In", "7", true),
        ("rack", "NotIn", "7", false),
        ("row", "NotIn", "7", true),
        ("row", "Exists", "", false),
        ("row", "DoesNotExist", "", true),
        ("rack", "Gt", "6", true),
        ("rack", "Lt", "7", false),
        ("kubernetes.io/hostname", "Exists", "", true),
    ] {
        let pod = requiring(json!([{"matchExpressions": [rule(key, operator, value)]}]));
        assert_eq!(node.admits(&pod), holds, "{key} {operator} {value}");
    }
    let (yes, no) = (rule("rack", "In", "7"), rule("row", "In", "1"));
    let both = requiring(json!([{"matchExpressions": [yes, no]}]));
    assert_eq!(node.check(&both), Err(Misfit::Affinity));
    assert!(node.admits(&requiring(
        json!([{"matchExpressions": [no]}, {"matchExpressions": [yes]}])
    )));
    assert!(!node.admits(&requiring(json!([{}]))));
    assert!(!node.admits(&requiring(
        json!([{"matchFields": [rule("metadata.name", "In", "m5.xlarge")]}])
    )));
}

#[test]
fn hard_taints_must_be_tolerated() {
    let mut node = node("m5.xlarge");
    let taints = json!([{"key": "k", "value": "v", "effect": "NoSchedule"}, {"key": "soft", "effect": "PreferNoSchedule"}]);
    node.taints = serde_json::from_value::<Vec<Taint>>(taints).unwrap();
    for (toleration, holds) in [
        (json!({"operator": "Exists"}), true),
        (json!({"key": "k", "value": "v"}), true),
        (
            json!({"key": "k", "operator": "Exists", "effect": "NoSchedule"}),
            true,
        ),
        (json!({"key": "k"}), false),
        (
            json!({"key": "k", "value": "v", "effect": "NoExecute"}),
            false,
        ),
    ] {
        let pod = pod(json!({"containers": [], "tolerations": [toleration]}));
        assert_eq!(node.admits(&pod), holds, "{toleration}");
    }
}

#[test]
fn host_ports_and_anti_affinity_keep_pods_apart() {
    let apart = |app| {
        let term = json!({"topologyKey": "kubernetes.io/hostname", "labelSelector": {"matchLabels": {"app": app}}});
        pod(
            json!({"containers": [], "affinity": {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}}),
        )
    };
    let port = pod(
        json!({"containers": [{"name": "c", "ports": [{"containerPort": 1, "hostPort": 80}]}]}),
    );
    // Both have the label `app=a`, so the second anti-affinity is to the pods with the port as well.
    for (app, expected) in [("b", "{m5.large: 3}"), ("a", "{m5.large: 6}")] {
        let groups = [apart(app), port.clone()].map(|pod| PodGroup { pod, count: 3 });
        assert_eq!(packed(&groups, &["m5.large", "m5.4xlarge"]), expected);
    }
    let taken = node("m5.large").with_daemons(&[port.clone().into()]);
    assert_eq!(taken.check(&port), Err(Misfit::Port("80/TCP".into())));
}

#[test]
fn only_daemons_that_accept_a_node_take_its_room() {
    let daemon = |selector| {
        pod(json!({"nodeSelector": selector, "containers": [container(json!({"cpu": "300m"}))]}))
    };
    let daemons = [
        daemon(json!({"kubernetes.io/os": "linux"})),
        daemon(json!({"gpu": "yes"})),
    ];
    let node = node("m5.large").with_daemons(&daemons.map(Into::into));
    assert_eq!((node.free.get(CPU), node.free.get("pods")), (1700, 109));
}

#[test]
fn reservations_and_huge_pages_are_kept_from_pods() {
    let hardware = Resources::from_iter([
        (CPU, 8000),
        (MEMORY, 32 * GIB),
        ("ephemeral-storage", 100 * GIB),
    ]);
    let left = |kubelet, arguments| {
        let (settings, mut hardware) = (settings(kubelet, arguments), hardware.clone());
        hardware.add(&settings.huge_pages());
        settings.allocatable(&hardware).to_string()
    };
    let reserved = json!({"cpu": "250m", "memory": "512Mi"});
    let lines = [
        left(json!({}), ""),
        left(
            json!({"kubeReserved": reserved, "systemReserved": reserved, "evictionHard": {"memory.available": "25%"}}),
            "",
        ),
        left(
            json!({"cpuManagerPolicy": "static", "maxPods": 50, "podsPerCore": 5}),
            "hugepages=512",
        ),
        left(
            json!({"reservedSystemCPUs": "0-1,4", "kubeReserved": {"cpu": "1"}}),
            "default_hugepagesz=1G hugepages=4 hugepagesz=2M hugepages=0:64,1:64",
        ),
    ];
    insta::assert_snapshot!(lines.join("\n"), @r"
    cpu=8, ephemeral-storage=90Gi, memory=32668Mi, pods=110
    cpu=7500m, ephemeral-storage=100Gi, memory=23Gi, pods=110
    cpu=7500m, ephemeral-storage=90Gi, hugepages-2Mi=1Gi, memory=31644Mi, pods=40
    cpu=5, ephemeral-storage=90Gi, hugepages-1Gi=4Gi, hugepages-2Mi=256Mi, memory=28316Mi, pods=110
    ");
}

#[test]
fn the_least_wasteful_types_are_chosen() {
    let types = [
        "m5.xlarge",
        "m5.4xlarge",
        "c5.4xlarge",
        "r5.xlarge",
        "g4dn.xlarge",
        "g4dn.12xlarge",
    ];
    let lines = [
        packed(&[], &types),
        packed(&[group(1, 1000, 4, 0)], &types),
        packed(&[group(36, 1000, 4, 0)], &types),
        packed(&[group(32, 1000, 1, 0)], &types),
        packed(&[group(2, 1000, 30, 0)], &types),
        packed(&[group(3, 1000, 4, 1), group(9, 1000, 4, 0)], &types),
        packed(&[group(1, 1000, 4, 2)], &types),
        packed(&[group(221, 0, 0, 0)], &types),
        packed(&[group(36, 1000, 4, 0)], &["g4dn.xlarge"]),
        packed(&[group(1, 1000, 1, 0), group(1, 8000, 1, 5)], &types),
    ];
    insta::assert_snapshot!(lines.join("\n"), @r"
    {}
    {m5.xlarge: 1}
    {m5.4xlarge: 2, m5.xlarge: 1}
    {c5.4xlarge: 2}
    {r5.xlarge: 2}
    {g4dn.xlarge: 3}
    {g4dn.12xlarge: 1}
    {m5.xlarge: 3}
    {g4dn.xlarge: 9}
    group 1: a pod that requests cpu=8, memory=1Gi, nvidia.com/gpu=5 fits no node that is on offer: g4dn.12xlarge has 4 of nvidia.com/gpu left, not 5; m5.4xlarge has 0 of nvidia.com/gpu left, not 5; c5.4xlarge has 0 of nvidia.com/gpu left, not 5; g4dn.xlarge has 4 of cpu left, not 8; and 2 more
    ");
}

#[test]
fn a_cap_makes_bigger_nodes_worth_their_waste() {
    let (groups, types) = (
        [group(12, 1000, 4, 0)],
        [node("m5.xlarge"), node("m5.4xlarge")],
    );
    let total = |most| pack_within(&groups, &types, &[], most).unwrap().total();
    assert_eq!([total(3), total(2), total(0)], [3, 1, 1]);
}

#[test]
fn huge_counts_take_no_longer_and_do_not_overflow() {
    let groups = vec![group(u32::MAX, 2000, 1, 0); 32];
    assert_eq!(
        pack(&groups, &[node("m5.large")]).unwrap().total(),
        u32::MAX
    );
}

#[test]
fn free_room_is_on_ready_open_nodes_less_their_running_pods() {
    let nodes = [("a", "True", false), ("b", "False", false), ("c", "True", true)].map(|(name, ready, cordoned)| {
        let status = json!({"allocatable": {"cpu": "4", "pods": "9"}, "conditions": [{"type": "Ready", "status": ready}]});
        let node = json!({"metadata": {"name": name}, "spec": {"unschedulable": cordoned}, "status": status});
        serde_json::from_value::<Node>(node).unwrap()
    });
    let pods = ["Running", "Succeeded"].map(|phase| {
        let spec = json!({"nodeName": "a", "containers": [container(json!({"cpu": "1"}))]});
        serde_json::from_value::<Pod>(json!({"spec": spec, "status": {"phase": phase}})).unwrap()
    });
    let mut room = live_nodes(&nodes, &pods, &Context::default());
    assert_eq!(fill(&mut room, &group(9, 1000, 0, 0)), 3);
    assert_eq!(fill(&mut room, &group(9, 1000, 0, 0)), 0);
}

fn groups() -> impl Strategy<Value = Vec<PodGroup>> {
    let one = (0..40_u32, 0..4000_u64, 0..16_u64, 0..2_u64);
    prop::collection::vec(
        one.prop_map(|(n, cpu, gib, gpus)| group(n, cpu, gib, gpus)),
        0..8,
    )
}

proptest! {
    #![proptest_config(hostel_testkit::proptest_config(64))]

    #[test]
    fn one_types_nodes_hold_every_pod_and_none_is_empty(mut groups in groups()) {
        let shape = node("g4dn.12xlarge");
        let count = pack(&groups, std::slice::from_ref(&shape)).unwrap().total();
        let mut nodes = vec![shape.clone(); count as usize];
        groups.sort_by(|a, b| worth(&b.pod.requests).total_cmp(&worth(&a.pod.requests)).then(a.pod.cmp(&b.pod)));
        for group in &groups {
            prop_assert_eq!(fill(&mut nodes, group), group.count);
        }
        prop_assert!(!nodes.contains(&shape));
    }

    #[test]
    fn a_mix_is_enough_no_worse_than_one_type_and_independent_of_order(groups in groups()) {
        let types = ["c5.large", "m5.xlarge", "r5.4xlarge", "g4dn.xlarge", "g4dn.12xlarge"].map(node);
        let sum = |packing: &Packing, of: &dyn Fn(NodeShape) -> f64| -> f64 {
            packing.nodes.iter().map(|(name, count)| of(node(name)) * f64::from(*count)).sum()
        };
        let cost = |packing: &Packing| sum(packing, &|node| worth(&node.capacity) + 100.0);
        let packing = pack(&groups, &types).unwrap();
        prop_assert!(packing.total() >= lower_bound(&groups, &types));
        prop_assert!(packing.total() <= groups.iter().map(|it| it.count).sum());
        for name in [CPU, MEMORY, GPU] {
            let needed: u64 = groups.iter().map(|it| it.pod.requests.get(name) * u64::from(it.count)).sum();
            prop_assert!(sum(&packing, &|node| node.free.get(name) as f64) >= needed as f64);
        }
        for alone in types.chunks(1).filter_map(|alone| pack(&groups, alone).ok()) {
            prop_assert!(cost(&packing) <= cost(&alone));
        }
        let reversed = Vec::from_iter(groups.iter().rev().cloned());
        prop_assert_eq!(pack(&reversed, &types).unwrap(), packing);
    }
}
