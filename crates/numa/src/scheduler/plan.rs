//! From a NUMAResourcesScheduler and the cluster's nodes to a configuration and a Deployment. No I/O.

use std::sync::Arc;

use hostel_api::{duration, keys::SIMULATED, name_syntax::is_subdomain, numa::NumaSchedulerSpec};
use k8s_openapi::api::{
    apps::v1::Deployment,
    core::v1::{ConfigMap, Node},
};
use serde_json::{Value, json};

use super::{
    ACCOUNT, LEASE,
    reach::{HOSTNAME, Reach},
};
use crate::{
    objects::{CONFIG_KEY, Site, confined, on_real_nodes},
    progress::Fault,
    singleton::{kubelet_version, label},
};

pub(super) const DEPLOYMENT: &str = "secondary-scheduler";
pub(super) const CONFIG_MAP: &str = "topo-aware-scheduler-config";
/// Beside the configuration, the [`Reach`] that it was made from.
pub(super) const REACH_KEY: &str = "nodes.json";
const PLUGIN: &str = "NodeResourceTopologyMatch";
const CONTROL_PLANE: &str = "node-role.kubernetes.io/control-plane";
const TOLERATED: [&str; 2] = [CONTROL_PLANE, "node-role.kubernetes.io/master"];
const DUMP_DIRECTORY: &str = "/run/pfpstatus";
const MAX_DEFAULT_REPLICAS: usize = 3;
/// From this minor version, the kubelet leaves pods that have ended out of its list.
const LISTS_ACTIVE_PODS: u32 = 34;
const INVALID: &str = "ValidationError";

/// A spec with what it leaves open decided.
pub(super) struct Plan<'a> {
    spec: &'a NumaSchedulerSpec,
    reach: Reach,
    /// Whether some node outside the exporters' pools can take its pods.
    has_other_hosts: bool,
    pub name: &'a str,
    pub replicas: i32,
    pub resync_seconds: u64,
    pub has_dedicated_informer: bool,
}

impl<'a> Plan<'a> {
    pub fn new(
        spec: &'a NumaSchedulerSpec,
        nodes: &[Arc<Node>],
        reach: Reach,
    ) -> Result<Self, Fault> {
        if spec.image_spec.is_empty() || spec.image_spec.contains(char::is_whitespace) {
            let problem = format!(
                "spec.imageSpec must name an image of kube-scheduler with the plug-in {PLUGIN}"
            );
            return Err(Fault::new("InvalidSchedulerImage", problem));
        }
        let name = spec
            .scheduler_name
            .as_deref()
            .filter(|name| !name.is_empty());
        let name = name.unwrap_or("topo-aware-scheduler");
        if name == "default-scheduler" || !is_subdomain(name) {
            let problem =
                "spec.schedulerName must be a lower-case DNS name other than default-scheduler";
            return Err(Fault::new(INVALID, problem));
        }
        let resync = duration::parse(spec.cache_resync_period.as_deref().unwrap_or("5s")).map_err(
            |error| Fault::new(INVALID, format_args!("spec.cacheResyncPeriod: {error}")),
        )?;
        if spec.replicas.is_some_and(i32::is_negative) {
            return Err(Fault::new(INVALID, "spec.replicas must be 0 or more"));
        }

        let real: Vec<&Node> = nodes
            .iter()
            .map(Arc::as_ref)
            .filter(|node| label(*node, SIMULATED).is_none())
            .collect();
        let others = real
            .iter()
            .filter(|node| reach.is_outside(node) && is_open(node))
            .count();
        let hosts = match real
            .iter()
            .filter(|node| label(**node, CONTROL_PLANE).is_some())
            .count()
        {
            0 => others,
            control_plane => control_plane,
        };
        Ok(Self {
            spec,
            reach,
            has_other_hosts: others > 0,
            name,
            replicas: spec
                .replicas
                .unwrap_or(hosts.clamp(1, MAX_DEFAULT_REPLICAS) as i32),
            resync_seconds: resync.as_secs() + u64::from(resync.subsec_nanos() > 0),
            // The scheduler has to count the same pods as the kubelet, or no fingerprint ever matches.
            has_dedicated_informer: match spec.scheduler_informer.as_deref() {
                Some(informer) => informer == "Dedicated",
                None => real
                    .iter()
                    .any(|node| minor_version(node) < Some(LISTS_ACTIVE_PODS)),
            },
        })
    }

    pub fn objects(&self, site: Site) -> serde_json::Result<(ConfigMap, Deployment)> {
        let (mut config_map, annotations) =
            site.config_map(CONFIG_MAP, &self.configuration(site.namespace))?;
        let data = config_map.data.get_or_insert_default();
        data.insert(REACH_KEY.to_owned(), serde_json::to_string(&self.reach)?);
        let labels = json!({"app": DEPLOYMENT});
        let apart = json!({"topologyKey": HOSTNAME, "labelSelector": {"matchLabels": labels}});
        // On a node with pinned CPUs, its request would cost Guaranteed pods a whole one.
        let elsewhere = self.has_other_hosts.then(|| self.reach.outside());
        let mut node_affinity = on_real_nodes(elsewhere.unwrap_or_default());
        node_affinity["preferredDuringSchedulingIgnoredDuringExecution"] = json!([{"weight": 1, "preference": {"matchExpressions": [{"key": CONTROL_PLANE, "operator": "Exists"}]}}]);
        let pod = json!({
            "serviceAccountName": ACCOUNT,
            "priorityClassName": "system-cluster-critical",
            "affinity": {
                "nodeAffinity": node_affinity,
                "podAntiAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 100, "podAffinityTerm": apart}]},
            },
            "tolerations": TOLERATED.map(|key| json!({"key": key, "operator": "Exists", "effect": "NoSchedule"})),
            "containers": [self.container()],
            "volumes": [
                {"name": "config", "configMap": {"name": CONFIG_MAP}},
                {"name": "dump", "emptyDir": {"medium": "Memory", "sizeLimit": "64Mi"}},
            ],
        });
        let fields = json!({"spec": {
            "replicas": self.replicas,
            "selector": {"matchLabels": labels},
            "template": {"metadata": {"labels": labels, "annotations": annotations}, "spec": pod},
        }});
        Ok((config_map, site.namespaced(DEPLOYMENT, fields)?))
    }

