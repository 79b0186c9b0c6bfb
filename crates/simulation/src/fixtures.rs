//! What stays the same throughout a history, and the objects that its user writes.

use std::collections::BTreeMap;
use std::sync::Arc;

use hostel_api::capacity_policy::CapacityPolicy;
use hostel_api::hosted_cluster::HostedCluster;
use hostel_api::keys;
use hostel_api::node_pool::NodePool;
use hostel_nodepool::config::Sources;
use hostel_nodepool::planner::Inputs;
use k8s_openapi::api::core::v1::ConfigMap;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::random::Random;

pub const NAMESPACE: &str = "clusters";
/// The cluster's control plane namespace.
pub const HOME: &str = "clusters-demo";
pub const CLUSTER: &str = "demo";
/// Two Secrets of its control plane.
pub const KEYS: &str = "control-plane-keys";
pub const KUBECONFIG: &str = "demo-admin-kubeconfig";
/// The pool that has `autoScaling`.
pub const AUTOSCALED: &str = "auto";
/// Of one minor version, since a pool refuses to go back to an earlier one.
pub const RELEASES: [&str; 3] = ["1.34.3", "1.34.2", "1.34.1"];
pub const INSTANCE_TYPES: [&str; 3] = ["m5.xlarge", "g4dn.xlarge", "m5.4xlarge"];

#[derive(Clone, Copy, PartialEq)]
pub enum Upgrade {
    Rolling,
    OnDelete,
    InPlace,
}

pub struct Fixtures {
    pub cluster: Arc<HostedCluster>,
    pub policy: CapacityPolicy,
    /// What the scaler's pools are copied from.
    pub template: Arc<NodePool>,
    /// Parsing is the costly part of a reconcile, and is kept as the controller keeps it.
    inputs: BTreeMap<(String, String, Option<String>), Arc<Inputs>>,
}

impl Fixtures {
    pub fn new(random: &mut Random) -> Self {
        Self {
            cluster: parse(json!({
                "metadata": {"namespace": NAMESPACE, "name": "demo", "uid": "cluster"},
                "spec": {
                    "release": {"image": RELEASES[0]},
                    "platform": {"type": "Local"},
                    "infraID": "demo",
                    "autoscaling": {"scaleDown": {
                        "delayAfterAddSeconds": 0, "delayAfterFailureSeconds": 0, "unneededDurationSeconds": 0,
                    }},
                },
                "status": {"kubeconfig": {"name": "admin"}, "ignitionEndpoint": "ignition.invalid:443"},
            })),
            policy: parse(json!({
                "metadata": {"namespace": NAMESPACE, "name": "limits"},
                "spec": {
                    "clusterName": "demo",
                    "template": "template",
                    "instanceTypes": INSTANCE_TYPES,
                    "maxNodes": 2 + random.below(3),
                    "keepWarm": random.pick(&["0s", "5m"]),
                },
            })),
            template: Arc::new(pool("template", Upgrade::Rolling)),
            inputs: BTreeMap::new(),
        }
    }

    pub fn inputs(&mut self, pool: &NodePool, config: Option<Arc<ConfigMap>>) -> Arc<Inputs> {
        let key = (
            pool.metadata.name.clone().unwrap(),
            pool.spec.release.image.clone(),
            config
                .as_ref()
                .and_then(|it| it.metadata.resource_version.clone()),
        );
        let read = || Arc::new(Inputs::read(&self.cluster, pool, &sources(config)));
        self.inputs.entry(key).or_insert_with(read).clone()
    }
}

pub fn sources(config: Option<Arc<ConfigMap>>) -> Sources {
    Sources {
        config_maps: Vec::from_iter(config),
        ..Sources::default()
    }
}

pub fn parse<T: DeserializeOwned>(value: Value) -> T {
    serde_json::from_value(value).unwrap()
}

pub fn pool(name: &str, upgrade: Upgrade) -> NodePool {
    let management = match upgrade {
        Upgrade::Rolling => json!({"upgradeType": "Replace"}),
        Upgrade::OnDelete => json!({"upgradeType": "Replace", "replace": {"strategy": "OnDelete"}}),
        Upgrade::InPlace => json!({"upgradeType": "InPlace"}),
    };
    parse(json!({
        "metadata": {"namespace": NAMESPACE, "name": name},
        "spec": {
            "clusterName": "demo",
            "release": {"image": RELEASES[0]},
            "replicas": 0,
            "management": management,
            "platform": {"type": "Local", "local": {"simulated": true, "instanceType": INSTANCE_TYPES[0]}},
        },
    }))
}

pub fn upgrade_of(pool: &NodePool) -> Upgrade {
    use hostel_api::node_pool::{UpgradeStrategy, UpgradeType};
    let management = &pool.spec.management;
    match (management.upgrade_type, management.strategy()) {
        (UpgradeType::InPlace, _) => Upgrade::InPlace,
        (_, UpgradeStrategy::OnDelete) => Upgrade::OnDelete,
        _ => Upgrade::Rolling,
    }
}

/// A pool's only ConfigMap, which has its name.
pub fn config_map(pool: &str) -> ConfigMap {
    let owner = format!("{NAMESPACE}/{pool}");
    parse(json!({
        "metadata": {"namespace": NAMESPACE, "name": pool, "annotations": {keys::NODE_POOL: owner}},
        "data": {"config": machine_config(0)},
    }))
}

pub fn machine_config(contents: usize) -> String {
    let file = json!({"path": "/etc/motd", "contents": {"source": format!("data:,{contents}")}});
    json!({
        "apiVersion": "machineconfiguration.openshift.io/v1",
        "kind": "MachineConfig",
        "metadata": {"name": "motd"},
        "spec": {"config": {"ignition": {"version": "3.2.0"}, "storage": {"files": [file]}}},
    })
    .to_string()
}
