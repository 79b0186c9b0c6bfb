//! The controller and the node side together.

use hostel_api::conditions;
use hostel_api::hosted_cluster::HostedCluster;
use hostel_api::names::fnv32;
use hostel_api::tuned::{NAMESPACE, Profile, Tuned};
use hostel_api::tuning_status::{
    STARTUP_TAINT, TUNING_APPLIED, TUNING_CONSISTENT, TUNING_SERVED, VALID_TUNING_CONFIG,
};
use hostel_testkit::eventually;
use k8s_openapi::api::core::v1::{Node, Pod};
use k8s_openapi::api::node::v1::RuntimeClass;
use kube::ResourceExt;
use serde_json::json;

use crate::world::{World, performance, tuned};

const HUGE_PAGES: &str =
    "[main]\ninclude=openshift-node\n[bootloader]\ncmdline_pages=hugepagesz=2M hugepages=50\n";

fn for_pool(text: &str) -> [String; 1] {
    [tuned("all", text, 20, json!([]))]
}

fn has_taint(node: &Node, key: &str) -> bool {
    node.spec
        .iter()
        .flat_map(|spec| spec.taints.iter().flatten())
        .any(|taint| taint.key == key)
}

#[tokio::test]
async fn arguments_come_before_any_node_and_are_repaired_kept_and_pruned() {
    let mut world = World::new("first").await;
    assert!(
        world
            .tune(&for_pool(HUGE_PAGES), None)
            .await
            .unwrap()
            .bootable
    );
    let generated = world.generated().await;
    let config = &generated["nto-mc-first"];
    assert_eq!(config["metadata"]["name"], "50-nto-first");
    assert_eq!(
        config["spec"]["kernelArguments"],
        json!(["hugepagesz=2M", "hugepages=50"])
    );
    eventually("the cluster to be marked as served", || async {
        let cluster: HostedCluster = world.management.get("clusters", "c").await.unwrap()?;
        conditions::is_true(&cluster.status?.conditions, TUNING_SERVED).then_some(())
    })
    .await;
    let copy = format!("all-{}", fnv32("first"));
    let hosted = eventually("the Tuned", || async {
        world.guest.get::<Tuned>(NAMESPACE, &copy).await.unwrap()
    })
    .await;
    assert_eq!(
        hosted.labels()["hypershift.openshift.io/nodePoolName"],
        "first"
    );

    let map = world.config_map("nto-mc-first").await.unwrap();
    world
        .management
        .patch(&map, json!({"data": {"config": "edited"}}))
        .await
        .unwrap();
    world.verdict().await;
    assert_eq!(world.generated().await, generated);
    for name in ["nto-mc-first", "hostel-tuning-first"] {
        world
            .management
            .delete(&world.config_map(name).await.unwrap())
            .await
            .unwrap();
        world.verdict().await;
        assert_eq!(world.generated().await, generated);
    }

    // None of a restart, a sysctl and a mistake writes the generated configuration again.
    world.restart_controller().await;
    world
        .tune(
            &for_pool(&format!("{HUGE_PAGES}[sysctl]\nvm.swappiness=1")),
            None,
        )
        .await;
    world.tune(&for_pool("[main]\ninclude=nope"), None).await;
    world
        .condition(
            VALID_TUNING_CONFIG,
            "ValidationFailed",
            "profile \"all\", line 2",
        )
        .await;
    let writes: Vec<_> = world
        .writes
        .take()
        .into_iter()
        .filter(|write| write.contains("first"))
        .collect();
    assert!(
        writes.len() == 2
            && writes
                .iter()
                .all(|write| write.contains("hostel-tuning-first")),
        "{writes:?}"
    );
    let node = world.add_node("a").await;
    assert!(
        world.assigned(&node, "all").await.spec.profile[0]
            .data
            .contains("vm.swappiness=1")
    );

    assert_eq!(world.tune(&[], None).await, None);
    assert!(world.generated().await.is_empty());
    world.assigned(&node, "openshift-node").await;
    eventually("the Tuned to go", || async {
        world
            .guest
            .get::<Tuned>(NAMESPACE, &copy)
            .await
            .unwrap()
            .is_none()
            .then_some(())
    })
    .await;
}

