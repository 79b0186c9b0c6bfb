//! Reconciles one pool: observe, plan, apply.

use std::time::Duration;

use hostel_api::{capi::MachineSet, keys};
use hostel_reconcile::{Cache, Guest, Next, ObjectKey, Result};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Node, Secret};
use kube::ResourceExt;

use super::{
    Sources,
    notes::{self, Objects},
    offer::{self, Offer},
    plan::{Outcome, Plan, Pool, plan},
};
use crate::tokens;

const UNREACHABLE_RETRY: Duration = Duration::from_secs(2);

pub(super) struct Updater {
    pub sources: Sources,
    pub guest: Guest,
    pub nodes: Cache<Node>,
    pub offers: Cache<Secret>,
}

impl Updater {
    /// `name` is the pool's, and so its MachineSet's.
    pub async fn reconcile(&self, name: String) -> Result<Next> {
        let key = ObjectKey::new(&self.guest.control_plane_namespace, &name);
        // A Node that was told without an answer takes up the budget too.
        self.guest.connection.catch_up("").await?;
        let offered = self.offers.get(keys::SYSTEM_NAMESPACE, &offer::name(&name));
        let set = self
            .sources
            .sets
            .find(&key)
            .filter(|set| set.metadata.deletion_timestamp.is_none());
        let Some((set, (pool, objects))) =
            set.as_ref().and_then(|set| Some((set, self.observe(set)?)))
        else {
            if let Some(secret) = offered.filter(|_| self.sources.sets.malformed(&key).is_none()) {
                offer::withdraw(&self.guest.connection, &secret).await?;
            }
            return Ok(Next::Idle);
        };
        // What the Nodes last said is no ground for taking another one down.
        if !self.nodes.is_live() {
            return Ok(Next::After(UNREACHABLE_RETRY));
        }
        let mut plan = plan(&pool, Timestamp::now());
        if plan.updating.is_empty() {
            if let Some(secret) = offered {
                offer::withdraw(&self.guest.connection, &secret).await?;
            }
        } else if !self.publish(set, &pool, &plan, offered.as_deref()).await? {
            plan.tell.clear();
            plan.outcome = Outcome::InProgress("waiting for the revision's user data".to_owned());
        }
        let writes = notes::writes(set, &pool, &objects, &plan);
        (writes.apply_across(&self.sources.management, Some(&self.guest.connection))).await
    }

    fn observe(&self, set: &MachineSet) -> Option<(Pool, Vec<Objects>)> {
        let namespace = &self.guest.control_plane_namespace;
        let machines = self.sources.machines.in_namespace(namespace);
        notes::observe(set, machines, |name| self.nodes.get("", name))
    }

    /// Whether there was user data to publish.
    async fn publish(
        &self,
        set: &MachineSet,
        pool: &Pool,
        plan: &Plan,
        live: Option<&Secret>,
    ) -> Result<bool> {
        let template = &set.spec.template.spec;
        let name = template
            .bootstrap
            .data_secret_name
            .as_deref()
            .unwrap_or_default();
        let secret = self
            .sources
            .secrets
            .get(&self.guest.control_plane_namespace, name);
        let Some(user_data) = secret.as_deref().and_then(tokens::user_data) else {
            return Ok(false);
        };
        let members = plan
            .updating
            .iter()
            .filter_map(|index| pool.members.get(*index));
        let offer = Offer {
            pool: &set.name_any(),
            revision: &pool.target,
            user_data,
            drain_timeout_seconds: template
                .deletion
                .as_ref()
                .and_then(|d| d.node_drain_timeout_seconds),
            nodes: members.map(|member| member.name.as_str()).collect(),
        };
        offer
            .publish(&self.guest.connection, live)
            .await
            .map(|()| true)
    }
}
