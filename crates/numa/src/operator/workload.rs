//! The DaemonSet and ConfigMap of one pool's exporters.

use hostel_api::{
    name_syntax::{is_label_value, is_subdomain},
    names::{digest, shorten},
    numa::{NumaOperatorSpec, OPERATOR_NAME},
};
use k8s_openapi::api::{apps::v1::DaemonSet, core::v1::ConfigMap};
use kube::ResourceExt;
use serde_json::{Value, json};

use super::{
    access::ACCOUNT,
    check::{Settings, topology_manager},
};
use crate::{
    exporter::{Config, POOL_LABEL, PodPattern},
    objects::{CONFIG_KEY, Site, confined, on_real_nodes},
    platform::Pool,
};

const CONFIG_DIRECTORY: &str = "/etc/resource-topology-exporter";
/// The same for every pool, so that no node gets two exporters.
const POD_NAME_LABEL: &str = "resource-topology";
const METRICS_PORT: u16 = 2112;
/// Leaves room for what Kubernetes appends in the names of a DaemonSet's revisions.
const LONGEST_NAME: usize = 200;

pub(super) struct Image {
    pub name: String,
    pub pull_policy: Option<&'static str>,
}

pub(super) struct Workload {
    pub config_map: ConfigMap,
    pub daemon_set: DaemonSet,
}

/// The pool's name, unless that is too long for a label.
pub(super) fn pool_label(pool: &str) -> String {
    if is_label_value(pool) {
        pool.to_owned()
    } else {
        digest(pool.as_bytes(), 16)
    }
}

fn object_name(pool: &str) -> String {
    if is_subdomain(pool) {
        return shorten(OPERATOR_NAME, pool, LONGEST_NAME);
    }
    // A label's value may have capitals and underscores.
    let plain = pool.to_ascii_lowercase().replace(['_', '.'], "-");
    format!("{OPERATOR_NAME}-{plain}-{}", digest(pool.as_bytes(), 8))
}

pub(super) fn workload(
    site: Site,
    spec: &NumaOperatorSpec,
    pool: &Pool,
    settings: &Settings,
    image: &Image,
) -> serde_json::Result<Workload> {
    let (name, pool_label) = (object_name(&pool.name), pool_label(&pool.name));
    let patterns = spec.pod_excludes.iter().map(|pods| PodPattern {
        namespace_pattern: pods.namespace.clone(),
        name_pattern: pods.name.clone(),
    });
    let config = Config {
        kubelet: topology_manager(&spec.node_groups[pool.group], pool),
        pod_exclude: patterns.collect(),
        ..Config::default()
    };
    let (mut config_map, annotations) = site.config_map(&name, &config)?;
    let labels = json!({"name": POD_NAME_LABEL, POOL_LABEL: pool_label});
    let container = container(&pool_label, settings, spec.log_level.as_deref(), image);
    let fields = json!({"spec": {
        "selector": {"matchLabels": labels},
        "updateStrategy": {"type": "RollingUpdate", "rollingUpdate": {"maxUnavailable": "25%"}},
        "template": {
            "metadata": {"labels": labels, "annotations": annotations},
            "spec": pod(&name, pool, settings, container),
        },
    }});
    let mut daemon_set: DaemonSet = site.namespaced(&name, fields)?;
    for labels in [config_map.labels_mut(), daemon_set.labels_mut()] {
        labels.insert(POOL_LABEL.to_owned(), pool_label.clone());
    }
    Ok(Workload {
        config_map,
        daemon_set,
    })
}

