//! The provider's hosts, and the kubelet and agent that run on each.

use std::collections::{BTreeMap, BTreeSet};

use crate::store::Version;
use hostel_api::capi::Machine;
use hostel_api::conditions::whole_seconds;
use hostel_api::keys;
use hostel_api::node_pool::NodePool;
use hostel_api::node_update::{self, NodeUpdate, State};
use hostel_machines::simulation::expected_name;
use hostel_machines::{Instance, InstanceState, Removal};
use k8s_openapi::api::core::v1::Secret;
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::ResourceExt;
use serde_json::json;

use crate::checks::Check;
use crate::fixtures::{NAMESPACE, parse};
use crate::jobs::Role;
use crate::kinds::{Object, pool_of};
use crate::world::World;

#[derive(Clone)]
pub struct Host {
    pub pool: String,
    pub instance_type: Option<String>,
    /// What its user data made it boot.
    revision: String,
    state: InstanceState,
    is_stopping: bool,
}

impl Host {
    pub fn is_running(&self) -> bool {
        self.state == InstanceState::Running && !self.is_stopping
    }

    pub fn is_dead(&self) -> bool {
        matches!(self.state, InstanceState::Failed(_))
    }
}

/// A host, its Machine and its Node have the same name.
#[derive(Default)]
pub struct Hosts {
    pub by_name: BTreeMap<String, Host>,
    launched: BTreeSet<String>,
}

impl World {
    /// [`hostel_machines::Provider::ensure`].
    pub fn ensure_host(&mut self, machine: &Machine, instance_type: Option<String>) -> Instance {
        let name = machine.name_any();
        if self.accidents.stripped_machines.contains(&name) {
            // A provider does not make a provisioned Machine's host again.
            return instance(name, InstanceState::Failed("it is gone".to_owned()));
        }
        if !self.hosts.by_name.contains_key(&name) {
            if !self.hosts.launched.insert(name.clone()) {
                self.violate(Check::NothingDoubles, format!("{name} got a second host"));
            }
            let user_data = machine.spec.bootstrap.data_secret_name.as_ref().unwrap();
            let host = Host {
                pool: pool_of(&machine.metadata).unwrap().to_owned(),
                instance_type,
                revision: user_data.rsplit('-').next().unwrap().to_owned(),
                state: InstanceState::Starting("booting".to_owned()),
                is_stopping: false,
            };
            self.hosts.by_name.insert(name.clone(), host);
            self.note("effect: host started", &name);
        }
        let host = self.hosts.by_name.get_mut(&name).unwrap();
        if !host.is_dead() && !self.random.one_in(4) {
            host.state = InstanceState::Running;
        }
        let state = host.state.clone();
        self.wake(Role::Node, &name);
        instance(name, state)
    }

    /// [`hostel_machines::Provider::delete`].
    pub fn delete_host(&mut self, name: &str) -> Removal {
        let Some(host) = self.hosts.by_name.get_mut(name) else {
            return Removal::Gone;
        };
        host.is_stopping = true;
        if self.random.one_in(3) {
            return Removal::InProgress;
        }
        self.hosts.by_name.remove(name);
        self.note("effect: host removed", name);
        Removal::Gone
    }

    pub fn runs_a_pod(&self, node: &str) -> bool {
        let pods = self.store.objects.all::<Pod>();
        (pods.iter()).any(|pod| pod.spec.as_ref().unwrap().node_name.as_deref() == Some(node))
    }

    pub fn kill_host(&mut self, name: &str) {
        let host = self.hosts.by_name.get_mut(name).unwrap();
        host.state = InstanceState::Failed("it has stopped".to_owned());
        self.wake(Role::Node, name);
        self.wake(Role::Host, name);
    }

    /// Nodes and the scheduler read the store itself.
    pub fn wake_cluster(&mut self, changed: &Object) {
        self.wake(Role::Scheduler, "");
        self.wake(Role::Collector, "");
        let name = changed.name();
        match changed {
            Object::Machine(_) | Object::Node(_) => self.wake(Role::Node, name),
            Object::NodePool(_) => {
                let hosts = self.hosts.by_name.iter().filter(|(_, it)| it.pool == name);
                self.queue
                    .extend(hosts.map(|(name, _)| (Role::Node, name.clone())));
            }
            Object::Namespace(namespace) if namespace.metadata.deletion_timestamp.is_some() => {
                let inside = |it: &Version| it.object.meta().namespace.as_deref() == Some(name);
                for secret in self.store.objects.select::<Secret>(inside) {
                    self.store.delete(&*secret).unwrap();
                }
            }
            _ => {}
        }
    }

    /// Makes the next write to a host's Node: it joins, takes its pool's labels, updates in place,
    /// or is marked as silent.
    pub fn tend_node(&mut self, name: &str) {
        // A cluster that has lost its data takes no kubelet's word until it is restored.
        let host = (self.hosts.by_name.get(name)).filter(|_| self.accidents.lost_nodes.is_none());
        let Some(host) = host.cloned() else {
            return;
        };
        let Some(live) = self.store.objects.get::<Node>(name) else {
            return self.join(name, &host);
        };
        let (mut node, update) = (Node::clone(&live), NodeUpdate::of(&live));
        if !host.is_running() {
            if update.ready {
                self.set_ready(&mut node, "Unknown");
            }
        } else if update.state == State::Working && !self.random.one_in(15) {
            // A reboot takes longer than a controller's reconcile.
            self.wake(Role::Node, name);
        } else if update.state == State::Working {
            let notes = node.annotations_mut();
            notes.insert(node_update::CURRENT.to_owned(), update.desired.unwrap());
            notes.insert(
                node_update::STATE.to_owned(),
                State::Done.as_str().to_owned(),
            );
            self.set_ready(&mut node, "True");
            self.count("effect: node updated in place");
        } else if update.is_under_way() {
            let working = State::Working.as_str().to_owned();
            node.annotations_mut()
                .insert(node_update::STATE.to_owned(), working);
            self.set_ready(&mut node, "False");
        } else if let Some(pool) = self.store.objects.get::<NodePool>(&host.pool) {
            node.metadata.labels = Some(pool.spec.node_labels.clone());
        }
        if node != *live {
            self.store.replace(node).unwrap();
        }
    }

    /// A kubelet gets its certificate only for the name that its Machine expects.
    fn join(&mut self, name: &str, host: &Host) {
        let machine = self.store.objects.get::<Machine>(name);
        if !host.is_running() || machine.as_deref().and_then(expected_name).is_none() {
            return;
        }
        let annotations = json!({
            keys::NODE_POOL: format!("{NAMESPACE}/{}", host.pool),
            node_update::CURRENT: host.revision,
        });
        let mut node: Node = parse(json!({
            "metadata": {"name": name, "annotations": annotations, "labels": {}},
            "spec": {"providerID": provider_id(name)},
            "status": {"allocatable": {"cpu": "4", "memory": "16Gi", "pods": "110"}},
        }));
        self.set_ready(&mut node, "True");
        self.store.create(node).unwrap();
    }

    fn set_ready(&self, node: &mut Node, status: &str) {
        let since = whole_seconds(self.store.now);
        let ready = json!({"type": "Ready", "status": status, "lastTransitionTime": since});
        node.status.get_or_insert_default().conditions = Some(vec![parse(ready)]);
    }
}

fn instance(name: String, state: InstanceState) -> Instance {
    Instance {
        provider_id: provider_id(&name),
        node_name: name,
        addresses: Vec::new(),
        state,
    }
}

fn provider_id(name: &str) -> String {
    format!("simulation://{name}")
}
