//! Gives each of the user's edits to `hostel plan` first, and holds what happens to nodes against its answer.

use std::collections::BTreeMap;

use hostel_api::capi::Machine;
use hostel_api::hosted_cluster::HostedCluster;
use hostel_api::manifest::{Document, Origin};
use hostel_api::node_pool::NodePool;
use hostel_api::node_update::NodeUpdate;
use hostel_plan::{Action, Baseline, Input, PlaneObjects, PoolPlan};
use hostel_reconcile::merge_patch;
use k8s_openapi::api::core::v1::{ConfigMap, Node};
use kube::ResourceExt;
use serde_json::{Value, json};

use super::Check;
use crate::fixtures::NAMESPACE;
use crate::kinds::Kind;
use crate::world::World;

pub struct Forecast {
    plan: PoolPlan,
    /// The pool's Machines when it was made, each with the revision that its node ran.
    machines: BTreeMap<String, Option<String>>,
}

/// The file whose application makes `patch` happen to `object`.
fn file<K: Kind>(object: &K, mut patch: Value) -> Document {
    let names = json!({"apiVersion": K::api_version(&()), "kind": K::kind(&()), "metadata": {"name": object.name_any()}});
    json_patch::merge(&mut patch, &names);
    Document {
        origin: Origin::default(),
        value: patch,
    }
}

impl World {
    /// `old` is `None` for an object that is about to be created.
    pub fn plan_edit<K: Kind>(&mut self, old: Option<&K>, new: &K) {
        if [HostedCluster::INDEX, NodePool::INDEX, ConfigMap::INDEX].contains(&K::INDEX) {
            let patch = merge_patch(&old.map_or(json!({}), |it| json!(it)), &json!(new));
            self.plan(vec![file(new, patch.unwrap_or(json!({})))], false);
        }
    }

    /// The user takes the pool's file away, and prunes.
    pub fn plan_deletion(&mut self, pool: &NodePool) {
        let mut others = self.store.objects.all::<NodePool>();
        others.retain(|it| it.name_any() != pool.name_any());
        let files = others.iter().map(|it| file(&**it, json!({})));
        self.plan(
            files
                .chain([file(&*self.fixtures.cluster, json!({}))])
                .collect(),
            true,
        );
    }

    fn plan(&mut self, files: Vec<Document>, prunes: bool) {
        let objects = &self.store.objects;
        let plane = PlaneObjects {
            secrets: objects.all(),
            config_maps: Vec::new(),
            deployments: objects.all(),
            sets: objects.all(),
            machines: objects.all(),
        };
        let cluster = self
            .cluster()
            .unwrap_or_else(|| self.fixtures.cluster.clone());
        let baseline =
            Baseline::of_cluster(&cluster, &objects.all(), &objects.all(), plane).unwrap();
        let input = Input::new(files, NAMESPACE).unwrap().pruning(prunes);
        let plan = hostel_plan::plan(&input, &baseline, self.store.now).unwrap();
        self.note("effect: edit planned", &plan);
        self.ledger.foresees_restart |= plan.clusters.iter().any(|it| !it.restarts.is_empty());
        for plan in plan.pools {
            let machines = self.revisions_of(&plan.name);
            let forecasts = self.ledger.forecasts.entry(plan.name.clone()).or_default();
            forecasts.push(Forecast { plan, machines });
        }
    }

    fn revisions_of(&self, pool: &str) -> BTreeMap<String, Option<String>> {
        let revision = |name: &str| NodeUpdate::of(&*self.store.objects.get::<Node>(name)?).current;
        let machines = self.store.objects.of_pool::<Machine>(pool).into_iter();
        machines
            .map(|it| (it.name_any(), revision(&it.name_any())))
            .collect()
    }

    /// Some plan since the last rest must have said so, since a controller may be acting on any of those edits.
    pub(super) fn check_foreseen(&mut self, pool: &str, what: String, says: fn(&PoolPlan) -> bool) {
        let mut forecasts = self.ledger.forecasts.get(pool).into_iter().flatten();
        if !forecasts.any(|it| says(&it.plan)) {
            self.violate(Check::AsPlanned, format!("no plan said that {what}"));
        }
    }

    /// Where every edit is followed by a rest, the numbers must be right too.
    pub(super) fn check_forecasts(&mut self) {
        for (pool, forecasts) in std::mem::take(&mut self.ledger.forecasts) {
            let deletion = forecasts.iter().find(|it| it.plan.action == Action::Delete);
            // An earlier one paused the pool or broke its configuration, and the last one undid that.
            let Forecast {
                plan,
                machines: before,
            } = deletion.or(forecasts.last()).unwrap();
            let after = self.revisions_of(&pool);
            let added = after.keys().filter(|it| !before.contains_key(*it)).count() as u32;
            let removed = before.keys().filter(|it| !after.contains_key(*it)).count() as u32;
            let updated = (before.iter())
                .filter(|(name, ran)| after.get(*name).is_some_and(|runs| runs != *ran));
            let seen = [added, removed, updated.count() as u32];
            let rolled = if plan.waves > 0 { plan.nodes } else { 0 };
            let said = match plan.action {
                Action::Replace => [rolled, rolled, 0],
                Action::InPlace => [0, 0, rolled],
                _ => [plan.added, plan.removed, 0],
            };
            self.count("effect: plan's numbers compared");
            if seen != said
                || plan.disruptive != (seen[1] + seen[2] > 0 || plan.action == Action::Delete)
            {
                self.violate(
                    Check::AsPlanned,
                    format!("{seen:?} nodes were added, removed and updated for {plan:?}"),
                );
            }
        }
    }
}
