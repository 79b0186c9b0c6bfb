//! Node groups, with the same steps on every platform.

use hostel_api::numa::{NodeResourceTopology, NumaOperator, OPERATOR_NAME, Topology};
use hostel_numa::exporter::POOL_LABEL;
use hostel_reconcile::{Connection, Filter};
use hostel_testkit::eventually;
use k8s_openapi::api::{
    apps::v1::DaemonSet,
    core::v1::{ConfigMap, Node},
};
use kube::ResourceExt;
use serde_json::{Value, json};

use crate::world::{NAMESPACE, Platform, World, kubernetes, run_inside};

const INVALID: &str = "ValidationErrorUnderNodeGroups";
const UPDATING: &str = "DaemonSetIsUpdating";

impl World {
    async fn ask(&self, spec: Value) {
        self.ask_annotated(json!({}), spec).await;
    }

    async fn ask_annotated(&self, annotations: Value, spec: Value) {
        let operator =
            json!({"metadata": {"name": OPERATOR_NAME, "annotations": annotations}, "spec": spec});
        self.apply(
            "nodetopology.openshift.io/v1",
            "NUMAResourcesOperator",
            operator,
        )
        .await;
    }

    async fn operator(&self, kind: &str, reason: &str, words: &str) -> Value {
        self.reaches::<NumaOperator>(OPERATOR_NAME, kind, reason, words)
            .await
    }

    async fn pods(&self, pool: &str, desired: u32, ready: u32, updated: u32) {
        let status = json!({"desiredNumberScheduled": desired, "numberReady": ready, "updatedNumberScheduled": updated});
        self.report::<DaemonSet>(&named(pool), status).await;
    }

    /// Their names and generations.
    async fn exporters(&self) -> Vec<(String, Option<i64>)> {
        let all = self
            .admin
            .list::<DaemonSet>(Filter::default())
            .await
            .unwrap();
        all.iter()
            .map(|it| (it.name_any(), it.metadata.generation))
            .collect()
    }

    async fn template(&self, pool: &str) -> Value {
        json!(self.get::<DaemonSet>(NAMESPACE, &named(pool)).await)["spec"]["template"].take()
    }

    async fn config(&self, pool: &str) -> Option<Value> {
        let data = self.get::<ConfigMap>(NAMESPACE, &named(pool)).await?.data?;
        serde_saphyr::from_str(&data["config.yaml"]).ok()
    }

    async fn clear(&self) {
        self.ask(json!({"nodeGroups": []})).await;
        self.operator("Available", "Available", "").await;
        assert_eq!(self.exporters().await, []);
        self.remove::<NumaOperator>(OPERATOR_NAME).await;
    }
}

fn named(pool: &str) -> String {
    format!("{OPERATOR_NAME}-{pool}")
}

fn condition<'a>(status: &'a Value, kind: &str) -> &'a Value {
    let conditions = status["conditions"].as_array().unwrap();
    conditions.iter().find(|it| it["type"] == kind).unwrap()
}

/// A second group beside one for pool `a`, and what is wrong with it.
fn invalid_groups(platform: Platform, a: &str, b: &str) -> Vec<(Value, &'static str)> {
    let selector = |selector: Value| json!({"machineConfigPoolSelector": selector});
    let nine: serde_json::Map<_, _> = (0..9).map(|n| (format!("k{n}"), json!(""))).collect();
    let mut rows = vec![
        (json!({}), "names no pool; set poolName"),
        (
            json!({"poolName": b, "machineConfigPoolSelector": {}}),
            "has both",
        ),
        (json!({"poolName": ""}), "has an empty poolName"),
        (json!({"poolName": a}), "as group 0 does"),
        (
            json!({"poolName": b, "annotations": nine}),
            "has 9 annotations",
        ),
        (json!({"poolName": "mistyped"}), "names pool \"mistyped\""),
        (
            json!({"poolName": "$(not a) name"}),
            "names pool \"$(not a) name\"",
        ),
        (
            json!({"poolName": b, "config": {"infoRefreshPeriod": "soon"}}),
            "config.infoRefreshPeriod",
        ),
        (
            json!({"poolName": b, "annotations": {"hostel.dev/topology-manager-scope": "node"}}),
            "choose one of container, pod",
        ),
    ];
    rows.extend(match platform {
        Platform::OpenShift => vec![
            (
                selector(json!({"matchLabels": {"pool": a}})),
                "as group 0 does",
            ),
            (
                selector(json!({"matchLabels": {"pool": "none"}})),
                "selects no MachineConfigPool",
            ),
            (
                selector(json!({"matchExpressions": [{"key": "pool", "operator": "Near"}]})),
                "malformed",
            ),
        ],
        _ => vec![(
            selector(json!({"matchLabels": {"pool": b}})),
            "has no MachineConfigPools; use poolName",
        )],
    });
    rows
}

