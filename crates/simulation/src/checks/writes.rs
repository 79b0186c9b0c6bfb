//! The checks that follow every write.

use hostel_api::capi::Machine;
use hostel_api::node_pool::NodePool;
use hostel_api::node_update::NodeUpdate;
use hostel_machines::simulation::is_deleting;
use hostel_plan::{Action, PoolPlan};
use hostel_scaler::claim;
use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;

use super::{Check, is_the_scalers};
use crate::fixtures::{AUTOSCALED, KEYS, Upgrade};
use crate::jobs::Role;
use crate::kinds::{Kind, Object, pool_of};
use crate::store::Version;
use crate::world::World;

impl World {
    /// `author` is `None` for the user.
    pub fn check_write(&mut self, author: Option<Role>, old: Option<&Object>, new: &Version) {
        let is_forced_out = self.accidents.forced_pools.contains_key(new.object.name());
        match &new.object {
            Object::NodePool(_) if new.gone && is_forced_out => {}
            Object::NodePool(pool) if new.gone => {
                self.ledger.close(&pool.name_any());
                self.check_nothing_left_of(&pool.name_any());
            }
            Object::NodePool(pool) => {
                let old = old.and_then(NodePool::within);
                self.ledger.edit(old.map(|it| &**it), pool, is_forced_out);
                if is_the_scalers(pool) {
                    self.check_bought(pool, old.is_none());
                }
            }
            Object::Machine(machine) => match old.and_then(Machine::within) {
                None => self.check_made(machine),
                Some(old) if is_deleting(&**machine) && !is_deleting(&**old) => {
                    self.check_deleted(machine, author);
                }
                Some(_) if new.gone && self.hosts.by_name.contains_key(new.object.name()) => {
                    self.violate(Check::NothingLeaks, format!("{} left its host", new.object));
                }
                Some(_) => {}
            },
            Object::Secret(keys) if keys.name_any() == KEYS => self.check_keys(keys),
            Object::MachineDeployment(it) if old.is_none() => {
                (self.ledger).redeploy(&it.name_any(), it.spec.replicas.unwrap());
            }
            Object::Node(node) if author == Some(Role::InPlace) => self.check_told(node),
            Object::AppWrapper(wrapper) if author.is_some() && wrapper.finalizers().is_empty() => {
                let name = wrapper.name_any();
                if !self.pools_for(&name).is_empty() {
                    self.violate(
                        Check::NothingLeaks,
                        format!("{name} was let go before its pools"),
                    );
                }
            }
            _ => {}
        }
    }

    fn check_made(&mut self, machine: &Machine) {
        let (name, pool) = (machine.name_any(), pool_of(&machine.metadata).unwrap());
        if !self.ledger.machines.insert(name.clone()) {
            self.violate(Check::NothingDoubles, format!("the name {name} came back"));
        }
        let count = self.store.objects.of_pool::<Machine>(pool).len() as i32;
        let ceiling = self.ledger.pools[pool].ceiling();
        if count > ceiling {
            self.violate(
                Check::Surge,
                format!("{pool} has {count} Machines, and may have {ceiling}"),
            );
        }
        let is_bought =
            |it: &Version| self.ledger.pools[pool_of(it.object.meta()).unwrap()].is_the_scalers;
        let bought = self.store.objects.select::<Machine>(is_bought).len() as i32;
        let cap = self.fixtures.policy.spec.max_nodes;
        if bought > cap {
            self.violate(
                Check::Cap,
                format!("the scaler has {bought} Machines, and may have {cap}"),
            );
        } else if bought == cap {
            self.count("effect: cap reached");
        }
    }

