//! Neighbours, devices, admission and NUMA zones, with the real scheduler on simulated nodes.

use super::*;

const ONE_OF_TWO_ZONES: &str = "
apiVersion: performance.openshift.io/v2
kind: PerformanceProfile
metadata: {name: aligned}
spec:
  cpu: {reserved: 0-1, isolated: 2-15}
  hugepages: {pages: [{size: 1G, count: 4}]}
  numa: {topologyPolicy: single-numa-node}
  nodeSelector: {node-role.kubernetes.io/worker: ''}
";

pub async fn hold(management: &Cluster, guest: &Cluster) {
    neighbours_and_devices_get_their_nodes(management, guest).await;
    let profile = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "aligned"}, "data": {"tuning": ONE_OF_TWO_ZONES}});
    let mut template = pool(
        "aligned",
        "m5.4xlarge",
        json!({"replicas": 0, "tuningConfig": [{"name": "aligned"}]}),
    );
    template["metadata"]["annotations"] = json!({"hostel.dev/numa-nodes": "2"});
    management.apply(format!("{profile}{template}")).await;
    a_template_is_sized_as_admission_leaves_it(management, guest).await;
    a_pod_that_fits_no_zone_of_a_type_gets_a_larger_one(management, guest).await;
}

fn pool(name: &str, instance_type: &str, mut spec: Value) -> Value {
    spec["platform"] =
        json!({"type": "Local", "local": {"simulated": true, "instanceType": instance_type}});
    (spec["clusterName"], spec["release"]) = (json!("demo"), json!({"image": DEFAULT_VERSION}));
    spec["management"] = json!({"upgradeType": "Replace"});
    json!({"apiVersion": "hypershift.openshift.io/v1beta1", "kind": "NodePool", "metadata": {"name": name}, "spec": spec})
}

fn running(limits: Value, selector: Value) -> Value {
    json!({"nodeSelector": selector, "containers": [{"name": "main", "image": "any", "resources": {"limits": limits}}]})
}

async fn start(guest: &Cluster, name: &str, metadata: Value, spec: &Value) {
    let mut pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec});
    pod["metadata"]["name"] = json!(name);
    guest.apply(pod).await;
}