#[tokio::test]
async fn groups_are_served_alike_on_every_platform() {
    let Some((world, _turn)) = World::take().await else {
        return;
    };
    for platform in [
        Platform::Hostel,
        Platform::HyperShift,
        Platform::OpenShift,
        Platform::Kubernetes,
    ] {
        eprintln!("--- {platform:?}");
        let _operator = world.run(platform).await;
        let [a, b] = ["a", "b"].map(|pool| format!("{platform:?}-{pool}").to_lowercase());
        deploys(&world, platform, &a, &b).await;
        refuses(&world, platform, &a, &b).await;
        follows_changes(&world, platform, &a, &b).await;
        world.clear().await;
    }
}

async fn deploys(world: &World, platform: Platform, a: &str, b: &str) {
    let node_labels = world.add_pool(platform, a).await;
    let config =
        json!({"infoRefreshMode": "Events", "tolerations": [{"key": "k", "operator": "Exists"}]});
    let groups = json!([{"poolName": a}, {"poolName": b, "config": config}]);
    world
        .ask(json!({"nodeGroups": groups, "podExcludes": [{"namespace": "ci-*", "name": "*"}]}))
        .await;
    world
        .operator(
            "Degraded",
            INVALID,
            &format!("spec.nodeGroups[1] names pool \"{b}\""),
        )
        .await;
    world.add_pool(platform, b).await;
    world.operator("Progressing", UPDATING, &named(a)).await;

    world.pods(a, 2, 2, 2).await;
    world.pods(b, 2, 2, 1).await;
    let status = world
        .operator(
            "Progressing",
            UPDATING,
            &format!("{} has 1 of 2 pods", named(b)),
        )
        .await;
    let defaults = json!({
        "podsFingerprinting": "EnabledExclusiveResources", "infoRefreshMode": "Periodic",
        "infoRefreshPeriod": "10s", "infoRefreshPause": "Disabled",
    });
    let daemon_set = json!({"namespace": NAMESPACE, "name": named(a)});
    assert_eq!(
        status["nodeGroups"],
        json!([{"selector": a, "daemonsets": daemon_set, "config": defaults}])
    );
    assert_eq!(status["daemonsets"], json!([daemon_set]));

    // The pool goes down to no nodes.
    world.remove::<Node>(b).await;
    world.pods(b, 0, 0, 0).await;
    let status = world.operator("Available", "Available", b).await;
    assert_eq!(
        status["nodeGroups"][1]["config"]["tolerations"],
        config["tolerations"]
    );
    assert_eq!(status["relatedObjects"][2]["name"], named(a));
    let (pools, paused) = (
        &status["machineconfigpools"][0],
        &condition(&status, "MachineConfigPoolPaused")["status"],
    );
    match platform {
        Platform::OpenShift => assert_eq!(
            json!([pools, paused]),
            json!([{"name": a, "config": defaults}, "False"])
        ),
        _ => assert_eq!(json!([pools, paused]), json!([null, "Unknown"])),
    }
    assert_eq!(world.template(a).await["spec"]["nodeSelector"], node_labels);
    assert_eq!(
        world.template(b).await["spec"]["tolerations"],
        config["tolerations"]
    );
    let file = world.config(a).await.unwrap();
    assert_eq!(
        file["podExclude"],
        json!([{"namespacePattern": "ci-*", "namePattern": "*"}])
    );
    assert_eq!(
        file["kubelet"],
        json!({"topologyManagerPolicy": "none", "topologyManagerScope": "container"})
    );
}