    fn check_deleted(&mut self, machine: &Machine, author: Option<Role>) {
        let (name, pool) = (machine.name_any(), pool_of(&machine.metadata).unwrap());
        let allowed = self.ledger.pools[pool].clone();
        if author != Some(Role::Set) {
            if author == Some(Role::Health) {
                self.count("effect: Machine repaired");
                if !allowed.repairs || !self.ledger.excused.contains(&name) {
                    self.violate(Check::NothingUnasked, format!("{name} needed no repair"));
                }
            }
            let forfeited = &self.accidents.forfeited_sets;
            if author == Some(Role::Collector)
                && machine.node_name().is_some()
                && !(machine.owner_references().iter()).any(|it| forfeited.contains(&it.uid))
            {
                self.violate(Check::NothingUnasked, format!("{name} was collected"));
            }
            return self.ledger.lose(pool, &name);
        }
        if allowed.is_deleted {
            return;
        }
        if pool != AUTOSCALED && !allowed.is_the_scalers {
            // A pool that grew and shrank again at once loses a Machine that it never reported.
            let says = |it: &PoolPlan| it.action == Action::Replace || it.added + it.removed > 0;
            self.check_foreseen(pool, format!("{name} would go"), says);
        }
        // The autoscaler gives up on a Machine that is late, even if it joins at that moment.
        let is_overdue = self.ledger.excused.contains(&name);
        if allowed.rolls() {
            self.count("effect: Machine rolled away");
        } else if pool == AUTOSCALED && (is_overdue || !self.runs_a_pod(&name)) {
            self.count("effect: Machine autoscaled away");
        } else if allowed.removals > 0 {
            self.count("effect: Machine scaled away");
            self.ledger.pools.get_mut(pool).unwrap().removals -= 1;
        } else {
            self.violate(
                Check::NothingUnasked,
                format!("nobody asked to delete {name}"),
            );
        }
        let (serving, floor) = (self.serving(pool), allowed.floor());
        if allowed.upgrade == Upgrade::Rolling && self.is_ready(&name) && serving < floor {
            self.violate(
                Check::Unavailable,
                format!("{pool} has {serving} nodes, and must keep {floor}"),
            );
        }
    }

    fn check_told(&mut self, node: &Node) {
        let pool = pool_of(&node.metadata).unwrap();
        let allowed = self.ledger.pools[pool].clone();
        if !allowed.is_revised {
            self.violate(
                Check::NothingUnasked,
                format!("nobody asked to update {}", node.name_any()),
            );
        }
        let what = format!("{} would be updated", node.name_any());
        self.check_foreseen(pool, what, |it| it.action == Action::InPlace);
        let machines = self.store.objects.of_pool::<Machine>(pool);
        let staying = machines.iter().filter(|it| !is_deleting(&***it));
        let nodes = staying.filter_map(|it| self.store.objects.get::<Node>(&it.name_any()));
        let updating = nodes.filter(|it| NodeUpdate::of(it).is_under_way()).count() as i32;
        if updating > allowed.unavailable {
            self.violate(
                Check::Unavailable,
                format!("{updating} nodes of {pool} update at once"),
            );
        }
    }

    fn check_bought(&mut self, pool: &NodePool, is_new: bool) {
        let Some(workload) = pool.spec.node_labels.get(claim::WORKLOAD) else {
            return;
        };
        if is_new {
            self.count("effect: pool bought");
        }
        let mut twins = self.store.objects.all::<NodePool>();
        twins.retain(|it| {
            it.spec.node_labels.get(claim::WORKLOAD) == Some(workload)
                && it.spec.platform == pool.spec.platform
                && !is_deleting(&**it)
        });
        if twins.len() > 1 {
            self.violate(
                Check::NothingDoubles,
                format!("{} has a twin", pool.name_any()),
            );
        }
    }

    fn check_nothing_left_of(&mut self, pool: &str) {
        let versions = self.store.objects.0.iter().flat_map(|table| table.values());
        let mut objects = versions.map(|it| &it.object);
        // The ConfigMap is the user's.
        let is_left =
            |it: &&Object| pool_of(it.meta()) == Some(pool) && !matches!(it, Object::ConfigMap(_));
        if let Some(left) = objects.find(is_left) {
            self.violate(Check::NothingLeaks, format!("{left} outlives its pool"));
        }
    }

    /// After a wait that is longer than a health check's timeout.
    pub fn excuse_the_unready(&mut self) {
        for machine in self.store.objects.all::<Machine>() {
            let name = machine.name_any();
            let mut lost = self.accidents.lost_nodes.iter().flatten();
            if !self.is_ready(&name) && !lost.any(|node| node.name_any() == name) {
                self.ledger.excused.insert(name);
            }
        }
    }

    pub(super) fn is_ready(&self, name: &str) -> bool {
        let node = self.store.objects.get::<Node>(name);
        node.is_some_and(|node| NodeUpdate::of(&node).ready)
            && self
                .hosts
                .by_name
                .get(name)
                .is_some_and(|host| host.is_running())
    }

    /// How many ready nodes the pool is going to keep.
    pub(super) fn serving(&self, pool: &str) -> i32 {
        let mut machines = self.store.objects.of_pool::<Machine>(pool);
        machines.retain(|it| !is_deleting(&**it) && self.is_ready(&it.name_any()));
        machines.len() as i32
    }

    /// The pools that have the label that an AppWrapper's pods select.
    pub(super) fn pools_for(&self, wrapper: &str) -> Vec<std::sync::Arc<NodePool>> {
        let mut pools = self.store.objects.all::<NodePool>();
        pools.retain(|pool| pool.spec.node_labels.contains_key(wrapper));
        pools
    }
}
