//! Pods that care about other pods, zones and volumes. `autoscaler::tests::differential` holds the verdicts to the real scheduler.

use std::sync::Arc;

use hostel_api::node_model::ZONE;
use hostel_reconcile::ObjectKey;

use super::*;
use crate::packing::node::HOSTNAME;

fn app(name: &str, count: u32, cpus: u32, mut spec: Value) -> PodGroup {
    spec["containers"] = json!([container(json!({"cpu": cpus.to_string()}))]);
    let pod = json!({"metadata": {"labels": {"app": name}}, "spec": spec});
    let pod = PodShape::of_pod(&serde_json::from_value(pod).unwrap(), &Context::default()).unwrap();
    PodGroup { pod, count }
}

fn term(kind: &str, key: &str, app: &str) -> Value {
    let term = json!({"topologyKey": key, "labelSelector": {"matchLabels": {"app": app}}});
    json!({"affinity": {kind: {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}})
}

fn spread(keys: &[&str], app: &str) -> Value {
    let over = |key| json!({"topologyKey": key, "maxSkew": 1, "whenUnsatisfiable": "DoNotSchedule", "labelSelector": {"matchLabels": {"app": app}}});
    json!({"topologySpreadConstraints": Vec::from_iter(keys.iter().map(over))})
}

/// Types of 4 and of 16 CPUs, in zones `a` and `b`.
fn offers() -> Vec<NodeShape> {
    let in_zone = |zone: &'static str| {
        [("4", "m5.xlarge"), ("16", "m5.4xlarge")].map(|(cpus, name)| {
            let mut node = node(name).renamed(&format!("{zone}{cpus}"));
            node.labels.insert(ZONE.to_owned(), zone.to_owned());
            node
        })
    };
    [in_zone("a"), in_zone("b")].concat()
}

fn bought(groups: &[PodGroup], around: &[NodeShape]) -> String {
    match pack_within(groups, &offers(), around, u32::MAX) {
        Ok(packing) => format!("{:?}", packing.nodes).replace('"', ""),
        Err(unfit) => unfit.reasons[0].1.to_string(),
    }
}

#[test]
fn a_workload_gets_the_nodes_and_zones_that_its_terms_need() {
    let (together, apart) = ("podAffinity", "podAntiAffinity");
    let mut database = offers()[2].clone();
    database.place(
        &Arc::new(app("db", 1, 1, term(apart, ZONE, "noisy")).pod),
        1,
    );
    let lines = [
        bought(
            &[
                app("a", 1, 3, term(apart, HOSTNAME, "b")),
                app("b", 1, 1, json!({})),
            ],
            &[],
        ),
        bought(&[app("a", 2, 1, term(apart, ZONE, "a"))], &[]),
        bought(&[app("a", 3, 1, term(apart, ZONE, "a"))], &[]),
        bought(&[app("a", 4, 2, spread(&[ZONE], "a"))], &[]),
        bought(&[app("a", 6, 2, spread(&[ZONE, HOSTNAME], "a"))], &[]),
        bought(&[app("a", 3, 2, term(together, HOSTNAME, "a"))], &[]),
        bought(
            &[
                app("a", 1, 3, json!({})),
                app("b", 1, 2, term(together, HOSTNAME, "a")),
            ],
            &[],
        ),
        bought(
            &[app("a", 1, 1, term(together, ZONE, "db"))],
            &[database.clone()],
        ),
        bought(&[app("a", 1, 1, term(together, ZONE, "db"))], &[]),
        bought(
            &[app("noisy", 1, 1, json!({"nodeSelector": {ZONE: "b"}}))],
            &[database],
        ),
    ];
    insta::assert_snapshot!(lines.join("\n"), @r"
    {a4: 2}
    {a4: 1, b4: 1}
    breaks an anti-affinity on topology.kubernetes.io/zone
    {a4: 1, b4: 1}
    {a4: 2, b4: 2}
    {a16: 1}
    {a16: 1}
    {b4: 1}
    breaks the pod's affinity on topology.kubernetes.io/zone
    lacks the label topology.kubernetes.io/zone=b
    ");
}

#[test]
fn a_claim_ties_a_pod_to_its_volume_or_says_why_no_node_would_help() {
    let in_b = json!([{"matchLabelExpressions": [{"key": "topology.ebs.csi.aws.com/zone", "values": ["b"]}]}]);
    let class = |provisioner, mode| json!({"provisioner": provisioner, "volumeBindingMode": mode, "allowedTopologies": in_b});
    for (claim, class, expected) in [
        (
            json!({"volumeName": "v"}),
            class("ebs", "Immediate"),
            "{b4: 1}",
        ),
        (
            json!({"storageClassName": "c"}),
            class("ebs", "WaitForFirstConsumer"),
            "{b4: 1}",
        ),
        (
            json!({"storageClassName": "c"}),
            class("ebs", "Immediate"),
            "its claim data is not bound",
        ),
        (
            json!({"storageClassName": "c"}),
            class("kubernetes.io/no-provisioner", "WaitForFirstConsumer"),
            "made by hand",
        ),
        (
            json!({"volumeName": "v", "accessModes": ["ReadWriteOncePod"]}),
            class("ebs", "Immediate"),
            "another pod has",
        ),
    ] {
        let key = ObjectKey::new("ns", "data");
        let context = Context {
            claims: [(
                key.clone(),
                serde_json::from_value(json!({"spec": claim})).unwrap(),
            )]
            .into(),
            claims_in_use: [key].into(),
            volumes: [(
                "v".to_owned(),
                serde_json::from_value(json!({"metadata": {"labels": {ZONE: "b__c"}}})).unwrap(),
            )]
            .into(),
            classes: [("c".to_owned(), serde_json::from_value(class).unwrap())].into(),
            ..Context::default()
        };
        let volumes = json!([{"name": "d", "persistentVolumeClaim": {"claimName": "data"}}]);
        let pod = json!({"metadata": {"namespace": "ns", "name": "p"}, "spec": {"containers": [], "volumes": volumes}});
        let pod = PodShape::of_pod(&serde_json::from_value(pod).unwrap(), &context).unwrap();
        let outcome = pod
            .unfollowed
            .clone()
            .unwrap_or_else(|| bought(&[PodGroup { pod, count: 1 }], &[]));
        assert!(outcome.contains(expected), "{outcome}");
    }
}

#[test]
fn a_node_takes_no_more_volumes_than_its_driver_can_attach() {
    let mut group = group(9, 100, 0, 0);
    group.pod.attachments.set("ebs", 2);
    let mut node = node("m5.xlarge");
    node.attachable.insert("ebs".to_owned(), 5);
    assert_eq!(
        pack(std::slice::from_ref(&group), &[node]).unwrap().total(),
        5
    );
}

proptest! {
    #![proptest_config(hostel_testkit::proptest_config(64))]

    #[test]
    fn spread_pods_all_fit_when_their_nodes_are_there_from_the_start(count in 1..60_u32, cpus in 1..9_u32, keys in 0..3_usize) {
        let group = app("a", count, cpus, spread([&[ZONE][..], &[HOSTNAME], &[HOSTNAME, ZONE]][keys], "a"));
        let packing = pack(std::slice::from_ref(&group), &offers()).unwrap();
        let nodes = offers().into_iter().flat_map(|it| vec![it.clone(); packing.nodes.get(&it.name).map_or(0, |count| *count as usize)]);
        let mut nodes = Vec::from_iter(nodes);
        prop_assert_eq!(fill(&mut nodes, &group), count);
        prop_assert!(nodes.iter().all(|it| !it.pods.is_empty()));
    }
}
