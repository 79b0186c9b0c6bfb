//! One reconcile of one pool: observe, judge, write.

use std::collections::BTreeSet;
use std::sync::Arc;

use hostel_api::capi::Machine;
use hostel_api::conditions;
use hostel_api::tuning_status::{ROLE_GENERATED, ROLE_VERDICT, Verdict};
use hostel_reconcile::{Connection, Next, ObjectKey};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{ConfigMap, Node};
use kube::ResourceExt;
use tokio::task::spawn_blocking;

use super::guest::Hosted;
use super::{Context, Error, label, profile, stored};
use crate::arguments::{EDITION, REPORTED_LINE};
use crate::catalog::{Candidate, Catalog};
use crate::generated::Generated;
use crate::judge::{self, Case, Member};
use crate::target::Target;

const INSTANCE_TYPE: &str = "node.kubernetes.io/instance-type";

pub(super) async fn reconcile(context: &Context, key: ObjectKey) -> Result<Next, Error> {
    let management = &context.management;
    let writer = Writer {
        connection: &management.connection,
        pool: &key,
        live: management.config_maps(&key),
    };
    let inputs = stored::inputs(&writer.live);
    let pool = management.pool(&key);
    let record = management
        .record(&key)?
        .unwrap_or_else(|| stored::recover_record(&writer.live));
    if inputs.texts.is_empty()
        && pool.as_ref().is_none_or(|pool| {
            pool.spec.tuning_config.is_empty() || pool.metadata.deletion_timestamp.is_some()
        })
    {
        return writer.withdraw().await;
    }
    // The copies may be missing for a moment, and the pool may be unreadable. Neither asks for the tuning to go.
    let Some(pool) = pool.filter(|_| !inputs.texts.is_empty()) else {
        return writer.generated(&record.generated).await;
    };

    let standing = record.generated.clone();
    let verdict = writer
        .named(&stored::verdict_name(&key.name))
        .and_then(Verdict::read);
    let mut case = Case {
        target: Target::of(&pool),
        inputs,
        pool_is_updating: pool
            .status
            .iter()
            .any(|status| conditions::is_true(&status.conditions, "UpdatingConfig")),
        conditions: verdict
            .map(|verdict| verdict.conditions)
            .unwrap_or_default(),
        ..Case::default()
    };
    // Evaluation is bounded, but a large profile would still hold up other pools.
    let listed = BTreeSet::from_iter(pool.spec.tuning_config.iter().map(|it| &it.name)).len();
    let case = spawn_blocking(move || {
        if judge::lacks_copies(&record, &case, listed) {
            return None;
        }
        (case.record, case.refusal) =
            judge::accept(record, &case.inputs, &case.target, Timestamp::now());
        Some(case)
    });
    let Some(mut case) = case.await? else {
        return writer.generated(&standing).await;
    };

    let machines = management.machines(&key);
    if !machines.is_empty() {
        let catalog = case.record.catalog();
        // What the nodes want cannot be told now. The hosted cluster calls back when it can.
        let Some(hosted) = context
            .hosted(&key.namespace)
            .filter(|hosted| hosted.knows_pods_for(&catalog))
        else {
            return writer.generated(&standing).await;
        };
        // It takes as long as the cluster has pods.
        case.members = spawn_blocking(move || members(&machines, &hosted, &catalog)).await?;
    }
    let judgement = spawn_blocking(move || judge::judge(&case, Timestamp::now())).await?;
    writer.generated(&judgement.record.generated).await?;
    writer.apply(&stored::verdict(&key, &judgement)?).await?;
    Ok(Next::at(judgement.review_at))
}

fn members(machines: &[Arc<Machine>], hosted: &Hosted, catalog: &Catalog) -> Vec<Member> {
    let nodes: Vec<_> = (machines.iter())
        .map(|machine| hosted.nodes.get("", machine.node_name()?))
        .collect();
    let candidates = hosted.candidates(nodes.iter().flatten(), catalog);
    std::iter::zip(machines, &nodes)
        .map(|(machine, node)| {
            let candidate = machine.node_name().and_then(|name| candidates.get(name));
            member(machine, node.as_deref().zip(candidate), hosted, catalog)
        })
        .collect()
}

/// A Machine that has no node yet counts too, or the first node to join would decide for all.
fn member(
    machine: &Machine,
    node: Option<(&Node, &Candidate)>,
    hosted: &Hosted,
    catalog: &Catalog,
) -> Member {
    let mut member = Member {
        name: machine
            .node_name()
            .map_or_else(|| machine.name_any(), str::to_owned),
        joined: machine
            .creation_timestamp()
            .map(|time| time.0)
            .unwrap_or_default(),
        profile: catalog.pool_profile().to_owned(),
        ..Member::default()
    };
    if let Some((node, candidate)) = node {
        member.profile = catalog.choose(candidate).profile;
        member.instance_type = label(&node.metadata, INSTANCE_TYPE).map(str::to_owned);
        member.edition = node.annotations().get(EDITION).cloned();
        member.line = node.annotations().get(REPORTED_LINE).cloned();
        let edition = catalog.edition(&member.profile);
        member.status = hosted
            .profile(&member.name)
            .and_then(|it| profile::report(&it, &edition).cloned());
    }
    member
}

struct Writer<'a> {
    connection: &'a Connection,
    pool: &'a ObjectKey,
    live: Vec<Arc<ConfigMap>>,
}

impl Writer<'_> {
    fn named(&self, name: &str) -> Option<&ConfigMap> {
        self.live
            .iter()
            .map(Arc::as_ref)
            .find(|map| map.metadata.name.as_deref() == Some(name))
    }

    async fn apply(&self, map: &ConfigMap) -> Result<bool, Error> {
        Ok(self
            .connection
            .apply(map, self.named(&map.name_any()))
            .await?
            .is_some())
    }

    async fn generated(&self, wanted: &Generated) -> Result<Next, Error> {
        for map in stored::generated(self.pool, wanted) {
            if self.apply(&map).await? {
                tracing::info!(
                    "wrote ConfigMap {} for the tuning of pool {}",
                    ObjectKey::of(&map),
                    self.pool.name
                );
            }
        }
        for map in &self.live {
            if stored::has_role(map, ROLE_GENERATED) && !wanted.contains_key(&map.name_any()) {
                self.connection.delete(&**map).await?;
            }
        }
        Ok(Next::Idle)
    }

    /// The verdict goes last, because the pool starts no rollout while it is there.
    async fn withdraw(&self) -> Result<Next, Error> {
        self.generated(&Generated::new()).await?;
        for map in self
            .live
            .iter()
            .filter(|map| stored::has_role(map, ROLE_VERDICT))
        {
            self.connection.delete(&**map).await?;
        }
        Ok(Next::Idle)
    }
}
