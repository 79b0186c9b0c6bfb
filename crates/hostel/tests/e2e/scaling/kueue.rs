//! A real Kueue, set up by the guide. The stages share one cluster, and each leaves no workload behind.

use hostel_packages::write_program_image;

use super::*;
use crate::workload::patch;

/// A folder with a static build, `kueue`, and its `manifests.yaml`.
const KUEUE: &str = "HOSTEL_TEST_KUEUE";
const IMAGE: &str = "example.invalid/kueue:1";
const GUIDE: &str = include_str!("../../../../../docs/guides/kueue.md");
const JOB: &str = include_str!("../../../../../examples/kueue/job.yaml");
const ZONE: &str = "topology.kubernetes.io/zone";

#[test]
#[ignore = "needs a build of Kueue"]
fn real_kueue_gets_its_nodes_by_the_guide() {
    let Some(folder) = std::env::var_os(KUEUE).map(std::path::PathBuf::from) else {
        return hostel_testkit::skip(format!("{KUEUE} names no build of Kueue"));
    };
    Host::with_root(async |host| {
        host.up("--nodes 1").await;
        write_program_image(
            IMAGE,
            &folder.join("kueue"),
            &host.scratch().join("kueue.tar"),
        )
        .unwrap();
        host.hostel("load image kueue.tar --cluster demo")
            .await
            .ok();
        let manifests = host.scratch().join("manifests.yaml");
        let own_image = |line: &str| match line.trim_start().split(' ').next() {
            Some("image:") if line.contains("/kueue:") => format!("        image: {IMAGE}\n"),
            _ => {
                line.replace("imagePullPolicy: Always", "imagePullPolicy: Never")
                    .replace("- /manager", "- kueue")
                    .replace("runAsNonRoot: true", "runAsUser: 65532")
                    + "\n"
            }
        };
        let text = std::fs::read_to_string(folder.join("manifests.yaml")).unwrap();
        std::fs::write(&manifests, String::from_iter(text.lines().map(own_image))).unwrap();
        let output = follow(
            host,
            GUIDE,
            &format!("{EXAMPLES}/../kueue"),
            &format!("KUEUE_MANIFESTS={}", manifests.display()),
        )
        .await;
        assert_eq!(
            output
                .lines()
                .filter(|it| it.contains(" Ready ") && it.ends_with("zone-b"))
                .count(),
            2,
            "{output}"
        );

        let (management, guest) = (host.management().await, host.guest("demo").await);
        let warm = eventually("the finished Job's nodes to be kept warm", || async {
            Some(names(&guest, "hostel.dev/warm-since").await).filter(|it| it.len() == 2)
        })
        .await;
        assert_eq!(
            hosts_of(&guest, "job-name=solve").await.len(),
            4,
            "its pods, and so its logs, are there"
        );
        a_preemptor_takes_the_nodes_and_its_victim_comes_back(&guest, &warm).await;
        nodes_outlast_an_attempt(&guest).await;
        room_goes_by_priority(&management, &guest).await;
        merged_pod_sets_run(&guest).await;
        topology_aware_scheduling_finds_the_nodes(&guest).await;
    });
}

async fn names(guest: &Cluster, selector: &str) -> Vec<String> {
    let nodes = guest
        .api
        .list::<Node>(Filter::labels(selector))
        .await
        .unwrap();
    nodes.iter().map(ResourceExt::name_any).collect()
}

/// Like the guide's, but it runs until it is deleted.
fn job(name: &str, pods: u32, priority: &str) -> Value {
    let mut job: Value = serde_saphyr::from_str(JOB).unwrap();
    job["metadata"]["name"] = json!(name);
    (job["spec"]["parallelism"], job["spec"]["completions"]) = (json!(pods), json!(pods));
    job["spec"]["template"]["metadata"] = json!({});
    if !priority.is_empty() {
        job["metadata"]["labels"]["kueue.x-k8s.io/priority-class"] = json!(priority);
    }
    job
}

fn kueue(kind: &str, name: &str, mut fields: Value) -> Value {
    (fields["apiVersion"], fields["kind"], fields["metadata"]) = (
        json!("kueue.x-k8s.io/v1beta2"),
        json!(kind),
        json!({"name": name}),
    );
    fields
}

