//! Pools and pods from a seed.

use hostel_api::{keys::NODE_POOL, node_model::ZONE, shapes};
use k8s_openapi::api::core::v1::Pod;
use rand::{Rng, rngs::StdRng, seq::IndexedRandom};
use serde_json::{Value, json};

use crate::{autoscaler::plan::Pool, packing::NodeShape};

pub const HOSTNAME: &str = "kubernetes.io/hostname";
pub const NAMESPACES: [&str; 2] = ["one", "two"];
pub const ZONES: [&str; 2] = ["a", "b"];
const APPS: [&str; 4] = ["p", "q", "r", "s"];

pub struct Dice(pub StdRng);

impl Dice {
    pub fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices.choose(&mut self.0).unwrap().clone()
    }

    pub fn one_in(&mut self, count: u32) -> bool {
        self.0.random_ratio(1, count)
    }

    pub fn pools(&mut self) -> Vec<Pool> {
        (0..self.pick(&[1, 2, 2, 3]))
            .map(|number| self.pool(format!("pool{number}")))
            .collect()
    }

    fn pool(&mut self, name: String) -> Pool {
        let instance_type = self.pick(&["m5.large", "m5.xlarge", "m5.2xlarge"]);
        let mut node = NodeShape::simulated(instance_type, shapes::lookup(instance_type).unwrap())
            .renamed(&name);
        let zone = (!self.one_in(6)).then(|| (ZONE, self.pick(&ZONES)));
        let labels = [(NODE_POOL, name.as_str()), ("tier", self.pick(&["x", "y"]))];
        node.labels.extend(
            labels
                .into_iter()
                .chain(zone)
                .map(|(key, value)| (key.to_owned(), value.to_owned())),
        );
        if self.one_in(6) {
            node.taints =
                serde_json::from_value(json!([{"key": "special", "effect": "NoSchedule"}]))
                    .unwrap();
        }
        Pool {
            max: self.pick(&[2, 8, 8]),
            is_observed: true,
            taints: node.taints.clone(),
            predicted: Some(node),
            name,
            ..Pool::default()
        }
    }

    pub fn daemon(&mut self) -> Pod {
        let ports = Vec::from_iter(
            self.one_in(4)
                .then(|| json!({"containerPort": 80, "hostPort": 80, "hostIP": "10.0.0.1"})),
        );
        let container = json!({"name": "c", "image": "any", "ports": ports, "resources": {"requests": {"cpu": "300m"}}});
        pod(
            "DaemonSet",
            NAMESPACES[0],
            "daemon",
            json!({"containers": [container], "tolerations": [{"operator": "Exists"}]}),
        )
    }

    /// Each with its number of replicas.
    pub fn apps(&mut self) -> Vec<(Pod, u32)> {
        let apps = &APPS[..self.pick(&[2, 3, 4])];
        apps.iter()
            .map(|name| (self.app(name, apps), self.pick(&[1, 2, 3, 4])))
            .collect()
    }

    fn app(&mut self, name: &str, apps: &[&str]) -> Pod {
        let cpu = self.pick(&["100m", "500m", "900m", "1500m", "3"]);
        let mut spec = json!({"containers": [{"name": "c", "image": "any", "resources": {"requests": {"cpu": cpu}}}]});
        if self.one_in(6) {
            let address = self.pick(&["", "10.0.0.1", "10.0.0.2"]);
            spec["containers"][0]["ports"] =
                json!([{"containerPort": 80, "hostPort": 80, "hostIP": address}]);
        }
        if self.one_in(5) {
            spec["nodeSelector"] = self.pick(&[json!({"tier": "x"}), json!({ZONE: "a"})]);
        }
        if self.one_in(2) {
            spec["tolerations"] = json!([{"key": "special", "operator": "Exists"}]);
        }
        if self.one_in(8) {
            spec["volumes"] =
                json!([{"name": "v", "persistentVolumeClaim": {"claimName": self.pick(&ZONES)}}]);
        }
        for (kind, rarity) in [("podAntiAffinity", 3), ("podAffinity", 7)] {
            if self.one_in(rarity) {
                let terms = Vec::from_iter((0..self.pick(&[1, 1, 1, 2])).map(|_| self.term(apps)));
                spec["affinity"][kind] =
                    json!({"requiredDuringSchedulingIgnoredDuringExecution": terms});
            }
        }
        if self.one_in(3) {
            let keys = self.pick(&[&[ZONE][..], &[HOSTNAME], &[HOSTNAME, ZONE]]);
            spec["topologySpreadConstraints"] = keys
                .iter()
                .map(|key| self.spread(key, name, apps))
                .collect();
        }
        pod(
            "ReplicaSet",
            NAMESPACES[usize::from(self.one_in(5))],
            name,
            spec,
        )
    }

    fn term(&mut self, apps: &[&str]) -> Value {
        let selected =
            json!({"key": "app", "operator": "In", "values": [self.pick(apps), self.pick(apps)]});
        let mut term = self.pick(&[
            json!({}),
            json!({}),
            json!({"namespaces": ["two"]}),
            json!({"namespaceSelector": {}}),
            json!({"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "one"}}}),
        ]);
        term["labelSelector"] = json!({"matchExpressions": [selected]});
        term["topologyKey"] = self.pick(&[HOSTNAME, HOSTNAME, ZONE, "tier"]).into();
        term
    }

    fn spread(&mut self, key: &str, name: &str, apps: &[&str]) -> Value {
        let counted = if self.one_in(5) {
            self.pick(apps)
        } else {
            name
        };
        json!({
            "topologyKey": key, "whenUnsatisfiable": "DoNotSchedule", "labelSelector": {"matchLabels": {"app": counted}},
            "maxSkew": self.pick(&[1, 1, 2]), "minDomains": self.pick(&[1, 1, 1, 3]),
            "nodeAffinityPolicy": self.pick(&["Honor", "Honor", "Ignore"]), "nodeTaintsPolicy": self.pick(&["Honor", "Ignore"]),
        })
    }
}

fn pod(owner: &str, namespace: &str, app: &str, spec: Value) -> Pod {
    let owner = json!({"apiVersion": "apps/v1", "kind": owner, "name": app, "uid": app, "controller": true});
    serde_json::from_value(json!({"metadata": {"namespace": namespace, "labels": {"app": app}, "ownerReferences": [owner]}, "spec": spec})).unwrap()
}
