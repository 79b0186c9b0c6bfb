//! Nodes for workloads and for pending pods. The test plays the parts of Kueue and MCAD.

mod forecasts;
mod kueue;

use std::path::Path;

use hostel_api::{capacity_policy, keys, node_pool::NodePool};
use hostel_packages::{BUSYBOX_IMAGE, DEFAULT_VERSION};
use hostel_reconcile::Filter;
use hostel_scaler::{packing::NodeShape, pool_nodes::PoolNodes};
use hostel_testkit::eventually;
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::ResourceExt;
use serde_json::{Value, json};

use crate::harness::{Cluster, Host, run};

const EXAMPLES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../examples/scaling");
const INSTANCE_TYPE: &str = "node.kubernetes.io/instance-type";

#[test]
fn real_nodes_come_for_a_request_and_for_pending_pods_and_go_again() {
    Host::with_root(async |host| {
        host.up("--nodes 1").await;
        let (management, guest) = (host.management().await, host.guest("demo").await);
        serve_a_request_as_kueue_makes_it(&management, &guest).await;
        grow_from_zero_and_shrink_back(&management, &guest).await;
    });
}

#[test]
fn simulated_gpus_serve_the_walk_through_and_instascales_examples() {
    Host::with(async |host| {
        host.up("--simulated --nodes 1").await;
        let (management, guest) = (host.management().await, host.guest("demo").await);
        let simulated = guest.api.list::<Node>(Filter::default()).await.unwrap();
        assert_foreseen(&management, "demo", &simulated[0]).await;
        follow_the_walk_through(host).await;
        if let Some(upstream) = hostel_testkit::upstream() {
            serve_instascales_examples(&upstream, &management, &guest).await;
        }
        resize_a_pool_that_updates_in_place(&management, &guest).await;
        forecasts::hold(&management, &guest).await;
    });
}

async fn serve_a_request_as_kueue_makes_it(management: &Cluster, guest: &Cluster) {
    guest.apply(example("provisioning-request-crd")).await;
    management.apply(policy(&[])).await;
    served(guest, "provisioningrequests").await;

    let name = "job-hello-4f2a1-capacity-1";
    let container = json!({
        "name": "main", "image": BUSYBOX_IMAGE, "command": ["sh", "-c", "true"],
        "resources": {"requests": {"cpu": "100m", "memory": "16Mi"}},
    });
    let mut template = json!({"spec": {"restartPolicy": "Never", "containers": [container]}});
    let template_name = format!("ppt-{name}-main");
    guest
        .apply(json!({"apiVersion": "v1", "kind": "PodTemplate", "metadata": {"name": template_name}, "template": template}))
        .await;
    guest
        .apply(json!({
            "apiVersion": "autoscaling.x-k8s.io/v1", "kind": "ProvisioningRequest", "metadata": {"name": name},
            "spec": {
                "provisioningClassName": "atomic.hostel.dev",
                "podSets": [{"podTemplateRef": {"name": template_name}, "count": 2}],
            },
        }))
        .await;
    wait(guest, &format!("condition=Provisioned provreq/{name}")).await;

    let request = guest.kubectl(&format!("get provreq {name} -o json")).await;
    let id = &request.json()["status"]["provisioningClassDetails"]["hostel.dev/workload"];
    template["spec"]["nodeSelector"] = json!({"hostel.dev/workload": id});
    template["metadata"] = json!({"annotations": {
        "autoscaling.x-k8s.io/consume-provisioning-request": name,
        "autoscaling.x-k8s.io/provisioning-class-name": "atomic.hostel.dev",
    }});
    let [pool] = &scalers_pools(management).await[..] else {
        panic!("expected one pool");
    };
    let [node] = &nodes_of(guest, &pool.name_any()).await[..] else {
        panic!("expected both pods to share a node");
    };
    guest
        .apply(json!({
            "apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "hello"},
            "spec": {"parallelism": 2, "completions": 2, "template": template},
        }))
        .await;
    wait(guest, "condition=Complete job/hello").await;
    let hosts = hosts_of(guest, "job-name=hello").await;
    assert_eq!(hosts, [node.name_any(), node.name_any()]);
    all_released(management, guest).await;
}