/// Waits until `count` pods run, and returns the sorted names of their nodes.
async fn runs(guest: &Cluster, selector: &str, count: usize) -> Vec<String> {
    eventually(&format!("{count} pods of {selector} to run"), || async {
        let pods = guest
            .api
            .list::<Pod>(Filter::labels(selector))
            .await
            .ok()?
            .into_iter();
        let running = pods.filter(|it| {
            it.metadata.deletion_timestamp.is_none()
                && it
                    .status
                    .as_ref()
                    .is_some_and(|it| it.phase.as_deref() == Some("Running"))
        });
        let mut hosts = Vec::from_iter(running.filter_map(|it| it.spec?.node_name));
        (hosts.len() == count).then(|| {
            hosts.sort();
            hosts.dedup();
            hosts
        })
    })
    .await
}

/// Waits until the request whose name has `word` is in `state`.
async fn told(guest: &Cluster, word: &str, state: &str) {
    eventually(&format!("the request of {word} to be {state}"), || async {
        let states = guest.kubectl(r"get provreq -o custom-columns=N:.metadata.name,S:.metadata.annotations.hostel\.dev/capacity-state").await.stdout;
        states.lines().any(|it| it.contains(word) && it.ends_with(state)).then_some(())
    }).await;
}

async fn a_preemptor_takes_the_nodes_and_its_victim_comes_back(guest: &Cluster, warm: &[String]) {
    guest
        .apply(kueue(
            "WorkloadPriorityClass",
            "urgent",
            json!({"value": 1000}),
        ))
        .await;
    guest.apply(job("victim", 4, "")).await;
    assert_eq!(runs(guest, "job-name=victim", 4).await, warm);
    guest.apply(job("preemptor", 4, "urgent")).await;
    assert_eq!(runs(guest, "job-name=preemptor", 4).await, warm);
    guest.kubectl("delete job preemptor").await.ok();
    assert_eq!(runs(guest, "job-name=victim", 4).await, warm);
    let events = guest.kubectl("get events").await.ok();
    assert!(
        !events.contains("CapacityFailed") && !events.contains("Retrying"),
        "{events}"
    );
    guest.kubectl("delete job victim").await.ok();
}

/// The test makes the pods, as AppWrapper's controller would.
async fn nodes_outlast_an_attempt(guest: &Cluster) {
    let mut template = job("", 1, "")["spec"]["template"].clone();
    let sets = json!([{"name": "main", "count": 1, "template": template}]);
    guest
        .apply(kueue(
            "Workload",
            "retried",
            json!({"spec": {"queueName": "batch", "podSets": sets}}),
        ))
        .await;
    wait(guest, "condition=Admitted workload/retried").await;
    let admitted = guest.kubectl("get workload retried -o json").await.json();
    let update = &admitted["status"]["admissionChecks"][0]["podSetUpdates"][0];
    template["spec"]["nodeSelector"] = update["nodeSelector"].clone();
    let mut attempt = json!({"apiVersion": "v1", "kind": "Pod", "spec": template["spec"]});
    attempt["metadata"] = json!({"name": "attempt", "labels": {"app": "retried"}, "annotations": update["annotations"]});
    guest.apply(&attempt).await;
    let first = runs(guest, "app=retried", 1).await;
    guest.kubectl("annotate pod attempt hostel.dev/simulated-duration=0s hostel.dev/simulated-exit-code=1").await.ok();
    wait(guest, "jsonpath={.status.phase}=Failed pod/attempt").await;
    // Once another workload has been served, the scaler has seen the failed pod.
    guest.apply(job("later", 1, "")).await;
    told(guest, "later", "InUse").await;
    told(guest, "retried", "InUse").await;
    guest.kubectl("delete pod/attempt job/later").await.ok();
    guest.apply(&attempt).await;
    assert_eq!(runs(guest, "app=retried", 1).await, first);
    guest
        .kubectl("delete pod/attempt workload/retried")
        .await
        .ok();
}