#[tokio::test]
async fn a_node_takes_workloads_once_it_has_reported_and_may_report_only_on_itself() {
    let world = World::new("taint").await;
    world
        .tune(
            &for_pool("[sysctl]\nvm.swappiness=1\n[disk]\nreadahead=1"),
            None,
        )
        .await;
    let (loud, silent) = (world.add_node("loud").await, world.add_node("silent").await);
    world.start_agent(&loud, 2, &[]);
    let opened = eventually("the taint to go", || async {
        Some(world.node(&loud).await).filter(|node| !has_taint(node, STARTUP_TAINT))
    })
    .await;
    assert!(has_taint(&opened, "theirs"));
    let settings = world.assigned(&loud, "all").await.status.unwrap().settings;
    let states: Vec<_> = settings
        .iter()
        .map(|setting| format!("{} {:?}", setting.name, setting.state))
        .collect();
    assert_eq!(states, ["vm.swappiness Applied", "readahead Refused"]);
    world
        .condition(TUNING_APPLIED, "WaitingForNodes", &silent)
        .await;
    assert!(has_taint(&world.node(&silent).await, STARTUP_TAINT));

    let (other, node) = (world.assigned(&silent, "all").await, world.as_node(&loud));
    eventually("the policy to be in force", || async {
        let forged = node
            .patch_subresource(
                &other,
                "status",
                json!({"status": {"tunedProfile": "forged"}}),
            )
            .await;
        forged
            .err()
            .filter(|error| error.message.contains("only in its own Profile"))
    })
    .await;
    let own = world.assigned(&loud, "all").await;
    assert_eq!(
        node.patch(&own, json!({"spec": {"config": {"tunedProfile": "x"}}}))
            .await
            .unwrap_err()
            .code,
        Some(403)
    );

    world.start_agent(&silent, 2, &[]);
    world
        .condition(
            TUNING_APPLIED,
            "SettingsRefused",
            "disk readahead was refused",
        )
        .await;
    world.guest.delete(&opened).await.unwrap();
    eventually("the Profile to go", || async {
        world
            .guest
            .get::<Profile>(NAMESPACE, &loud)
            .await
            .unwrap()
            .is_none()
            .then_some(())
    })
    .await;
}

#[tokio::test]
async fn nodes_that_disagree_are_named_and_roll_nothing() {
    let world = World::new("mixed").await;
    for (suffix, cpus) in [("small", 2), ("large", 4)] {
        world.start_agent(&world.add_node(suffix).await, cpus, &[]);
    }
    world
        .tune(
            &for_pool("[bootloader]\ncmdline=isolcpus=${f:cpulist_invert:0}"),
            None,
        )
        .await;
    let conflict = world
        .condition(
            TUNING_CONSISTENT,
            "NodesDisagree",
            "node mixed-small (profile all): `isolcpus=1`",
        )
        .await;
    assert!(
        conflict.status == "False"
            && conflict
                .message
                .contains("node mixed-large (profile all): `isolcpus=1,2,3`")
    );
    assert!(world.generated().await.is_empty());

    world
        .tune(
            &for_pool("[bootloader]\ncmdline=isolcpus=${f:cpulist_online:1}"),
            None,
        )
        .await;
    world
        .condition(TUNING_CONSISTENT, "AsExpected", "isolcpus=1")
        .await;
    assert_eq!(
        world.generated().await["nto-mc-mixed"]["spec"]["kernelArguments"],
        json!(["isolcpus=1"])
    );
    world
        .condition(TUNING_APPLIED, "AwaitingReboot", "mixed-large, mixed-small")
        .await;
}

