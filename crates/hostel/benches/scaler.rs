//! How fast the scaler plans and acts, and how many nodes it asks for. docs/internals/performance.md has the method.
#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

#[allow(
    dead_code,
    unused_imports,
    reason = "the end-to-end tests use the rest"
)]
#[path = "../tests/e2e/harness/mod.rs"]
mod harness;
mod report;

use std::time::{Duration, Instant};

use hostel_api::{capacity_policy, node_model::ZONE, node_pool::NodePool, shapes};
use hostel_reconcile::Filter;
use hostel_scaler::packing::{
    NodeShape, Packing, PodGroup, PodShape, lower_bound, pack, pack_within,
};
use k8s_openapi::api::core::v1::PodTemplateSpec;
use kube::api::{Api, ApiResource, DynamicObject, GroupVersionKind, PostParams};
use serde_json::json;

use crate::{harness::Host, report::report};

const PODS: u64 = 10_000;
const POD_SHAPES: u64 = 50;
const INSTANCE_TYPES: usize = 50;
const HOSTNAME: &str = "kubernetes.io/hostname";
const ROUNDS: usize = 9;
const CRD: &str = include_str!("../../../examples/scaling/provisioning-request-crd.yaml");

fn main() {
    planning();
    Host::with(workload_to_pool);
}

fn planning() {
    // The GPU types are listed last.
    let mut types = Vec::from_iter(shapes::all());
    types.drain(..types.len() - INSTANCE_TYPES);
    let types = Vec::from_iter(types.iter().map(|(name, it)| NodeShape::cloud(name, *it)));
    let read = |pods: &[PodTemplateSpec]| {
        let shapes = pods
            .iter()
            .map(|it| PodShape::of_template("default", it).unwrap());
        Vec::from_iter(shapes.map(|pod| PodGroup { pod, count: 1 }))
    };
    let pods = |count, has_terms| {
        Vec::from_iter((0..count).map(|pod| template(pod % POD_SHAPES, has_terms)))
    };
    let in_zone = |zone: &'static str| {
        types.iter().map(move |it| {
            let mut node = it.clone().renamed(&format!("{} in {zone}", it.name));
            node.labels.insert(ZONE.to_owned(), zone.to_owned());
            node
        })
    };
    let zoned = Vec::from_iter(["a", "b", "c"].into_iter().flat_map(in_zone));
    for (offers, has_terms, kind) in [
        (&types, false, ""),
        (
            &zoned,
            true,
            " in 3 zones, a third with spread or anti-affinity",
        ),
    ] {
        for count in [PODS, 10 * PODS] {
            let pods = pods(count, has_terms);
            let mut nodes = 0;
            let times = Vec::from_iter((0..ROUNDS).map(|_| {
                let began = Instant::now();
                nodes = pack(&read(&pods), offers).unwrap().total();
                began.elapsed().as_secs_f64()
            }));
            report(
                &format!(
                    "{count} pods of {POD_SHAPES} shapes over {INSTANCE_TYPES} types{kind} ({nodes} nodes)"
                ),
                times,
            );
        }
    }

    let groups = read(&pods(PODS, false));
    let one_type = Vec::from_iter(
        types
            .iter()
            .filter(|it| it.name == "g4dn.12xlarge")
            .cloned(),
    );
    for (what, types, cap) in [
        ("least waste", &types, u32::MAX),
        ("fewest nodes", &types, 0),
        ("g4dn.12xlarge only", &one_type, u32::MAX),
    ] {
        let packing = pack_within(&groups, types, &[], cap).unwrap();
        let used = |name| {
            let requested = groups.iter().map(|it| it.pod.requests.get(name));
            100 * requested.sum::<u64>() / offered(&packing, types, name)
        };
        println!(
            "{what}: {} nodes; lower bound {}; one node a pod {PODS}; requested {}% of CPU, {}% of memory, {}% of GPUs",
            packing.total(),
            lower_bound(&groups, types),
            used("cpu"),
            used("memory"),
            used("nvidia.com/gpu"),
        );
    }
}

