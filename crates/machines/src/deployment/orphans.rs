//! Decides how a MachineDeployment gets back the sets and Machines that a forced deletion left
//! without an owner. Until it has them all, it must not be planned, or it would make them again.

use std::sync::Arc;

use hostel_api::capi::{
    DEPLOYMENT_NAME_LABEL, Machine, MachineDeployment, MachineSet, SET_NAME_LABEL,
};
use hostel_api::keys::RELEASE_VERSION;
use kube::ResourceExt;

use super::plan::{new_set, paused};
use super::rollout::Size;
use crate::objects::{adoptions, controls, is_deleting, is_orphan, label_value};
use hostel_api::capi::CLONED_FROM_ANNOTATION;

#[derive(Debug)]
pub enum Recovery<'a> {
    /// Each set as it is and as it should be.
    Adopt(Vec<(&'a MachineSet, MachineSet)>),
    /// A set like one that is gone and has left its Machines. It adopts them itself.
    Create(Box<MachineSet>),
    /// A set has yet to adopt, delete or give up Machines.
    Wait,
}

/// `None` if nothing is to be recovered. `sets` and `machines` are all of the namespace, and `taken`
/// knows the names of unreadable sets too.
pub fn plan<'a>(
    deployment: &MachineDeployment,
    sets: &'a [Arc<MachineSet>],
    machines: &[Arc<Machine>],
    taken: impl Fn(&str) -> bool,
) -> Option<Recovery<'a>> {
    if is_deleting(deployment) || paused(deployment) {
        return None;
    }
    let adopted = adoptions(deployment, DEPLOYMENT_NAME_LABEL, sets);
    if !adopted.is_empty() {
        return Some(Recovery::Adopt(adopted));
    }

    let own_name = label_value(&deployment.name_any());
    let own =
        || (machines.iter()).filter(|it| it.labels().get(DEPLOYMENT_NAME_LABEL) == Some(&own_name));
    let mut waits = false;
    for machine in own() {
        let Some(name) = machine.labels().get(SET_NAME_LABEL) else {
            continue;
        };
        match sets.iter().find(|set| set.name_any() == *name) {
            Some(set) if !controls(deployment, &**set) => {}
            // Whether a set that is being deleted takes a Machine with it shows only on the Machine.
            Some(set) if controls(&**set, &**machine) => {
                waits |= is_deleting(&**set) && !is_deleting(&**machine);
            }
            Some(_) => waits |= is_orphan::<MachineSet>(&**machine, name),
            None if taken(name) || !is_orphan::<MachineSet>(&**machine, name) => {}
            None => {
                let staying = own()
                    .filter(|it| it.labels().get(SET_NAME_LABEL) == Some(name))
                    .filter(|it| !is_deleting(&***it) && is_orphan::<MachineSet>(&***it, name));
                if let Some(set) = set_like(deployment, name, machine, staying.count()) {
                    return Some(Recovery::Create(Box::new(set)));
                }
            }
        }
    }
    waits.then_some(Recovery::Wait)
}