async fn grow_from_zero_and_shrink_back(management: &Cluster, guest: &Cluster) {
    shrink_quickly(management).await;
    // Each node has room for CoreDNS and two more pods, which only its kubelet settings tell.
    let kubelet = json!({"maxPods": 3, "systemReserved": {"cpu": "200m", "memory": "256Mi"}});
    let config = json!({
        "apiVersion": "machineconfiguration.openshift.io/v1", "kind": "KubeletConfig",
        "metadata": {"name": "small"}, "spec": {"kubeletConfig": kubelet},
    });
    management
        .apply(json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "small"}, "data": {"config": config.to_string()}}))
        .await;
    management
        .apply(json!({
            "apiVersion": "hypershift.openshift.io/v1beta1", "kind": "NodePool", "metadata": {"name": "auto"},
            "spec": {
                "clusterName": "demo", "release": {"image": DEFAULT_VERSION}, "autoScaling": {"min": 0, "max": 4},
                "management": {"upgradeType": "Replace"}, "config": [{"name": "small"}], "platform": {"type": "Local"},
            },
        }))
        .await;
    let labels = json!({"app": "sleeper"});
    guest
        .apply(json!({
            "apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "sleeper"},
            "spec": {"replicas": 3, "selector": {"matchLabels": labels}, "template": {
                "metadata": {"labels": labels},
                "spec": {
                    "nodeSelector": {keys::NODE_POOL: "auto"},
                    "terminationGracePeriodSeconds": 0,
                    "containers": [{"name": "main", "image": BUSYBOX_IMAGE, "command": ["sh", "-c", "sleep 3600"]}],
                },
            }},
        }))
        .await;
    wait(
        guest,
        "jsonpath={.status.readyReplicas}=3 deployment/sleeper",
    )
    .await;
    let nodes = nodes_of(guest, "auto").await;
    assert_eq!(nodes.len(), 2);
    assert_foreseen(management, "auto", &nodes[0]).await;

    for (pods, nodes) in [(2, 2), (0, 1)] {
        let scale = format!("scale deployment/sleeper --replicas {pods}");
        guest.kubectl(&scale).await.ok();
        guest.ready_nodes(nodes).await;
        if pods > 0 {
            wait(
                guest,
                "jsonpath={.status.readyReplicas}=2 deployment/sleeper",
            )
            .await;
        }
    }

    let events = management.kubectl("events --for nodepool/auto").await.ok();
    let grew_to = |size| events.contains(&format!(" to {size}; pods"));
    assert!(grew_to(2) && !grew_to(3) && !grew_to(4), "{events}");
    let cluster = management.kubectl("get hostedcluster demo -o json").await;
    let conditions = cluster.json()["status"]["conditions"].to_string();
    assert!(conditions.contains("spec.autoscaling.maxPodGracePeriod"));
    assert_eq!(conditions.matches("spec.autoscaling").count(), 1);
}

/// Its size is a MachineSet's, not a MachineDeployment's.
async fn resize_a_pool_that_updates_in_place(management: &Cluster, guest: &Cluster) {
    shrink_quickly(management).await;
    let pool = example("autoscaled-pool").replace("Replace", "InPlace");
    management.apply(pool).await;
    guest.apply(example("deployment")).await;
    wait(
        guest,
        "jsonpath={.status.readyReplicas}=6 deployment/render",
    )
    .await;
    guest.ready_nodes(4).await;
    guest.kubectl("delete deployment render").await.ok();
    guest.ready_nodes(1).await;
}

async fn shrink_quickly(management: &Cluster) {
    let settings = json!({"spec": {"autoscaling": {"maxPodGracePeriod": 5, "scaleDown": {
        "delayAfterAddSeconds": 0, "unneededDurationSeconds": 2, "utilizationThresholdPercent": 100,
    }}}});
    let patch = format!("patch hostedcluster demo --type merge -p {settings}");
    management.kubectl(&patch).await.ok();
}

fn example(name: &str) -> String {
    std::fs::read_to_string(format!("{EXAMPLES}/{name}.yaml")).unwrap()
}

/// Runs the shell blocks of `page` as they stand, in `folder`.
async fn follow(host: &Host, page: &str, folder: &str, first: &str) -> String {
    let blocks = page.split("```").filter_map(|it| it.strip_prefix("sh\n"));
    let mut shell = host.shell(&format!("{first}\n{}", String::from_iter(blocks)));
    run(shell.current_dir(folder), "").await.ok()
}

