use std::sync::Arc;

use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::Status;
use hostel_fleet::Overview;

/// At generation 2. Each condition is a type, a status, a message, and the generation that it is about.
fn object<K: DeserializeOwned>(
    name: &str,
    mut object: Value,
    conditions: &[(&str, &str, &str, i64)],
) -> Arc<K> {
    let condition = |(kind, status, message, generation): &(&str, &str, &str, i64)| json!({"type": kind, "status": status, "reason": "Some", "message": message, "observedGeneration": generation, "lastTransitionTime": "2026-01-01T00:00:00Z"});
    object["status"]["conditions"] = conditions.iter().map(condition).collect();
    for (field, value) in [
        ("name", json!(name)),
        ("namespace", json!("clusters")),
        ("generation", json!(2)),
    ] {
        object["metadata"][field] = value;
    }
    Arc::new(serde_json::from_value(object).unwrap())
}

fn cluster() -> Value {
    json!({"spec": {"release": {"image": "1.34.3"}, "platform": {"type": "Local"}}})
}

fn pool(cluster: &str) -> Value {
    let mut pool = json!({"spec": {"clusterName": cluster, "replicas": 2, "management": {"upgradeType": "Replace"}}, "status": {"replicas": 1}});
    pool["spec"]
        .as_object_mut()
        .unwrap()
        .extend(self::cluster()["spec"].as_object().unwrap().clone());
    pool
}

fn machine() -> Value {
    json!({
        "metadata": {"annotations": {hostel_api::keys::NODE_POOL: "clusters/workers"}},
        "spec": {"clusterName": "a", "bootstrap": {}, "infrastructureRef": {"apiGroup": "g", "kind": "K", "name": "n"}},
    })
}

#[test]
fn the_tree_says_what_each_object_waits_for() {
    let mut deleted = cluster();
    deleted["metadata"] =
        json!({"deletionTimestamp": "2026-01-01T00:00:00Z", "finalizers": ["example.com/backup"]});
    let clusters = [
        object(
            "a",
            cluster(),
            &[
                ("Available", "True", "", 2),
                (
                    "UnsupportedFields",
                    "True",
                    "spec.channel is not acted on",
                    2,
                ),
            ],
        ),
        object(
            "bad",
            cluster(),
            &[
                ("Available", "False", "", 2),
                ("ValidReleaseImage", "False", "no such version", 2),
            ],
        ),
        object("edited", cluster(), &[("Available", "True", "", 1)]),
        object("going", deleted, &[("Available", "True", "", 2)]),
    ];
    let pools = [
        object("workers", pool("a"), &[("Ready", "True", "", 2)]),
        object("stray", pool("gone"), &[]),
    ];
    let machines = [
        object("one", machine(), &[("Ready", "True", "", 2)]),
        object(
            "two",
            machine(),
            &[("Ready", "Unknown", "no node\u{1b}[2J yet", 2)],
        ),
    ];
    let status = Status {
        overview: Overview::of(&clusters, &pools, &machines),
        unknown_clusters: Vec::new(),
        local: None,
    };
    let expected = "\
cluster clusters/a  Ready  Local
│ warning: spec.channel is not acted on
└─ pool workers  Pending  1/2 nodes
   │ 1 of 2 nodes are ready
   ├─ machine one  Ready
   └─ machine two  Pending
        no node [2J yet

cluster clusters/bad  Blocked  Local
  no such version

cluster clusters/edited  Pending  Local
  waiting for the operator

cluster clusters/going  Deleting  Local
  waiting for finalizers: example.com/backup

pool clusters/stray (its cluster is missing)  Pending  1/2 nodes
  waiting for the operator
";
    assert_eq!(status.to_string(), expected);
    let json = serde_json::to_value(&status).unwrap();
    assert_eq!(
        json["clusters"][0]["pools"][0]["waitingFor"],
        "1 of 2 nodes are ready"
    );
}

#[test]
fn a_large_pool_shows_its_troubled_machines_first() {
    let ready = |index| if index == 29 { "False" } else { "True" };
    let machines: Vec<_> = (0..30)
        .map(|index| {
            object(
                &format!("m{index}"),
                machine(),
                &[("Ready", ready(index), "", 2)],
            )
        })
        .collect();
    let text = Status {
        overview: Overview::of(&[], &[object("workers", pool("a"), &[])], &machines),
        unknown_clusters: Vec::new(),
        local: None,
    }
    .to_string();
    assert!(
        text.contains("m29  Pending") && text.contains("10 more, 10 of them ready"),
        "{text}"
    );
}

#[test]
fn a_released_pool_is_shown_as_warm() {
    let since = "2026-01-01T00:00:00Z";
    let claim = hostel_scaler::Claim::Warm {
        since: since.parse().unwrap(),
    };
    let mut warm = pool("a");
    warm["spec"]["nodeLabels"] = json!(claim.to_labels("spare"));
    let status = Status {
        overview: Overview::of(&[], &[object("spare", warm, &[])], &[]),
        unknown_clusters: Vec::new(),
        local: None,
    };
    assert!(status.to_string().contains(&format!("warm since {since}")));
    assert_eq!(json!(status)["poolsWithoutCluster"][0]["warmSince"], since);
}