/// The set that would have made `machine`. If its revision is not the deployment's, an ordinary
/// rollout follows.
fn set_like(
    deployment: &MachineDeployment,
    name: &str,
    machine: &Machine,
    desired: usize,
) -> Option<MachineSet> {
    let mut earlier = deployment.clone();
    let template = &mut earlier.spec.template;
    template.spec = machine.spec.clone();
    template.spec.provider_id = None;
    let infrastructure = &mut template.spec.infrastructure_ref;
    infrastructure.kind.push_str("Template");
    (infrastructure.name).clone_from(machine.annotations().get(CLONED_FROM_ANNOTATION)?);
    let release = machine.annotations().get_key_value(RELEASE_VERSION);
    (template.metadata.annotations)
        .extend(release.map(|(key, value)| (key.clone(), value.clone())));
    let size = Size {
        desired,
        ..Size::default()
    };
    Some(new_set(&earlier, name.to_owned(), &size))
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use hostel_api::capi::condition;
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;
    use crate::deployment::plan::Owned;
    use crate::fixtures::{at, machine_spec, parse, set_condition};
    use crate::world::children;
    use crate::{deployment, set};

    /// One namespace, whose Machines are available at once and whose objects go at once.
    struct Namespace {
        deployment: MachineDeployment,
        sets: Vec<Arc<MachineSet>>,
        machines: Vec<Arc<Machine>>,
        uids: u32,
    }

    fn store<K: kube::Resource>(all: &mut Vec<Arc<K>>, mut object: K, uids: &mut u32) {
        *uids += 1;
        object.meta_mut().uid.get_or_insert(uids.to_string());
        all.retain(|it| it.name_any() != object.name_any());
        all.push(Arc::new(object));
    }

    impl Namespace {
        fn reconcile_deployment(&mut self) {
            let (sets, machines) = (self.sets.clone(), self.machines.clone());
            let taken = |name: &str| sets.iter().any(|it| it.name_any() == name);
            let written = match plan(&self.deployment, &sets, &machines, taken) {
                Some(Recovery::Adopt(sets)) => sets.into_iter().map(|it| it.1).collect(),
                Some(Recovery::Create(set)) => vec![*set],
                Some(Recovery::Wait) => Vec::new(),
                None => {
                    let owned = children(&self.deployment, &sets).into_iter();
                    let owned = Vec::from_iter(owned.map(|set| Owned {
                        set,
                        machines: children(set, &machines),
                    }));
                    let plan = deployment::plan::plan(&self.deployment, &owned, taken, at(0));
                    (self.sets).retain(|it| !plan.delete.contains(&&**it));
                    Vec::from_iter(plan.update.into_iter().map(|it| it.1).chain(plan.create))
                }
            };
            for set in written {
                store(&mut self.sets, set, &mut self.uids);
            }
        }

        fn reconcile_sets(&mut self) {
            for set in self.sets.clone() {
                let machines = self.machines.clone();
                let adopted = set::orphans::plan(&set, &machines);
                let mut written = Vec::from_iter(adopted.into_iter().map(|it| it.1));
                if written.is_empty() {
                    let taken = |name: &str| machines.iter().any(|it| it.name_any() == name);
                    let plan = set::plan::plan(&set, &children(&*set, &machines), taken, at(0));
                    self.machines.retain(|it| !plan.delete.contains(&&**it));
                    if let Some(set) = plan.set {
                        store(&mut self.sets, set, &mut self.uids);
                    }
                    written = plan.create;
                }
                for mut machine in written {
                    set_condition(&mut machine, condition::AVAILABLE, true);
                    store(&mut self.machines, machine, &mut self.uids);
                }
            }
        }

        fn names(&self) -> BTreeSet<String> {
            self.machines.iter().map(|it| it.name_any()).collect()
        }
    }

    fn disown<K: kube::Resource + Clone>(all: &mut [Arc<K>]) {
        for object in all {
            Arc::make_mut(object).meta_mut().owner_references = None;
        }
    }

    proptest! {
        #![proptest_config(hostel_testkit::proptest_config(256))]

        #[test]
        fn forced_deletions_neither_replace_nor_add_machines(
            rolls: bool,
            steps in prop::collection::vec(0..8_u8, 0..30),
        ) {
            let deployment = parse(json!({
                "metadata": {"name": "pool", "uid": "first"},
                "spec": {"clusterName": "infra", "replicas": 3, "selector": {}, "template": {"spec": machine_spec()}},
            }));
            let mut it = Namespace { deployment, sets: Vec::new(), machines: Vec::new(), uids: 0 };
            it.reconcile_deployment();
            it.reconcile_sets();
            let before = it.names();
            if rolls {
                it.deployment.spec.template.spec.bootstrap.data_secret_name = Some("newer".into());
            }
            let calm = [4, 5].repeat(20);
            for (index, step) in steps.into_iter().chain(calm).enumerate() {
                // Even steps orphan what they leave, and odd ones leave references to a gone owner.
                match step {
                    0 | 1 => it.deployment.metadata.uid = Some(format!("again-{index}")),
                    2 | 3 => it.sets.clear(),
                    4 | 6 => it.reconcile_deployment(),
                    _ => it.reconcile_sets(),
                }
                match step {
                    0 => disown(&mut it.sets),
                    2 => disown(&mut it.machines),
                    _ => {}
                }
                prop_assert!((3..=4).contains(&it.machines.len()));
                prop_assert!(rolls || it.names() == before);
            }
            prop_assert_eq!((it.sets.len(), it.machines.len()), (1, 3));
            prop_assert!(controls(&it.deployment, &*it.sets[0]));
            prop_assert_eq!(children(&*it.sets[0], &it.machines).len(), 3);
            prop_assert_eq!(it.names().is_disjoint(&before), rolls);
        }
    }
}