async fn follow_the_walk_through(host: &Host) {
    let page = std::fs::read_to_string(format!("{EXAMPLES}/README.md")).unwrap();
    let output = follow(host, &page, EXAMPLES, "").await;
    let nodes = || output.lines().filter(|line| line.contains(" Ready "));
    let big = nodes().filter(|line| line.ends_with("g4dn.12xlarge"));
    let burst = nodes().filter(|line| line.starts_with("burst-"));
    assert_eq!((big.count(), burst.count()), (2, 3), "{output}");
}

async fn serve_instascales_examples(upstream: &Path, management: &Cluster, guest: &Cluster) {
    let read = |path: &str| std::fs::read_to_string(upstream.join(path)).unwrap();
    let wrapper = |name: &str| -> Value {
        let path = format!("manifests-addons/appwrapper-v1beta1-instascale-{name}.yaml");
        serde_saphyr::from_str(&read(&path)).unwrap()
    };
    let crd = read("crds/appwrappers.workload.codeflare.dev.v1beta1.yaml");
    guest.apply(crd).await;
    let types = ["m5.xlarge", "m5.4xlarge", "g4dn.xlarge", "p4d.24xlarge"];
    management.apply(policy(&types)).await;
    served(guest, "appwrappers").await;

    let batch = wrapper("batch");
    let jobs = items(&batch).iter().map(|item| {
        let mut job = item["generictemplate"].clone();
        // The example has its affinity where a Job has no such field.
        let affinity = job["spec"].as_object_mut().unwrap().remove("affinity");
        job["spec"]["template"]["spec"]["affinity"] = affinity.unwrap();
        job
    });
    let expected = ["g4dn.xlarge", "m5.4xlarge"];
    dispatch(management, guest, &batch, jobs.collect(), &expected).await;

    // Its own types are placeholders, which nothing can simulate.
    let mut ray = wrapper("ray");
    ray["metadata"]["labels"]["orderedinstance"] = json!("m5.xlarge_p4d.24xlarge");
    guest.kubectl("create namespace ns").await.ok();
    let cluster = &items(&ray)[0]["generictemplate"]["spec"];
    let groups = [&cluster["headGroupSpec"], &cluster["workerGroupSpecs"][0]];
    let sets = groups.iter().zip(["head", "workers"]).map(|(group, name)| {
        let labels = json!({"ray": name});
        json!({
            "apiVersion": "apps/v1", "kind": "ReplicaSet", "metadata": {"name": name, "namespace": "ns"},
            "spec": {
                "replicas": group["replicas"].as_i64().unwrap_or(1), "selector": {"matchLabels": labels},
                "template": {"metadata": {"labels": labels}, "spec": group["template"]["spec"]},
            },
        })
    });
    let expected = ["m5.xlarge", "p4d.24xlarge", "p4d.24xlarge"];
    dispatch(management, guest, &ray, sets.collect(), &expected).await;
}

