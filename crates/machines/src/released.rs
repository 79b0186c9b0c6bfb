//! The settled fleets of a release. If a test here fails, an upgrade would disturb users' nodes.

use std::sync::Arc;

use hostel_api::capi::{Machine, MachineDeployment, MachineSet};
use hostel_testkit::released::{Stored, management, now};
use kube::ResourceExt;

use crate::world::children;
use crate::{deployment, set};

fn all<K: Stored>() -> Vec<Arc<K>> {
    management().into_iter().map(Arc::new).collect()
}

#[test]
fn no_deployment_rolls() {
    let (sets, machines) = (all::<MachineSet>(), all::<Machine>());
    for parent in management::<MachineDeployment>() {
        let with_machines = |set| deployment::plan::Owned {
            set,
            machines: children(set, &machines),
        };
        let owned = Vec::from_iter(children(&parent, &sets).into_iter().map(with_machines));
        let taken = |name: &str| sets.iter().any(|it| it.name_any() == name);
        let plan = deployment::plan::plan(&parent, &owned, taken, now());
        assert!(
            plan.create.is_none() && plan.update.is_empty() && plan.delete.is_empty(),
            "{plan:#?}"
        );
    }
}

#[test]
fn no_set_makes_changes_or_deletes_a_machine() {
    let machines = all::<Machine>();
    for parent in management::<MachineSet>() {
        let taken = |name: &str| machines.iter().any(|it| it.name_any() == name);
        let plan = set::plan::plan(&parent, &children(&parent, &machines), taken, now());
        assert!(
            plan.create.is_empty() && plan.update.is_empty() && plan.delete.is_empty(),
            "{plan:#?}"
        );
        assert_eq!(plan.set, None);
    }
}