#[tokio::test]
async fn a_label_match_on_one_node_of_two_tunes_that_node_and_rolls_nothing() {
    let world = World::new("label").await;
    let (plain, chosen) = (
        world.add_node("plain").await,
        world.add_node("chosen").await,
    );
    world
        .guest
        .patch(
            &world.node(&chosen).await,
            json!({"metadata": {"labels": {"pages": "yes"}}}),
        )
        .await
        .unwrap();
    world
        .tune(
            &[tuned("pages", HUGE_PAGES, 20, json!([{"label": "pages"}]))],
            None,
        )
        .await;
    let conflict = world
        .condition(
            TUNING_CONSISTENT,
            "LabelMatchedKernelArguments",
            "node label-chosen (profile pages, chosen by label)",
        )
        .await;
    assert!(
        conflict.status == "False"
            && conflict
                .message
                .contains("node label-plain (profile openshift-node)")
    );
    world.assigned(&chosen, "pages").await;
    world.assigned(&plain, "openshift-node").await;
    assert!(world.generated().await.is_empty());

    let with_pod =
        json!([{"label": "pages", "match": [{"label": "app", "value": "db", "type": "pod"}]}]);
    world
        .tune(
            &[tuned("db", "[sysctl]\nvm.swappiness=1", 20, with_pod)],
            None,
        )
        .await;
    world.condition(TUNING_CONSISTENT, "AsExpected", "").await;
    world.assigned(&chosen, "openshift-node").await;
    world
        .guest_server
        .apply_yaml(
            "default",
            "{apiVersion: v1, kind: ServiceAccount, metadata: {name: default}}",
        )
        .await;
    let pod = json!({"metadata": {"name": "db", "namespace": "default", "labels": {"app": "db"}},
        "spec": {"nodeName": chosen, "terminationGracePeriodSeconds": 0, "containers": [{"name": "c", "image": "i"}]}});
    let pod: Pod = world
        .guest
        .create(&serde_json::from_value(pod).unwrap())
        .await
        .unwrap();
    world.assigned(&chosen, "db").await;
    world.guest.delete(&pod).await.unwrap();
    world.assigned(&chosen, "openshift-node").await;
}

#[tokio::test]
async fn a_performance_profile_arrives_whole_and_its_runtime_class_finds_its_nodes() {
    let world = World::new("perf").await;
    let profile = |isolated: &str| {
        Some(performance(
            json!({"cpu": {"reserved": "0", "isolated": isolated}}),
        ))
    };
    let verdict = world.tune(&[], profile("1")).await.unwrap();
    assert_eq!(
        verdict.generated.keys().collect::<Vec<_>>(),
        [
            "kubeletconfig-pp-perf",
            "machineconfig-pp-perf",
            "nto-mc-perf"
        ]
    );
    let generated = world.generated().await;
    assert_eq!(
        generated["kubeletconfig-pp-perf"]["spec"]["kubeletConfig"]["reservedSystemCPUs"],
        "0"
    );

    let node = world.add_node("a").await;
    world
        .condition(
            "performance.operator.openshift.io/Progressing",
            "RollingOut",
            "",
        )
        .await;
    let arguments: Vec<String> =
        serde_json::from_value(generated["nto-mc-perf"]["spec"]["kernelArguments"].clone())
            .unwrap();
    world.start_agent(&node, 2, &arguments);
    assert_eq!(
        world
            .condition(
                "performance.operator.openshift.io/Available",
                "AsExpected",
                ""
            )
            .await
            .status,
        "True"
    );
    let class = || async {
        world
            .guest
            .get::<RuntimeClass>("", "performance-fast")
            .await
            .unwrap()
    };
    let selector = eventually("the RuntimeClass", class)
        .await
        .scheduling
        .unwrap()
        .node_selector
        .unwrap();
    let is_selected = async || {
        let labels = world.node(&node).await.labels().clone();
        selector
            .iter()
            .all(|(key, value)| labels.get(key) == Some(value))
    };
    eventually("the node to be selected", || async {
        is_selected().await.then_some(())
    })
    .await;

    world.tune(&[], profile("0-1")).await;
    world
        .condition(
            "performance.operator.openshift.io/Degraded",
            "ValidationFailed",
            "overlap",
        )
        .await;
    assert_eq!(world.generated().await, generated);
    world.tune(&[], None).await;
    eventually("the RuntimeClass and the label to go", || async {
        (class().await.is_none() && !is_selected().await).then_some(())
    })
    .await;
}

#[tokio::test]
async fn a_tuned_made_in_the_hosted_cluster_is_kept_and_told_that_it_has_no_effect() {
    let world = World::new("stray").await;
    world
        .guest_server
        .apply_yaml(NAMESPACE, &tuned("stray", HUGE_PAGES, 1, json!([])))
        .await;
    let node = world.add_node("a").await;
    let status = eventually("its status", || async {
        world
            .guest
            .get::<Tuned>(NAMESPACE, "stray")
            .await
            .unwrap()?
            .status
    })
    .await;
    assert!(
        status.conditions[0].status == "False"
            && status.conditions[0].message.contains("spec.tuningConfig")
    );
    world.assigned(&node, "openshift-node").await;
}
