//! The checks for when nothing moves any more.

use crate::user::Scenario;
use hostel_api::capi::Machine;
use hostel_api::conditions;
use hostel_api::node_pool::NodePool;
use hostel_api::node_update::NodeUpdate;
use hostel_machines::simulation::is_deleting;
use hostel_nodepool::planner::Inputs;
use hostel_scaler::simulation::AppWrapper;
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::ResourceExt;
use serde_json::json;

use super::ledger::Allowance;
use super::{Check, is_the_scalers};
use crate::fixtures::{Upgrade, sources, upgrade_of};
use crate::kinds::Object;
use crate::world::World;

impl World {
    /// From here on, earlier specs excuse nothing.
    pub fn check_rest(&mut self) {
        let pools = self.store.objects.all::<NodePool>();
        let lacks = pools.iter().find_map(|pool| self.lack_of(pool));
        if let Some(lack) = lacks
            .or_else(|| self.unserved_workload())
            .or_else(|| self.lack_of_control_plane())
        {
            self.violate(Check::Settles, lack);
        }
        if self.scenario == Scenario::OneAtATime {
            self.check_forecasts();
        }
        self.ledger.forecasts.clear();
        self.ledger.foresees_restart = false;
        for pool in pools {
            let allowance = Allowance::new(&pool, self.serving(&pool.name_any()));
            self.ledger.pools.insert(pool.name_any(), allowance);
        }
    }

    /// After the user has deleted everything but the ConfigMaps.
    pub fn check_empty(&mut self) {
        let versions = self.store.objects.0.iter().flat_map(|table| table.values());
        let objects = versions.filter(|it| !matches!(it.object, Object::ConfigMap(_)));
        let hosts = self.hosts.by_name.keys().map(|name| format!("host {name}"));
        let left = Vec::from_iter(objects.map(|it| it.object.to_string()).chain(hosts));
        if !left.is_empty() {
            self.violate(
                Check::NothingLeaks,
                format!("left behind: {}", left.join(", ")),
            );
        }
    }

    /// The Machines whose hosts have died and that are their user's to delete. Repair must have
    /// dealt with all others.
    pub fn beyond_repair(&mut self) -> Vec<std::sync::Arc<Machine>> {
        let mut left = Vec::new();
        for pool in self.store.objects.all::<NodePool>() {
            let mut dead = self.store.objects.of_pool::<Machine>(&pool.name_any());
            dead.retain(|it| {
                self.hosts
                    .by_name
                    .get(&it.name_any())
                    .is_some_and(|it| it.is_dead())
            });
            let has_joined = dead.iter().any(|it| it.node_name().is_some());
            // Repair starts once a node has joined, and stops while more than two are unhealthy.
            let unready = self
                .store
                .objects
                .of_pool::<Machine>(&pool.name_any())
                .len() as i32
                - self.serving(&pool.name_any());
            if pool.spec.management.auto_repair && has_joined && unready <= 2 {
                self.violate(
                    Check::Settles,
                    format!("{} is not repaired", pool.name_any()),
                );
            }
            left.extend(dead);
        }
        left
    }

    fn lack_of(&self, pool: &NodePool) -> Option<String> {
        let (name, pods) = (
            pool.name_any(),
            self.store.objects.all::<Pod>().len() as i32,
        );
        let for_pods = pool.spec.auto_scaling.map(|it| pods.clamp(it.min, it.max));
        let replicas = pool.spec.replicas.or(for_pods).unwrap();
        let machines = self.store.objects.of_pool::<Machine>(&name);
        let status = pool.status.clone().unwrap_or_default();
        let counts = [machines.len() as i32, self.serving(&name), status.replicas];
        if is_deleting(pool) {
            return Some(format!("{name} is still being deleted"));
        } else if counts != [replicas; 3] {
            return Some(format!(
                "{name} of {replicas} has {counts:?} Machines, nodes and replicas"
            ));
        } else if replicas > 0 && !conditions::is_true(&status.conditions, "Ready") {
            return Some(format!("{name} is not Ready"));
        }
        let upgrade = upgrade_of(pool);
        if upgrade == Upgrade::OnDelete {
            return None;
        }
        let sources = sources(self.store.objects.get(&name));
        let inputs = Inputs::read(&self.fixtures.cluster, pool, &sources);
        let revision = inputs.revision().unwrap().id.clone();
        let instance_type = &pool.spec.platform.local.as_ref().unwrap().instance_type;
        let mut names = machines.iter().map(|machine| machine.name_any());
        let outdated = names.find(|name| {
            let update = NodeUpdate::of(&self.store.objects.get::<Node>(name).unwrap());
            update.is_under_way()
                || update.current.as_ref() != Some(&revision)
                || upgrade == Upgrade::Rolling
                    && self.hosts.by_name[name].instance_type != *instance_type
        });
        Some(format!("{} is not what {name} asks for", outdated?))
    }

    fn unserved_workload(&self) -> Option<String> {
        let replicas = |pool: &std::sync::Arc<NodePool>| i64::from(pool.spec.replicas.unwrap());
        let mut in_use = self.store.objects.all::<NodePool>();
        in_use.retain(|it| {
            is_the_scalers(it)
                && it
                    .spec
                    .node_labels
                    .contains_key(hostel_scaler::claim::WORKLOAD)
        });
        let room = i64::from(self.fixtures.policy.spec.max_nodes)
            - in_use.iter().map(replicas).sum::<i64>();
        let (mut largest_waiting, mut held_in_all) = (None, 0);
        for wrapper in self.store.objects.all::<AppWrapper>() {
            let (name, object) = (wrapper.name_any(), json!(wrapper));
            let pods = object
                .pointer("/spec/resources/GenericItems/0/custompodresources")
                .unwrap();
            let asked: i64 = (pods
                .as_array()
                .unwrap()
                .iter()
                .filter_map(|it| it["replicas"].as_i64()))
            .sum();
            let note = |key: &str| wrapper.annotations().get(key).map(String::as_str);
            let state = note("hostel.dev/capacity-state");
            let has_ended = object["status"]["state"] == "Completed";
            let owed = match (state, note("hostel.dev/capacity-reason")) {
                _ if is_deleting(&*wrapper) => {
                    return Some(format!("{name} is still being deleted"));
                }
                _ if has_ended => 0,
                (Some("Provisioned"), _) => asked,
                (Some("Waiting"), _) => {
                    largest_waiting = largest_waiting.max(Some(asked));
                    0
                }
                (Some("Failed"), Some("ExceedsPolicy" | "ProvisionTimeout")) => 0,
                told => return Some(format!("{name} is left at {told:?}")),
            };
            let pools = self.pools_for(&name);
            let held: i64 = pools.iter().map(replicas).sum();
            if held != owed {
                return Some(format!(
                    "{name} is {state:?} with {held} nodes, and should have {owed}"
                ));
            }
            held_in_all += pools.len();
        }
        if held_in_all != in_use.len() {
            return Some("a pool is held for a workload that is gone".to_owned());
        }
        (largest_waiting? <= room).then(|| format!("workloads wait although {room} nodes are free"))
    }
}