async fn refuses(world: &World, platform: Platform, a: &str, b: &str) {
    let running = world.exporters().await;
    for (group, problem) in invalid_groups(platform, a, b) {
        world
            .ask(json!({"nodeGroups": [{"poolName": a}, group], "logLevel": "Debug"}))
            .await;
        let status = world.operator("Degraded", INVALID, problem).await;
        let message = condition(&status, "Degraded")["message"].as_str().unwrap();
        assert!(message.starts_with("spec.nodeGroups[1] "), "{message}");
        assert_eq!(condition(&status, "Available")["status"], "False");
        assert_eq!(world.exporters().await, running);
    }
    world
        .ask(json!({"nodeGroups": [{"poolName": a}], "imageSpec": "other"}))
        .await;
    world
        .operator("Degraded", "CustomUserImage", "remove it")
        .await;

    let untakeable =
        json!({"poolName": b, "config": {"tolerations": [{"key": "k", "effect": "Never"}]}});
    let excludes = json!([{"namespace": "ci-*", "name": "*"}]);
    world
        .ask(json!({"nodeGroups": [{"poolName": a}, untakeable], "podExcludes": excludes}))
        .await;
    world
        .operator(
            "Degraded",
            INVALID,
            "spec.nodeGroups[1] gives pods that Kubernetes refuses",
        )
        .await;
    assert_eq!(world.exporters().await, running);
}

async fn follows_changes(world: &World, platform: Platform, a: &str, b: &str) {
    for pool in [a, b] {
        let mut report = NodeResourceTopology::new(pool, Topology::default());
        report
            .labels_mut()
            .insert(POOL_LABEL.to_owned(), pool.to_owned());
        report
            .labels_mut()
            .insert(hostel_api::keys::MANAGED_BY.to_owned(), "numa".to_owned());
        world.admin.create(&report).await.unwrap();
    }
    let only_a =
        |annotations: Value| json!({"nodeGroups": [{"poolName": a, "annotations": annotations}]});
    world.ask(only_a(json!({"example.com/other": ""}))).await;
    let status = world.operator("Progressing", UPDATING, &named(a)).await;
    let unsupported = condition(&status, "UnsupportedFields")["message"]
        .as_str()
        .unwrap();
    assert!(
        unsupported.contains("annotations[example.com/other]"),
        "{unsupported}"
    );
    eventually("the other pool's report to go", || async {
        world
            .get::<NodeResourceTopology>("", b)
            .await
            .is_none()
            .then_some(())
    })
    .await;
    assert!(world.get::<NodeResourceTopology>("", a).await.is_some());
    assert_eq!(
        (world.exporters().await.len(), world.config(b).await),
        (1, None)
    );

    let before = world.template(a).await["metadata"]["annotations"].take();
    let annotations = world
        .configure_kubelets(platform, a, "single-numa-node")
        .await;
    if annotations != json!({}) {
        world.ask(only_a(annotations)).await;
    }
    eventually("the pods to follow the kubelets' policy", || async {
        (world.template(a).await["metadata"]["annotations"] != before).then_some(())
    })
    .await;
    assert_eq!(
        world.config(a).await.unwrap()["kubelet"]["topologyManagerPolicy"],
        "single-numa-node"
    );
}

#[tokio::test]
async fn a_selector_takes_machine_config_pools() {
    let Some((world, _turn)) = World::take().await else {
        return;
    };
    let _operator = world.run(Platform::OpenShift).await;
    let role = json!({"key": "role", "operator": "In", "values": ["worker"]});
    world
        .machine_config_pool(
            "worker",
            json!({"nodeSelector": {"matchExpressions": [role]}, "paused": true}),
        )
        .await;
    world.add_pool(Platform::OpenShift, "fast").await;
    let both = json!({"matchExpressions": [{"key": "pool", "operator": "In", "values": ["worker", "fast"]}]});
    let spec = json!({"nodeGroups": [{"machineConfigPoolSelector": both}]});
    world.ask(spec.clone()).await;
    let status = world
        .operator(
            "Degraded",
            INVALID,
            "spec.nodeGroups[0] selects several pools",
        )
        .await;
    assert_eq!(world.exporters().await.len(), 2);
    assert_eq!(
        condition(&status, "MachineConfigPoolPaused")["message"],
        "these pools are paused: worker"
    );
    let affinity = &world.template("worker").await["spec"]["affinity"]["nodeAffinity"];
    let terms = &affinity["requiredDuringSchedulingIgnoredDuringExecution"]["nodeSelectorTerms"][0]
        ["matchExpressions"];
    assert_eq!(
        json!([terms[0], terms[1]]),
        json!([role, {"key": "node-role.kubernetes.io/fast", "operator": "NotIn", "values": [""]}])
    );

    world
        .ask_annotated(
            json!({"config.node.openshift-kni.io/multiple-pools-per-tree": "enabled"}),
            spec,
        )
        .await;
    world.operator("Progressing", UPDATING, "").await;
    world.clear().await;
}