async fn room_goes_by_priority(management: &Cluster, guest: &Cluster) {
    let cap = async |nodes: u32| {
        patch(
            management,
            "capacitypolicy demo",
            json!({"spec": {"maxNodes": nodes}}),
        )
        .await
    };
    cap(1).await;
    guest.apply(job("holder", 1, "")).await;
    runs(guest, "job-name=holder", 1).await;
    // A second warm pool would be room for another.
    let pools = management
        .kubectl("get nodepools -l hostel.dev/capacity-policy -o json")
        .await
        .json();
    for pool in pools["items"]
        .as_array()
        .unwrap()
        .iter()
        .filter(|it| it["spec"]["nodeLabels"]["hostel.dev/warm-since"].is_string())
    {
        management
            .kubectl(&format!(
                "delete nodepool {}",
                pool["metadata"]["name"].as_str().unwrap()
            ))
            .await
            .ok();
    }
    for (name, priority) in [("older", ""), ("important", "urgent")] {
        guest.apply(job(name, 1, priority)).await;
        told(guest, name, "Waiting").await;
    }
    guest.kubectl("delete job holder").await.ok();
    runs(guest, "job-name=important", 1).await;
    told(guest, "older", "Waiting").await;
    guest.kubectl("delete jobs older important").await.ok();
    cap(4).await;
}

/// The roles of a pod group differ in a port, which Kueue overlooks when it merges them.
async fn merged_pod_sets_run(guest: &Cluster) {
    patch(
        guest,
        "provisioningrequestconfig hostel",
        json!({"spec": {"podSetMergePolicy": "IdenticalWorkloadSchedulingRequirements"}}),
    )
    .await;
    for port in [1000, 2000] {
        let mut spec = job("", 1, "")["spec"]["template"]["spec"].clone();
        spec["containers"][0]["ports"] = json!([{"containerPort": port}]);
        let labels = json!({"app": "merged", "kueue.x-k8s.io/queue-name": "batch", "kueue.x-k8s.io/pod-group-name": "merged"});
        let metadata = json!({"name": format!("role-{port}"), "labels": labels, "annotations": {"kueue.x-k8s.io/pod-group-total-count": "2"}});
        guest
            .apply(json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}))
            .await;
    }
    assert_eq!(runs(guest, "app=merged", 2).await.len(), 1);
    let steered = guest
        .kubectl("get pods -l app=merged -o jsonpath={..annotations}")
        .await
        .ok();
    assert_eq!(
        steered.matches("consume-provisioning-request").count(),
        1,
        "Kueue has merged the two"
    );
    guest
        .kubectl(
            "delete workload/merged pod/role-1000 pod/role-2000 --wait=false --ignore-not-found",
        )
        .await
        .ok();
}

async fn topology_aware_scheduling_finds_the_nodes(guest: &Cluster) {
    guest.apply(kueue("Topology", "zones", json!({"spec": {"levels": [{"nodeLabel": ZONE}, {"nodeLabel": "kubernetes.io/hostname"}]}}))).await;
    guest.apply(kueue("ResourceFlavor", "near", json!({"spec": {"nodeLabels": {"example.com/tier": "standard"}, "topologyName": "zones"}}))).await;
    let groups = json!([{"coveredResources": ["cpu"], "flavors": [{"name": "near", "resources": [{"name": "cpu", "nominalQuota": 8}]}]}]);
    patch(
        guest,
        "clusterqueue batch",
        json!({"spec": {"resourceGroups": groups}}),
    )
    .await;
    wait(guest, "condition=Active clusterqueue/batch").await;
    let mut job = job("close", 4, "");
    job["spec"]["template"]["metadata"] =
        json!({"annotations": {"kueue.x-k8s.io/podset-required-topology": ZONE}});
    guest.apply(job).await;
    assert_eq!(
        runs(guest, "job-name=close", 4).await,
        names(guest, "example.com/tier=standard").await
    );
    let selectors = guest
        .kubectl("get pods -l job-name=close -o jsonpath={..nodeSelector}")
        .await
        .ok();
    assert_eq!(
        selectors.matches("kubernetes.io/hostname").count(),
        4,
        "Kueue has chosen the nodes"
    );
}