/// Backs the AppWrapper off for want of room, runs `contents` once there is some, and completes it.
/// `expected` has the sorted types of its nodes, one for each pod.
async fn dispatch(
    management: &Cluster,
    guest: &Cluster,
    wrapper: &Value,
    contents: Vec<Value>,
    expected: &[&str],
) {
    let text = |field: &str| wrapper["metadata"][field].as_str().unwrap();
    let (name, namespace) = (text("name"), text("namespace"));
    let create = async |object: &Value| {
        // One example has a field that the CRD has since dropped.
        let mut command = guest.command(&format!("create -n {namespace} --validate=warn -f -"));
        run(&mut command, &object.to_string()).await.ok();
    };
    let set_state = async |state: &str, message: &str| {
        let condition = json!({"type": "Backoff", "status": "True", "message": message});
        let status = json!({"status": {"state": state, "conditions": [condition]}});
        let patch =
            format!("patch -n {namespace} appwrapper {name} --subresource status --type merge -p");
        run(guest.command(&patch).arg(status.to_string()), "")
            .await
            .ok();
    };
    create(wrapper).await;
    set_state("Pending", "Insufficient resources to dispatch AppWrapper.").await;
    let state = r"jsonpath={.metadata.annotations.hostel\.dev/capacity-state}=Provisioned";
    wait(guest, &format!("{state} -n {namespace} appwrapper/{name}")).await;

    let nodes = guest
        .api
        .list::<Node>(Filter::labels(format!("{name}={name}")));
    let nodes = nodes.await.unwrap();
    let mut types = Vec::from_iter(nodes.iter().map(|node| &node.labels()[INSTANCE_TYPE]));
    types.sort();
    assert_eq!(types, expected);
    for object in &contents {
        create(object).await;
    }
    set_state("Running", "").await;
    eventually("every pod to run on the AppWrapper's nodes", || async {
        let running = Filter::fields("status.phase=Running").in_namespace(namespace);
        let pods = guest.api.list::<Pod>(running).await.ok()?;
        let hosts = pods.into_iter().filter_map(|pod| pod.spec?.node_name);
        let ours = hosts.filter(|host| nodes.iter().any(|node| node.name_any() == *host));
        (ours.count() == expected.len()).then_some(())
    })
    .await;

    set_state("Completed", "").await;
    all_released(management, guest).await;
    let delete = format!("delete -n {namespace} appwrapper {name} --timeout=120s");
    guest.kubectl(&delete).await.ok();
}

fn items(wrapper: &Value) -> &Vec<Value> {
    let items = &wrapper["spec"]["resources"]["GenericItems"];
    items.as_array().unwrap()
}

fn policy(types: &[&str]) -> Value {
    json!({
        "apiVersion": "hostel.dev/v1alpha1", "kind": "CapacityPolicy", "metadata": {"name": "demo"},
        "spec": {"clusterName": "demo", "template": "demo", "instanceTypes": types, "maxNodes": 5, "keepWarm": "0s"},
    })
}

/// What the scaler expects of a pool's nodes must be what one of them reports.
async fn assert_foreseen(management: &Cluster, pool: &str, node: &Node) {
    let pool = management.api.get::<NodePool>("clusters", pool).await;
    let pool_nodes = PoolNodes::new(&management.api);
    pool_nodes.ready().await;
    let foreseen = pool_nodes.predict(&pool.unwrap().unwrap(), None, None);
    let (mut foreseen, mut real) = (
        foreseen.unwrap(),
        NodeShape::of_node(node, &Default::default()),
    );
    if !real.labels.contains_key(keys::SIMULATED) {
        foreseen.free.set("ephemeral-storage", 0);
        real.free.set("ephemeral-storage", 0);
    }
    assert_eq!(foreseen.free, real.free);
    let (foreseen, real) = (foreseen.renamed("it"), real.renamed("it"));
    for (key, value) in &foreseen.labels {
        assert_eq!(real.labels.get(key), Some(value), "{key}");
    }
}

async fn wait(cluster: &Cluster, what: &str) {
    let command = format!("wait --timeout=180s --for={what}");
    cluster.kubectl(&command).await.ok();
}

async fn served(cluster: &Cluster, resource: &str) {
    eventually(&format!("{resource} to be served"), || async {
        (cluster.kubectl(&format!("get {resource}")).await.code == Some(0)).then_some(())
    })
    .await;
}

async fn scalers_pools(management: &Cluster) -> Vec<NodePool> {
    let pools = management.api.list(Filter::labels(capacity_policy::LABEL));
    pools.await.unwrap()
}

async fn nodes_of(guest: &Cluster, pool: &str) -> Vec<Node> {
    let of_pool = Filter::labels(format!("{}={pool}", keys::NODE_POOL));
    guest.api.list(of_pool).await.unwrap()
}

async fn hosts_of(guest: &Cluster, selector: &str) -> Vec<String> {
    let pods = guest.api.list::<Pod>(Filter::labels(selector)).await;
    let pods = pods.unwrap().into_iter();
    pods.filter_map(|pod| pod.spec?.node_name).collect()
}

/// Only the node that `up` made is left.
async fn all_released(management: &Cluster, guest: &Cluster) {
    eventually("the workload's pools to go", || async {
        scalers_pools(management).await.is_empty().then_some(())
    })
    .await;
    guest.ready_nodes(1).await;
    assert_eq!(management.machines("demo").await.len(), 1);
}
