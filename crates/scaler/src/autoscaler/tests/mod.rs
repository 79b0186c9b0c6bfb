//! The planner, against a cluster in memory whose nodes have 4 CPUs.

mod differential;
mod growing;
mod shrinking;

use std::sync::Arc;

use hostel_api::{
    capi::{DELETE_MACHINE_ANNOTATION, Machine, MachineStatus, NodeRef},
    shapes,
};
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::{
    api::core::v1::{Node, Pod, Taint},
    apimachinery::pkg::apis::meta::v1::Time,
};
use kube::ResourceExt;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::{
    plan::{Memory, Plan, Pool, World, plan},
    settings::Settings,
    survey::{CLOSING_TAINT, OURS, is_closing},
};
use crate::packing::NodeShape;

struct Paper {
    world: World,
    memory: Memory,
}

fn typed<T: DeserializeOwned>(value: Value) -> Arc<T> {
    serde_json::from_value(value).unwrap()
}

impl Paper {
    /// With one pool, `a`, of 0 to 10 nodes.
    fn new(settings: Value) -> Self {
        let world = World {
            now: Timestamp::UNIX_EPOCH,
            settings: Settings::read(&settings),
            pools: Vec::new(),
            machines: Vec::new(),
            nodes: Vec::new(),
            pods: Vec::new(),
            daemons: Vec::new(),
            context: Default::default(),
            budgets: Vec::new(),
        };
        let memory = Memory::default();
        let mut paper = Self { world, memory };
        paper.add_pool("a", "m5.xlarge");
        paper
    }

    fn add_pool(&mut self, name: &str, instance_type: &str) {
        let shape = shapes::lookup(instance_type).unwrap();
        self.world.pools.push(Pool {
            name: name.to_owned(),
            max: 10,
            is_observed: true,
            predicted: Some(NodeShape::simulated(instance_type, shape)),
            ..Pool::default()
        });
    }

    fn pool(&mut self) -> &mut Pool {
        &mut self.world.pools[0]
    }

    /// Makes the Machine of one of pool `a`'s replicas.
    fn add_machine(&mut self, name: &str) {
        let mut machine = Machine::default();
        machine.metadata.name = Some(name.to_owned());
        machine.metadata.creation_timestamp = Some(Time(self.world.now));
        self.world.machines.push(Arc::new(machine));
        let count = self.world.machines.len() as u32;
        self.pool().replicas = self.pool().replicas.max(count);
    }

    fn join(&mut self, name: &str) {
        self.machine(name).status = Some(MachineStatus {
            node_ref: Some(NodeRef { name: name.into() }),
            ..MachineStatus::default()
        });
        let amounts = json!({"cpu": "4", "memory": "16Gi", "pods": "110"});
        self.world.nodes.push(typed(json!({
            "metadata": {"name": name, "labels": {"kubernetes.io/hostname": name, hostel_api::keys::NODE_POOL: "a"}}, "spec": {"taints": []},
            "status": {"capacity": amounts, "allocatable": amounts, "conditions": [{"type": "Ready", "status": "True"}]},
        })));
    }

    fn add_nodes(&mut self, names: &[&str]) {
        for name in names {
            self.add_machine(name);
            self.join(name);
        }
    }

    fn machine(&mut self, name: &str) -> &mut Machine {
        named(&mut self.world.machines, name)
    }

    fn node(&mut self, name: &str) -> &mut Node {
        named(&mut self.world.nodes, name)
    }

    fn taints(&mut self, node: &str) -> &mut Vec<Taint> {
        let spec = self.node(node).spec.get_or_insert_default();
        spec.taints.get_or_insert_default()
    }

    /// A ReplicaSet's pod, unschedulable unless it has a node. `changes` are merged over it.
    fn add_pod(&mut self, node: Option<&str>, millis: u64, changes: Value) {
        let owner = json!({"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": "r", "uid": "r", "controller": true});
        let unschedulable =
            json!({"type": "PodScheduled", "status": "False", "reason": "Unschedulable"});
        let mut pod = json!({
            "metadata": {"namespace": "default", "name": "p", "labels": {"app": "x"}, "ownerReferences": [owner]},
            "spec": {"nodeName": node, "containers": [{"name": "c", "resources": {"requests": {"cpu": format!("{millis}m")}}}]},
            "status": {"phase": if node.is_some() { "Running" } else { "Pending" }, "conditions": [unschedulable]},
        });
        for (part, fields) in changes.as_object().into_iter().flatten() {
            for (name, value) in fields.as_object().unwrap() {
                pod[part][name] = value.clone();
            }
        }
        self.world.pods.push(typed::<Pod>(pod));
    }

    fn add_pending(&mut self, count: usize, millis: u64) {
        (0..count).for_each(|_| self.add_pod(None, millis, Value::Null));
    }

    fn plan(&mut self) -> Plan {
        self.world.pools[0].machines = self.world.machines.clone();
        plan(&self.world, &mut self.memory)
    }

    /// Plans after `seconds`, carries the plan out, and says what was done.
    fn pass(&mut self, seconds: i64) -> String {
        self.world.now += SignedDuration::from_secs(seconds);
        let plan = self.plan();
        let mut done = Vec::new();
        for name in &plan.unmark {
            self.machine(name).annotations_mut().clear();
            done.push(format!("unmark {name}"));
        }
        for name in &plan.reopen {
            self.taints(name).retain(|taint| !is_closing(taint));
            done.push(format!("reopen {name}"));
        }
        for name in &plan.close {
            let taint = json!({"key": CLOSING_TAINT, "value": OURS, "effect": "NoSchedule"});
            self.taints(name).push(Taint::clone(&typed(taint)));
            done.push(format!("close {name}"));
        }
        for name in &plan.mark {
            let annotations = self.machine(name).annotations_mut();
            annotations.insert(DELETE_MACHINE_ANNOTATION.into(), OURS.into());
            done.push(format!("mark {name}"));
        }
        for pool in &mut self.world.pools {
            if let Some(resize) = plan.resize.get(&pool.name) {
                pool.replicas = resize.replicas;
                done.push(format!("{}={}", pool.name, pool.replicas));
            }
        }
        done.join(", ")
    }

    fn refusal(&mut self) -> String {
        let plan = self.plan();
        assert!(plan.resize.is_empty(), "{plan:?}");
        plan.notes[0].message.clone()
    }
}

/// The changes that keep a pod from the nodes of those labelled `app=x`.
fn repelling() -> Value {
    let term = json!({"topologyKey": "kubernetes.io/hostname", "labelSelector": {"matchLabels": {"app": "x"}}});
    json!({"metadata": {"labels": {}}, "spec": {"affinity": {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}}})
}

fn named<'a, K: kube::Resource + Clone>(objects: &'a mut [Arc<K>], name: &str) -> &'a mut K {
    Arc::make_mut(objects.iter_mut().find(|it| it.name_any() == name).unwrap())
}