    fn configuration(&self, namespace: &str) -> Value {
        let mut scoring = self.spec.scoring_strategy.clone().unwrap_or_default();
        scoring
            .type_
            .get_or_insert_with(|| "LeastAllocated".to_owned());
        let is_aggressive = self.spec.cache_resync_detection.as_deref() == Some("Aggressive");
        let args = json!({
            "scoringStrategy": scoring,
            "cacheResyncPeriodSeconds": self.resync_seconds,
            "cache": {
                "resyncMethod": "Autodetect",
                // Otherwise the plug-in watches for other policies, and spins on a whole CPU once that watch ends.
                "resyncScope": "OnlyResources",
                "foreignPodsDetect": if is_aggressive { "All" } else { "OnlyExclusiveResources" },
                "informerMode": if self.has_dedicated_informer { "Dedicated" } else { "Shared" },
            },
        });
        let mut plugins = vec![json!({"name": PLUGIN, "args": args})];
        let added = |affinity| json!({"name": "NodeAffinity", "args": {"addedAffinity": affinity}});
        plugins.extend(self.reach.affinity().map(added));
        json!({
            "apiVersion": "kubescheduler.config.k8s.io/v1",
            "kind": "KubeSchedulerConfiguration",
            // Even for one replica, since an update runs two for a while.
            "leaderElection": {"leaderElect": true, "resourceNamespace": namespace, "resourceName": LEASE},
            "profiles": [{
                "schedulerName": self.name,
                "plugins": {"multiPoint": {"enabled": [{"name": PLUGIN}]}},
                "pluginConfig": plugins,
            }],
        })
    }

    fn container(&self) -> Value {
        let verbosity = match self.spec.log_level.as_deref() {
            Some("Debug") => 4,
            Some("Trace") => 6,
            Some("TraceAll") => 8,
            _ => 2,
        };
        let dumps = self.spec.cache_resync_debug.as_deref() != Some("Disabled");
        // Nothing wakes a waiting pod when the plug-in's cache catches up. The default is five minutes.
        let retry = "--pod-max-in-unschedulable-pods-duration=15s";
        json!({
            "name": DEPLOYMENT,
            "image": self.spec.image_spec,
            "command": ["kube-scheduler"],
            "args": [format!("--config=/etc/kubernetes/{CONFIG_KEY}"), retry, format!("-v={verbosity}")],
            "env": dumps.then(|| json!([{"name": "PFP_STATUS_DUMP", "value": DUMP_DIRECTORY}])),
            "readinessProbe": {"httpGet": {"scheme": "HTTPS", "port": 10259, "path": "/healthz"}},
            "resources": {"requests": {"cpu": "100m", "memory": "256Mi"}},
            "securityContext": confined(),
            "volumeMounts": [
                {"name": "config", "mountPath": "/etc/kubernetes", "readOnly": true},
                {"name": "dump", "mountPath": DUMP_DIRECTORY},
            ],
        })
    }
}

/// Whether it is free of taints that the scheduler's pods do not tolerate. A cordon is one.
fn is_open(node: &Node) -> bool {
    let mut taints = node
        .spec
        .iter()
        .flat_map(|spec| spec.taints.iter().flatten());
    taints.all(|taint| taint.effect == "PreferNoSchedule" || TOLERATED.contains(&&*taint.key))
}

fn minor_version(node: &Node) -> Option<u32> {
    kubelet_version(node)?.split('.').nth(1)?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn node(role: &str, version: &str) -> Arc<Node> {
        let node = json!({"metadata": {"labels": {role: ""}}, "status": {"nodeInfo": {"kubeletVersion": version}}});
        Arc::new(serde_json::from_value(node).unwrap())
    }

    #[test]
    fn replicas_and_the_informer_follow_the_nodes() {
        let spec = NumaSchedulerSpec {
            image_spec: "image".to_owned(),
            ..NumaSchedulerSpec::default()
        };
        let worker = node("worker", "v1.34.3");
        for (nodes, replicas, dedicated) in [
            (vec![], 1, false),
            (vec![Arc::clone(&worker); 5], 3, false),
            (
                vec![Arc::clone(&worker), node(SIMULATED, "v1.30.0")],
                1,
                false,
            ),
            (
                vec![
                    Arc::clone(&worker),
                    worker,
                    node(CONTROL_PLANE, "v1.33.4+k3s1"),
                ],
                1,
                true,
            ),
        ] {
            let plan = Plan::new(&spec, &nodes, Reach::default()).unwrap();
            assert_eq!(
                (plan.replicas, plan.has_dedicated_informer),
                (replicas, dedicated)
            );
        }
    }
}
