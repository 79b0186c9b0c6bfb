//! Brings one MachineSet, its Machines and their Nodes in line with its record.

use hostel_reconcile::{Object, Result, merge_patch};
use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;
use serde_json::{Value, json};

use super::{
    MachineSets, marks,
    shares::{self, Present, Share, Shares},
    source,
};
use crate::backend::openshift::{Machine, MachineSet};

/// Newer and older OpenShift's way to say which Machines a shrinking MachineSet deletes first.
const DELETE_FIRST: [&str; 2] = [
    "machine.openshift.io/delete-machine",
    "machine.openshift.io/cluster-api-delete-machine",
];

impl MachineSets {
    /// Stores `shares`, then acts on it. Whatever is cut short, the next call finishes.
    /// `machines` must have been listed after `set` was read.
    pub(super) async fn settle(
        &self,
        set: &MachineSet,
        shares: &mut Shares,
        machines: &[Machine],
    ) -> Result<()> {
        let mut present = Present::default();
        for machine in machines.iter().filter(|machine| owns(set, machine)) {
            match machine.metadata.deletion_timestamp {
                None => present.live.insert(machine.name_any()),
                Some(_) => present.deleting.insert(machine.name_any()),
            };
        }
        let mut next = shares.clone();
        next.assign(&present);
        if source::is_copy(set) && next.pools.is_empty() {
            self.cluster.delete(set).await?;
            *shares = next;
            return Ok(());
        }
        let replicas = set.spec["replicas"].as_u64().unwrap_or(1);
        let replicas = u32::try_from(replicas).unwrap_or(u32::MAX);
        let set = self.store(set, &next, replicas).await?;
        *shares = next;

        let leaving: Vec<&Machine> = (machines.iter())
            .filter(|machine| machine.metadata.deletion_timestamp.is_none())
            .filter(|machine| {
                (shares.pools.values()).any(|share| share.leaving.contains(&machine.name_any()))
            })
            .collect();
        for machine in &leaving {
            self.edit(*machine, |machine| {
                for key in DELETE_FIRST {
                    machine["metadata"]["annotations"][key] = json!("true");
                }
            })
            .await?;
        }
        let replicas = shares.resize(replicas);
        self.store(&set, shares, replicas).await?;
        // The MachineSet would keep them if it grew for another pool at the same moment.
        for machine in leaving {
            self.cluster.delete(machine).await?;
        }

        for share in shares.pools.values() {
            for machine in machines {
                if share.machines.contains(&machine.name_any()) {
                    self.mark(machine, share).await?;
                }
            }
        }
        Ok(())
    }

    async fn store(&self, set: &MachineSet, shares: &Shares, replicas: u32) -> Result<MachineSet> {
        let is_copy = source::is_copy(set);
        self.edit(set, |set| {
            set["metadata"]["annotations"][shares::ANNOTATION] = json!(shares.encode());
            set["spec"]["replicas"] = json!(replicas);
            for share in shares.pools.values().filter(|_| is_copy) {
                marks::machine(&mut set["spec"]["template"], share);
            }
        })
        .await
    }

    async fn mark(&self, machine: &Machine, share: &Share) -> Result<()> {
        // The Machine first, or OpenShift would copy its old labels back to the Node.
        (self.edit(machine, |machine| marks::machine(machine, share))).await?;
        let name = machine.status["nodeRef"]["name"]
            .as_str()
            .unwrap_or_default();
        let change = |node: &mut Value| marks::node(node, share);
        let cached = self.nodes.get("", name);
        if cached.is_none_or(|node| difference(&*node, change).is_some())
            && let Some(node) = self.cluster.get::<Node>("", name).await?
        {
            self.edit(&node, change).await?;
        }
        Ok(())
    }

    async fn edit<K: Object>(&self, object: &K, change: impl FnOnce(&mut Value)) -> Result<K> {
        match difference(object, change) {
            Some(patch) => self.cluster.patch_unchanged(object, patch).await,
            None => Ok(object.clone()),
        }
    }
}

fn difference(object: &impl Object, change: impl FnOnce(&mut Value)) -> Option<Value> {
    let old = json!(object);
    let mut new = old.clone();
    change(&mut new);
    merge_patch(&old, &new)
}

fn owns(set: &MachineSet, machine: &Machine) -> bool {
    (machine.owner_references().iter()).any(|owner| Some(&owner.uid) == set.metadata.uid.as_ref())
}