fn pod(name: &str, pool: &Pool, settings: &Settings, container: Value) -> Value {
    // Whoever names a tainted pool means its nodes.
    let tolerations = match settings.config.tolerations.as_slice() {
        [] => json!([{"operator": "Exists"}]),
        given => json!(given),
    };
    let terms = pool
        .nodes
        .match_expressions
        .iter()
        .flatten()
        .map(|term| json!(term));
    let apart = json!({
        "topologyKey": "kubernetes.io/hostname",
        "labelSelector": {"matchLabels": {"name": POD_NAME_LABEL}},
    });
    json!({
        "serviceAccountName": ACCOUNT,
        "priorityClassName": "system-node-critical",
        "enableServiceLinks": false,
        "nodeSelector": pool.nodes.match_labels,
        "affinity": {
            "nodeAffinity": on_real_nodes(terms),
            "podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [apart]},
        },
        "tolerations": tolerations,
        "containers": [container],
        "volumes": [
            {"name": "host-sys", "hostPath": {"path": "/sys/devices/system", "type": "Directory"}},
            // The directory, since a kubelet that restarts makes a new socket.
            {"name": "host-podresources", "hostPath": {"path": "/var/lib/kubelet/pod-resources", "type": "Directory"}},
            {"name": "config", "configMap": {"name": name}},
        ],
    })
}

fn container(pool: &str, settings: &Settings, log_level: Option<&str>, image: &Image) -> Value {
    let mut args = vec![
        "numa".to_owned(),
        "exporter".to_owned(),
        "--node-name=$(NODE_NAME)".to_owned(),
        "--pod=$(POD_NAMESPACE)/$(POD_NAME)".to_owned(),
        format!("--pool={pool}"),
        format!("--config={CONFIG_DIRECTORY}/{CONFIG_KEY}"),
        "--sysfs=/host-sys".to_owned(),
        "--podresources-socket=/host-podresources/kubelet.sock".to_owned(),
        format!("--metrics-address=$(POD_IP):{METRICS_PORT}"),
        format!(
            "--pods-fingerprint-method={}",
            settings.fingerprinting.name()
        ),
        format!("--sleep-interval={}s", settings.period.as_secs_f64()),
    ];
    args.extend(settings.on_change.then(|| "--on-change".to_owned()));
    args.extend((!settings.publish).then(|| "--no-publish".to_owned()));

    let from_pod = [
        ("NODE_NAME", "spec.nodeName"),
        ("POD_NAMESPACE", "metadata.namespace"),
        ("POD_NAME", "metadata.name"),
        ("POD_IP", "status.podIP"),
    ];
    let mut env =
        Vec::from(from_pod.map(
            |(name, path)| json!({"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}}),
        ));
    let filter = match log_level {
        Some("Debug") => Some("warn,hostel=debug"),
        Some("Trace") => Some("warn,hostel=trace"),
        Some("TraceAll") => Some("debug,hostel=trace"),
        _ => None,
    };
    env.extend(filter.map(|filter| json!({"name": "HOSTEL_LOG", "value": filter})));

    // Only root, and under SELinux only this type, may open the kubelet's socket.
    let mut security = confined();
    security["runAsUser"] = 0.into();
    security["runAsGroup"] = 0.into();
    security["seLinuxOptions"] = json!({"type": "container_device_plugin_t", "level": "s0"});
    let mounts = [
        ("host-sys", "/host-sys/devices/system"),
        ("host-podresources", "/host-podresources"),
        ("config", CONFIG_DIRECTORY),
    ];
    json!({
        "name": "resource-topology-exporter",
        "image": image.name,
        "imagePullPolicy": image.pull_policy,
        "args": args,
        "env": env,
        "ports": [{"name": "metrics-port", "containerPort": METRICS_PORT}],
        "readinessProbe": {"httpGet": {"path": "/readyz", "port": METRICS_PORT}, "periodSeconds": 5},
        // Any request for CPU would cost the node's Guaranteed pods a whole one.
        "resources": {"requests": {"memory": "20Mi"}},
        "securityContext": security,
        "volumeMounts": mounts.map(|(name, path)| json!({"name": name, "mountPath": path, "readOnly": true})),
    })
}

#[cfg(test)]
mod tests {
    use hostel_testkit::proptest_config;
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(proptest_config(200))]

        #[test]
        fn any_label_value_or_object_name_gives_valid_names(
            pool in "[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?|[a-z]{1,120}[.][a-z]{1,120}"
        ) {
            prop_assert!(is_subdomain(&object_name(&pool)) && object_name(&pool).len() <= LONGEST_NAME);
            prop_assert!(is_label_value(&pool_label(&pool)));
        }
    }
}