#[tokio::test]
async fn nothing_is_written_while_settled_or_paused() {
    let Some((world, _turn)) = World::take().await else {
        return;
    };
    let first = world.run(Platform::Kubernetes).await;
    let group = json!({"poolName": "Not_Yet", "annotations": {"hostel.dev/may-be-empty": "true"}, "config": {"infoRefreshPause": "Enabled"}});
    let spec = json!({"nodeGroups": [group], "logLevel": "Debug"});
    world.ask(spec.clone()).await;
    world.operator("Progressing", UPDATING, "").await;
    let name = world.exporters().await.remove(0).0;
    let pool = name.strip_prefix(&named("")).unwrap();
    insta::assert_json_snapshot!("exporter_pod", world.template(pool).await);
    drop(first);

    let (client, writes) = world.server.counting_client();
    let _second = run_inside(Connection::new(client), kubernetes());
    world.pods(pool, 1, 1, 1).await;
    world.operator("Available", "Available", "").await;
    let status = format!(
        "PATCH /apis/nodetopology.openshift.io/v1/numaresourcesoperators/{OPERATOR_NAME}/status"
    );
    assert!(writes.take().iter().all(|write| *write == status));

    // Were this served, the exporter would be removed and made anew.
    let running = world.get::<DaemonSet>(NAMESPACE, &name).await;
    let pause = json!({"config.numa-operator.openshift.io/pause-reconciliation": "enabled"});
    world.ask_annotated(pause, json!({"nodeGroups": []})).await;
    // Only the older version of upstream's definition takes another name. Its turn comes after the pause's.
    world
        .apply(
            "nodetopology.openshift.io/v1alpha1",
            "NUMAResourcesOperator",
            json!({"metadata": {"name": "second"}, "spec": {}}),
        )
        .await;
    eventually("the second to be looked at", || async {
        (writes.count() > 0).then_some(())
    })
    .await;
    assert_eq!(world.get::<DaemonSet>(NAMESPACE, &name).await, running);
    assert!(
        writes
            .take()
            .iter()
            .all(|write| write.ends_with("/second/status"))
    );
    world.remove::<NumaOperator>("second").await;

    world.ask(spec).await;
    world.operator("Available", "Available", "").await;
    exporters_write_their_own_report_only(&world).await;
    world.clear().await;
}

async fn exporters_write_their_own_report_only(world: &World) {
    let mut config = world.server.config();
    config.auth_info.impersonate = Some(format!("system:serviceaccount:{NAMESPACE}:rte"));
    let header = "impersonate-extra-authentication.kubernetes.io%2fnode-name";
    config
        .headers
        .push((header.parse().unwrap(), "own".parse().unwrap()));
    let exporter = Connection::from_config(config).unwrap();
    let publish = async |node: &str| {
        exporter
            .apply(&NodeResourceTopology::new(node, Topology::default()), None)
            .await
    };
    eventually("the admission policy to hold", || async {
        world.remove::<NodeResourceTopology>("other").await;
        publish("other")
            .await
            .err()
            .filter(|error| error.message.contains("only on its own node"))
    })
    .await;
    publish("own").await.unwrap();
    assert_eq!(
        exporter
            .list::<Node>(Filter::default())
            .await
            .unwrap_err()
            .code,
        Some(403)
    );
}
