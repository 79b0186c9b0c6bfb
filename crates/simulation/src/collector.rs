//! Stands in for Kubernetes' garbage collector, and for the sweep of hosts that have no Machine.

use hostel_api::capi::Machine;
use hostel_api::infra::LocalMachine;
use hostel_api::keys;
use k8s_openapi::api::core::v1::Node;

use crate::jobs::Role;
use crate::kinds::{KINDS, Object};
use crate::world::World;

const ORPHAN: &str = "orphan";

fn owners(object: &Object) -> impl Iterator<Item = (&str, &str)> {
    let references = object.meta().owner_references.iter().flatten();
    references.map(|it| (it.kind.as_str(), it.uid.as_str()))
}

impl World {
    /// Makes one write, which wakes it for the next.
    pub fn collect(&mut self) {
        let versions = self.store.objects.0.iter().flat_map(|table| table.values());
        let all = Vec::from_iter(versions.map(|it| it.object.clone()));
        let _ = (self.orphan_a_dependent(&all))
            .or_else(|| self.delete_a_dependent(&all))
            .or_else(|| self.sweep());
    }

    fn orphan_a_dependent(&mut self, all: &[Object]) -> Option<()> {
        let has = |it: &Object, name| it.meta().finalizers.iter().flatten().any(|it| it == name);
        // An admission policy keeps `orphan` on a pool until the operator has seen it.
        let waits = |it: &&Object| has(it, ORPHAN) && !has(it, keys::FINALIZER);
        let owner = all.iter().find(waits)?;
        let uid = owner.meta().uid.as_deref()?;
        match all.iter().find(|it| owners(it).any(|it| it.1 == uid)) {
            Some(dependent) => self.store.amend(dependent, |meta| {
                (meta.owner_references.get_or_insert_default()).retain(|it| it.uid != uid);
            }),
            None => self.store.amend(owner, |meta| {
                (meta.finalizers.get_or_insert_default()).retain(|it| it != ORPHAN);
            }),
        }
        Some(())
    }

    /// Only Machines: the admission policy refuses the collector a pool's MachineSets.
    fn delete_a_dependent(&mut self, all: &[Object]) -> Option<()> {
        let exists = |uid| all.iter().any(|it| it.meta().uid.as_deref() == Some(uid));
        let machine = all.iter().find_map(|object| match object {
            Object::Machine(machine) if machine.metadata.deletion_timestamp.is_none() => {
                let mut known = owners(object).filter(|(kind, _)| KINDS.contains(kind));
                known.any(|(_, uid)| !exists(uid)).then_some(machine)
            }
            _ => None,
        })?;
        self.store.delete(&**machine).unwrap();
        Some(())
    }

    /// Removes the next thing that a stripped Machine has left.
    fn sweep(&mut self) -> Option<()> {
        for name in self.accidents.stripped_machines.clone() {
            if self.store.objects.get::<Machine>(&name).is_some() {
                continue;
            } else if self.hosts.by_name.contains_key(&name) {
                self.delete_host(&name);
                self.wake(Role::Collector, "");
            } else if let Some(node) = self.store.objects.get::<Node>(&name) {
                self.store.delete(&*node).unwrap();
            } else if let Some(object) = self.store.objects.get::<LocalMachine>(&name) {
                self.store.delete(&*object).unwrap();
            } else {
                continue;
            }
            return Some(());
        }
        None
    }
}
