//! What the planners give a pool's nodes, on one side of a plan.

use std::{rc::Rc, sync::Arc};

use hostel_api::{
    capi::{CLONED_FROM_ANNOTATION, Machine},
    node_pool::NodePool,
};
use hostel_nodepool::{revision::Revision, tokens};
use hostel_reconcile::named;
use hostel_tuning::Preview;
use kube::ResourceExt;

use crate::running::Running;

pub(super) struct Target {
    /// `None` for a pool whose configuration is broken and whose nodes cannot be asked.
    pub revision: Option<Rc<Revision>>,
    pub template: Option<String>,
    pub tuning: Rc<Preview>,
    /// `None` offline, and where users bring the machines.
    pub size: Option<i32>,
    pub is_paused: bool,
    /// Whether some node runs another revision than this.
    pub has_outdated_nodes: bool,
}

impl Target {
    /// How many machines need no replacing, as when an unfinished rollout is taken back.
    /// `template` is taken for those that do not say which one they came from.
    pub fn machines_on_it(
        &self,
        pool: &NodePool,
        running: &Running,
        template: Option<&String>,
    ) -> u32 {
        let Some(revision) = &self.revision else {
            return 0;
        };
        let user_data = Some(tokens::user_data_secret_name(
            &pool.name_any(),
            &revision.id(),
        ));
        let is_on_it = |machine: &&Arc<Machine>| {
            let cloned_from = machine.annotations().get(CLONED_FROM_ANNOTATION);
            machine.spec.bootstrap.data_secret_name == user_data
                && cloned_from.or(template) == self.template.as_ref()
        };
        running.machines().filter(is_on_it).count() as u32
    }

    /// Whether an InPlace pool's MachineSet has this revision already, and all its nodes too.
    pub fn is_offered_to(&self, pool: &NodePool, running: &Running) -> bool {
        let name = pool.name_any();
        let wanted =
            (self.revision.as_ref()).map(|it| tokens::user_data_secret_name(&name, &it.id()));
        let set = named(&running.owned.sets, &name);
        !self.has_outdated_nodes
            && set.is_some_and(|it| it.spec.template.spec.bootstrap.data_secret_name == wanted)
    }
}
