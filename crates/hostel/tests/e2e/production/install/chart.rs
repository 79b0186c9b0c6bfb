//! The Helm chart makes what `hostel install` makes.

use std::{collections::BTreeMap, path::Path};

use hostel_packages::Toolchain;
use serde_json::{Value, json};
use tokio::process::Command;

use super::bench::{Bench, hostel};
use crate::harness::{Ran, run};

const CHART: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../charts/hostel");

/// Helm with `values` on its standard input.
async fn helm(home: &Path, arguments: &str, values: &Value) -> Ran {
    let program = Toolchain::from_env().unwrap().helm().await.unwrap();
    let mut command = Command::new(program);
    command.env_clear().env("HOME", home).current_dir(CHART);
    run(
        command.args(arguments.split_whitespace()),
        &values.to_string(),
    )
    .await
}

fn by_name(yaml: &str) -> BTreeMap<String, Value> {
    let objects: Vec<Value> = serde_saphyr::from_multiple(yaml).unwrap();
    let named = objects.into_iter().filter(|object| !object.is_null());
    named
        .map(|object| {
            (
                format!("{} {}", object["kind"], object["metadata"]["name"]),
                object,
            )
        })
        .collect()
}

#[tokio::test]
async fn the_chart_renders_what_install_renders() {
    let home = tempfile::tempdir().unwrap();
    let mut cases = vec![
        (String::new(), json!({})),
        ("--cluster-selector !test".to_owned(), json!({"clusterSelector": "!test"})),
        ("--shards east".to_owned(), json!({"shards": ["east"]})),
        ("--shards east,7 --cluster-selector tier=gold".to_owned(), json!({"shards": ["east", 7], "clusterSelector": "tier=gold"})),
        ("--node-address 192.0.2.1 --alerts".to_owned(), json!({"nodeAddress": "192.0.2.1", "alerts": true})),
        (
            "--image-pull-policy Always --replicas 3 --env HOSTEL_LOG_FORMAT=text --env NO=no:#{{x}} --env A=$name \
             --ignition-address boot.example:8443 --ignition-service-type ClusterIP \
             --ignition-service-annotation example.com/internal=true --image-mirror mirror.example/k8s \
             --dns-image mirror.example/dns:1 --certificate-lifetime 720h --machine-controllers built-in \
             --service-monitor --dashboard"
                .to_owned(),
            json!({
                "imagePullPolicy": "Always", "replicas": 3, "env": {"HOSTEL_LOG_FORMAT": "text", "NO": "no:#{{x}}", "A": "$name"},
                "ignitionAddress": "boot.example:8443", "ignitionServiceType": "ClusterIP",
                "ignitionServiceAnnotations": {"example.com/internal": true}, "imageMirror": "mirror.example/k8s",
                "dnsImage": "mirror.example/dns:1", "certificateLifetime": "720h", "machineControllers": "built-in",
                "serviceMonitor": true, "dashboard": true,
            }),
        ),
    ];
    for list in [
        "control-plane",
        "nodepool",
        "ignition",
        "machines",
        "tuning",
        "scaler,numa",
    ] {
        let controllers: Vec<_> = list.split(',').collect();
        cases.push((
            format!("--controllers {list}"),
            json!({"controllers": controllers}),
        ));
    }
    if cfg!(feature = "aws") {
        let s3 = "--oidc-storage-provider-s3";
        cases.push((
            format!("{s3}-bucket-name 1234 {s3}-region r {s3}-secret mine {s3}-secret-key file"),
            json!({"oidcStorageProviderS3": {"bucketName": "1234", "region": "r", "secret": "mine", "secretKey": "file"}}),
        ));
    }
    for (flags, mut values) in cases {
        values["image"] = json!("registry.example/hostel:1");
        let render = "install render --outputs resources --namespace platform --image registry.example/hostel:1";
        let arguments = render.split_whitespace().chain(flags.split_whitespace());
        let mut ours = by_name(&run(hostel().args(arguments), "").await.ok());
        // Helm makes the namespace itself.
        ours.remove(r#""Namespace" "platform""#).unwrap();
        let templated = helm(
            home.path(),
            "template any . --namespace platform -f -",
            &values,
        );
        let charts = by_name(&templated.await.ok());
        assert!(
            ours.keys().eq(charts.keys()),
            "{flags}: {:?} and {:?}",
            ours.keys(),
            charts.keys()
        );
        for (name, object) in ours {
            assert_eq!(object, charts[&name], "{name}, with {flags:?}");
        }
    }
    helm(home.path(), "template any .", &json!({}))
        .await
        .failed_with("no published image");
    for (shards, words) in [
        (json!(["East"]), "lower-case"),
        (json!(["a", "a"]), "twice"),
    ] {
        let values = json!({"image": "a", "shards": shards});
        let templated = helm(home.path(), "template any . -f -", &values).await;
        templated.failed_with(words);
    }
    let chart = by_name(&helm(home.path(), "show chart .", &json!({})).await.ok());
    let chart = chart.values().next().unwrap();
    assert_eq!(
        [&chart["version"], &chart["appVersion"]],
        [env!("CARGO_PKG_VERSION"); 2]
    );
}

#[test]
fn the_operator_may_write_its_definitions_and_no_others() {
    let rules = std::fs::read_to_string(Path::new(CHART).join("files/rules.yaml")).unwrap();
    let rules: Value = serde_saphyr::from_str(&rules).unwrap();
    let list = |value: &Value| value.as_array().cloned().unwrap_or_default();
    let grants = list(&rules["operator"]).into_iter();
    let mut writable: Vec<_> = grants
        .flat_map(|grant| list(&grant["rules"]))
        .filter(|rule| rule["resources"][0] == "customresourcedefinitions")
        .flat_map(|rule| list(&rule["resourceNames"]))
        .map(|name| name.as_str().map(str::to_owned))
        .collect();
    let crds = hostel_api::crds::management().into_iter();
    let mut defined: Vec<_> = crds.map(|crd| crd.metadata.name).collect();
    writable.sort();
    defined.sort();
    assert_eq!(writable, defined);
}

pub async fn is_left_to_helm(bench: &Bench) {
    let namespace = bench.server.namespace("helm").await;
    let kubeconfig = bench.server.kubeconfig_path();
    let target = format!(
        "--namespace {namespace} --kubeconfig {}",
        kubeconfig.display()
    );
    let (home, values) = (bench.scratch.path(), json!({"image": "a"}));
    helm(home, &format!("install hostel . -f - {target}"), &values)
        .await
        .ok();
    bench
        .hostel("install --image b")
        .await
        .failed_with("installed by Helm");
    bench
        .hostel("uninstall")
        .await
        .failed_with("installed by Helm");
    helm(home, &format!("uninstall hostel {target}"), &values)
        .await
        .ok();
}
