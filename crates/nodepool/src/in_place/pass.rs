//! One pass over one pool: observe, plan, apply.

use std::{sync::Arc, time::Duration};

use hostel_api::{
    capi::{Machine, MachineSet, PAUSED_ANNOTATION, SKIP_REMEDIATION_ANNOTATION},
    keys,
    node_update::{self, NodeUpdate},
};
use hostel_reconcile::{Cache, Connection, Guest, Next, Object, ObjectKey, Result, Severity};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Node, Secret};
use kube::ResourceExt;
use serde_json::{Map, json};

use super::{
    Sources,
    offer::{self, MANAGER, Offer},
    plan::{Member, Outcome, Plan, Pool, plan},
};
use crate::{
    capi::{RELEASE_VERSION, handshake, is_open_invitation},
    owner::annotation,
    tokens,
};

const UNREACHABLE_RETRY: Duration = Duration::from_secs(2);

pub(super) struct Updater {
    pub sources: Sources,
    pub guest: Guest,
    pub nodes: Cache<Node>,
    pub offers: Cache<Secret>,
}

/// The objects behind a [`Member`].
type Objects = (Arc<Machine>, Option<Arc<Node>>);

impl Updater {
    /// `name` is the pool's, and so its MachineSet's.
    pub async fn reconcile(&self, name: String) -> Result<Next> {
        let key = ObjectKey::new(&self.guest.control_plane_namespace, &name);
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
        self.mark_machines(set, &pool, &plan, &objects).await?;
        for node in plan
            .tell
            .iter()
            .filter_map(|index| objects.get(*index)?.1.as_ref())
        {
            let told =
                json!({node_update::DESIRED: pool.target, node_update::OFFER: offer::name(&name)});
            let patch = json!({"metadata": {"annotations": told}});
            self.guest
                .connection
                .patch_unchanged(&**node, patch)
                .await?;
        }
        self.report(set, &pool.target, &plan.outcome).await?;
        Ok(Next::at(plan.review_at))
    }

    /// `None` for a MachineSet that does not update in place.
    fn observe(&self, set: &MachineSet) -> Option<(Pool, Vec<Objects>)> {
        let noted = |key| annotation(&set.metadata, key);
        let (target, owner) = (noted(handshake::TARGET)?, noted(keys::NODE_POOL)?);
        let machines = self
            .sources
            .machines
            .in_namespace(&self.guest.control_plane_namespace);
        // Membership is by the Machine's word: a Node can put any pool's name in its labels.
        let objects: Vec<Objects> = (machines.into_iter())
            .filter(|machine| annotation(&machine.metadata, keys::NODE_POOL) == Some(owner))
            .filter(|machine| machine.metadata.deletion_timestamp.is_none())
            .filter(|machine| !is_open_invitation(machine))
            .map(|machine| {
                (
                    machine.clone(),
                    machine.node_name().and_then(|n| self.nodes.get("", n)),
                )
            })
            .collect();
        let user_data = &set.spec.template.spec.bootstrap.data_secret_name;
        let member = |(machine, node): &Objects| Member {
            name: machine
                .node_name()
                .map_or_else(|| machine.name_any(), str::to_owned),
            boots_target: machine.spec.bootstrap.data_secret_name == *user_data,
            node: node.as_deref().map(NodeUpdate::of),
        };
        let budget = noted(handshake::MAX_UNAVAILABLE).and_then(|count| count.parse().ok());
        let pool = Pool {
            target: target.to_owned(),
            max_unavailable: budget.unwrap_or(1).max(1),
            replicas: set
                .spec
                .replicas
                .and_then(|count| count.try_into().ok())
                .unwrap_or(0),
            paused: noted(PAUSED_ANNOTATION).is_some(),
            members: objects.iter().map(member).collect(),
        };
        Some((pool, objects))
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

    async fn mark_machines(
        &self,
        set: &MachineSet,
        pool: &Pool,
        plan: &Plan,
        objects: &[Objects],
    ) -> Result<()> {
        let version = set
            .spec
            .template
            .spec
            .version
            .as_deref()
            .map(|v| v.trim_start_matches('v'));
        for (index, (member, (machine, _))) in pool.members.iter().zip(objects).enumerate() {
            let mut wanted = Vec::new();
            // One that somebody else has set stays as it is.
            if annotation(&machine.metadata, SKIP_REMEDIATION_ANNOTATION)
                .is_none_or(|by| by == MANAGER)
            {
                wanted.push((
                    SKIP_REMEDIATION_ANNOTATION,
                    plan.shielded.contains(&index).then_some(MANAGER),
                ));
            }
            if version.is_some() && member.runs(&pool.target) {
                wanted.push((RELEASE_VERSION, version));
            }
            annotate(&self.sources.management, &**machine, &wanted).await?;
        }
        Ok(())
    }

    async fn report(&self, set: &MachineSet, target: &str, outcome: &Outcome) -> Result<()> {
        let noted = |key| annotation(&set.metadata, key);
        let (current, in_progress, failed) = match outcome {
            Outcome::Finished => (Some(target), None, None),
            Outcome::InProgress(text) => (noted(handshake::CURRENT), Some(text.as_str()), None),
            Outcome::Halted(text) => (noted(handshake::CURRENT), None, Some(text.as_str())),
        };
        let wanted = [
            (handshake::CURRENT, current),
            (handshake::IN_PROGRESS, in_progress),
            (handshake::FAILED, failed),
        ];
        annotate(&self.sources.management, set, &wanted).await?;
        if let (Some(text), None) = (failed, noted(handshake::FAILED)) {
            self.sources
                .management
                .event(set, Severity::Warning, "InplaceUpgradeFailed", text);
        }
        Ok(())
    }
}

/// Sets or removes those of the annotations that differ, provided `object` is up to date.
async fn annotate<K: Object>(
    connection: &Connection,
    object: &K,
    wanted: &[(&str, Option<&str>)],
) -> Result<()> {
    let differing = wanted
        .iter()
        .filter(|(key, value)| annotation(object.meta(), key) != *value);
    let changes: Map<_, _> = differing
        .map(|(key, value)| ((*key).to_owned(), json!(value)))
        .collect();
    if !changes.is_empty() {
        connection
            .patch_unchanged(object, json!({"metadata": {"annotations": changes}}))
            .await?;
    }
    Ok(())
}