/// From 0.25 to 8 CPUs with 1 to 8 GiB each, and a GPU for every tenth shape. No two are alike.
fn template(shape: u64, has_terms: bool) -> PodTemplateSpec {
    let millis = 250 * (1 + shape * 7 % 32);
    let requests = json!({
        "cpu": format!("{millis}m"),
        "memory": format!("{}Mi", millis * [1, 2, 3, 4, 8][shape as usize % 5]),
        "nvidia.com/gpu": u64::from(shape % 10 == 3).to_string(),
    });
    let container = json!({"name": "main", "image": "any", "resources": {"limits": requests}});
    let labels = json!({"app": format!("app-{shape}")});
    let over = |key| json!({"topologyKey": key, "labelSelector": {"matchLabels": labels}, "maxSkew": 1, "whenUnsatisfiable": "DoNotSchedule"});
    let mut spec = match has_terms.then_some(shape % 9) {
        Some(0) => json!({"topologySpreadConstraints": [over(ZONE)]}),
        Some(3) => json!({"topologySpreadConstraints": [over(ZONE), over(HOSTNAME)]}),
        Some(6) => {
            json!({"affinity": {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [over(HOSTNAME)]}}})
        }
        _ => json!({}),
    };
    spec["containers"] = json!([container]);
    serde_json::from_value(json!({"metadata": {"labels": labels}, "spec": spec})).unwrap()
}

fn offered(packing: &Packing, types: &[NodeShape], name: &str) -> u64 {
    let count = |node: &NodeShape| packing.nodes.get(&node.name).copied().unwrap_or_default();
    let amounts = types
        .iter()
        .map(|it| it.free.get(name) * u64::from(count(it)));
    amounts.sum()
}

/// From sending a ProvisioningRequest to seeing its NodePool on a watch that was already open.
async fn workload_to_pool(host: &Host) {
    host.up("--simulated --nodes 1").await;
    let (management, guest) = (host.management().await, host.guest("demo").await);
    guest.apply(CRD).await;
    management
        .apply(json!({
            "apiVersion": "hostel.dev/v1alpha1", "kind": "CapacityPolicy", "metadata": {"name": "demo"},
            "spec": {"clusterName": "demo", "template": "demo", "instanceTypes": ["m5.xlarge", "m5.4xlarge"], "maxNodes": 100},
        }))
        .await;
    guest
        .apply(json!({"apiVersion": "v1", "kind": "PodTemplate", "metadata": {"name": "pod"}, "template": template(1, false)}))
        .await;
    guest.kubectl("get provisioningrequests").await.ok();
    let kind = GroupVersionKind::gvk("autoscaling.x-k8s.io", "v1", "ProvisioningRequest");
    let kind = ApiResource::from_gvk(&kind);
    let requests =
        Api::<DynamicObject>::namespaced_with(guest.api.client().clone(), "default", &kind);
    let pools = (management.api).cache_where::<NodePool>(Filter::labels(capacity_policy::LABEL));
    pools.ready().await;

    let mut times = Vec::new();
    // The first round also waits for the scaler to notice the policy and the CRD, and is left out.
    for round in 0..=ROUNDS {
        let name = format!("timed-{round}");
        let request = DynamicObject::new(&name, &kind).data(json!({"spec": {
            "provisioningClassName": "atomic.hostel.dev",
            "podSets": [{"podTemplateRef": {"name": "pod"}, "count": 1}],
        }}));
        let mut changes = pools.changes();
        let began = Instant::now();
        (requests.create(&PostParams::default(), &request).await).unwrap();
        while pools.all().len() <= round {
            let change = tokio::time::timeout(Duration::from_secs(30), changes.next());
            change.await.unwrap();
        }
        times.extend((round > 0).then(|| began.elapsed().as_secs_f64()));
        let provisioned = format!("wait --for=condition=Provisioned provreq/{name} --timeout=60s");
        guest.kubectl(&provisioned).await.ok();
    }
    report("workload to pool", times);
}