async fn neighbours_and_devices_get_their_nodes(management: &Cluster, guest: &Cluster) {
    let mut apart = pool(
        "apart",
        "m5.xlarge",
        json!({"autoScaling": {"min": 0, "max": 4}}),
    );
    apart["metadata"]["annotations"] = json!({"hostel.dev/devices": "example.com/fuse=1"});
    management.apply(apart).await;
    let there = json!({keys::NODE_POOL: "apart"});
    let mut ledger = running(json!({"cpu": 3, "example.com/fuse": 1}), there.clone());
    let term = json!({"topologyKey": "kubernetes.io/hostname", "labelSelector": {"matchLabels": {"app": "reports"}}});
    ledger["affinity"] =
        json!({"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}});
    start(guest, "ledger", json!({}), &ledger).await;
    wait(guest, "condition=Ready pod/ledger").await;
    start(
        guest,
        "reports",
        json!({"labels": {"app": "reports"}}),
        &running(json!({"cpu": "100m"}), there),
    )
    .await;
    wait(guest, "condition=Ready pod/reports").await;
    let nodes = nodes_of(guest, "apart").await;
    assert_eq!(nodes.len(), 2);
    assert_foreseen(management, "apart", &nodes[0]).await;
    guest.kubectl("delete pods ledger reports").await.ok();
    management.kubectl("delete nodepool apart").await.ok();
}

/// Returns the instance types of the nodes that it gets.
async fn request(guest: &Cluster, name: &str, spec: &Value, count: u32) -> Vec<String> {
    let template = json!({"apiVersion": "v1", "kind": "PodTemplate", "metadata": {"name": name}, "template": {"spec": spec}});
    let request = json!({
        "apiVersion": "autoscaling.x-k8s.io/v1", "kind": "ProvisioningRequest", "metadata": {"name": name},
        "spec": {"provisioningClassName": "atomic.hostel.dev", "podSets": [{"podTemplateRef": {"name": name}, "count": count}]},
    });
    guest.apply(format!("{template}{request}")).await;
    wait(guest, &format!("condition=Provisioned provreq/{name}")).await;
    let nodes = guest
        .api
        .list::<Node>(Filter::labels(format!("hostel.dev/workload-name={name}")))
        .await;
    nodes
        .unwrap()
        .iter()
        .map(|it| it.labels()[INSTANCE_TYPE].clone())
        .collect()
}

fn consuming(request: &str) -> Value {
    json!({"annotations": {"autoscaling.x-k8s.io/consume-provisioning-request": request}})
}

async fn a_template_is_sized_as_admission_leaves_it(management: &Cluster, guest: &Cluster) {
    management.apply(policy(&["m5.2xlarge"])).await;
    wait(management, "condition=Ready capacitypolicy/demo").await;
    let limits = json!({"limits": [{"type": "Container", "defaultRequest": {"cpu": "500m"}}]});
    guest.apply(json!({"apiVersion": "v1", "kind": "LimitRange", "metadata": {"name": "defaults"}, "spec": limits})).await;
    let own = |name| json!({"hostel.dev/workload-name": name});
    let mut spec = running(json!({"cpu": 4}), own("solve"));
    spec["containers"]
        .as_array_mut()
        .unwrap()
        .push(json!({"name": "logs", "image": "any"}));
    assert_eq!(request(guest, "solve", &spec, 2).await.len(), 2);

    // These pods are larger than their template, and the second finds no room.
    assert_eq!(
        request(guest, "grown", &running(json!({"cpu": 1}), own("grown")), 2)
            .await
            .len(),
        1
    );
    for name in ["first", "second"] {
        start(
            guest,
            name,
            consuming("grown"),
            &running(json!({"cpu": 5}), own("grown")),
        )
        .await;
    }
    wait(guest, "condition=Ready pod/first pod/second").await;
    guest
        .kubectl("delete limitrange/defaults pod/first pod/second provreq/solve provreq/grown")
        .await
        .ok();
    all_released(management, guest).await;
}

async fn a_pod_that_fits_no_zone_of_a_type_gets_a_larger_one(
    management: &Cluster,
    guest: &Cluster,
) {
    wait(management, "condition=ValidTuningConfig nodepool/aligned").await;
    management.settled_pool("aligned", 0).await;
    let mut policy = policy(&["m5.4xlarge", "m5.12xlarge"]);
    policy["spec"]["template"] = json!("aligned");
    management.apply(policy).await;
    wait(management, "condition=Ready capacitypolicy/demo").await;
    let groups = json!({"nodeGroups": [{"poolName": "aligned"}]});
    guest.apply(json!({"apiVersion": "nodetopology.openshift.io/v1", "kind": "NUMAResourcesOperator", "metadata": {"name": "numaresourcesoperator"}, "spec": groups})).await;
    let pinned = |cpus: u32, name: &str| {
        running(
            json!({"cpu": cpus, "memory": "1Gi"}),
            json!({"hostel.dev/workload-name": name}),
        )
    };
    assert_eq!(
        request(guest, "narrow", &pinned(8, "narrow"), 1).await,
        ["m5.4xlarge"]
    );
    assert_eq!(
        request(guest, "wide", &pinned(10, "wide"), 1).await,
        ["m5.12xlarge"]
    );
    start(guest, "wide", consuming("wide"), &pinned(10, "wide")).await;
    wait(guest, "condition=Ready pod/wide").await;

    // The small type has the 10 CPUs, and its kubelet refuses the pod all the same.
    start(guest, "forced", consuming("narrow"), &pinned(10, "narrow")).await;
    wait(
        guest,
        "jsonpath={.status.reason}=TopologyAffinityError pod/forced",
    )
    .await;
    start(guest, "narrow", consuming("narrow"), &pinned(8, "narrow")).await;
    wait(guest, "condition=Ready pod/narrow").await;
    let node = guest
        .api
        .get::<Pod>("default", "narrow")
        .await
        .unwrap()
        .unwrap()
        .spec
        .unwrap()
        .node_name
        .unwrap();
    let allocatable = guest
        .kubectl(&format!(
            "get node {node} -o jsonpath={{.status.allocatable}}"
        ))
        .await
        .json();
    assert_eq!(
        [&allocatable["cpu"], &allocatable["hugepages-1Gi"]],
        ["14", "4Gi"]
    );
    let free =
        format!("get noderesourcetopology {node} -o jsonpath={{.zones[*].resources[0].available}}");
    eventually("the report to show the pod", || async {
        (guest.kubectl(&free).await.stdout == "6 0").then_some(())
    })
    .await;
}
