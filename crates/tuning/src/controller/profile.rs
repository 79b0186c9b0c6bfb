//! One reconcile of one node: its Profile, its startup taint and its PerformanceProfile label.

use std::time::Duration;

use hostel_api::keys;
use hostel_api::tuned::{
    NAMESPACE, Profile, ProfileConfig, ProfileSpec, ProfileStatus, ProfileText, Recommend,
    SettingState,
};
use hostel_api::tuning_status::STARTUP_TAINT;
use hostel_reconcile::{Next, ObjectKey, is_applied};
use k8s_openapi::api::core::v1::Node;
use kube::{Resource, ResourceExt};
use serde_json::{Value, json};

use super::guest::{Hosted, PERFORMANCE_LABEL, ours};
use super::management::expects_verdict;
use super::{Context, Error, label, pairs};
use crate::arguments::EDITION;
use crate::catalog::Catalog;

/// However often a hosted cluster changes its nodes, their pool is judged no more often than this.
const JUDGEMENT_GAP: Duration = Duration::from_millis(250);

pub(super) async fn reconcile(
    context: &Context,
    hosted: &Hosted,
    name: &str,
) -> Result<Next, Error> {
    if !hosted.is_current() {
        return Ok(Next::Idle);
    }
    let management = &context.management;
    let machine_pool = management.pool_of_node(&hosted.namespace, name);
    machine_pool.iter().for_each(|pool| {
        context
            .pools
            .push_after(pool.clone(), JUDGEMENT_GAP, "Profile")
    });

    let is_linux =
        |node: &Node| label(&node.metadata, "kubernetes.io/os").is_none_or(|os| os == "linux");
    let node = hosted.nodes.get("", name).filter(|node| is_linux(node));
    let mut live = hosted.profile(name);
    // The report of an earlier node of this name says nothing about this one.
    let belongs = |profile: &Profile| {
        node.iter().any(|node| {
            profile
                .owner_references()
                .iter()
                .all(|owner| Some(&owner.uid) == node.metadata.uid.as_ref())
        })
    };
    if let Some(stale) = live.take_if(|profile| !belongs(profile)) {
        hosted.connection.delete(&*stale).await?;
    }
    let Some(node) = node else {
        return Ok(Next::Idle);
    };

    // A node can label itself, so the label counts only until its Machine is known.
    let pool = machine_pool.or_else(|| {
        Some(ObjectKey::new(
            &hosted.namespace,
            label(&node.metadata, keys::NODE_POOL)?,
        ))
    });
    let record = pool
        .as_ref()
        .map(|pool| management.record(pool))
        .transpose()?
        .flatten();
    let wants_tuning = pool
        .as_ref()
        .and_then(|pool| management.pool(pool))
        .is_some_and(|pool| expects_verdict(&pool));
    let record = match record {
        None if wants_tuning && (live.is_some() || has_taint(&node, STARTUP_TAINT)) => {
            return Ok(Next::Idle);
        }
        record => record.unwrap_or_default(),
    };
    let catalog = record.catalog();
    if !hosted.knows_pods_for(&catalog) {
        return Ok(Next::Idle);
    }

    let Some(candidate) = hosted.candidates([&node], &catalog).remove(name) else {
        return Ok(Next::Idle);
    };
    let rule = catalog.choose(&candidate);
    let edition = catalog.edition(&rule.profile);
    let desired = profile(&node, rule, &catalog, &edition);
    hosted.connection.apply(&desired, live.as_deref()).await?;

    let current = live
        .as_deref()
        .filter(|live| is_applied(&desired, live))
        .and_then(|live| report(live, &edition));
    // While a node is initializing, labels that rules may match are still to come.
    let is_final = pool.is_some() && !has_taint(&node, keys::INITIALIZING_TAINT);
    if let Some(patch) = node_patch(
        &node,
        current.filter(|_| is_final),
        record.performance_name(),
    ) {
        hosted.connection.patch_unchanged(&*node, patch).await?;
    }
    Ok(Next::Idle)
}

/// The node's report, if it is on `edition`.
pub(super) fn report<'a>(profile: &'a Profile, edition: &str) -> Option<&'a ProfileStatus> {
    let is_current = profile
        .annotations()
        .get(EDITION)
        .is_some_and(|held| held == edition);
    profile
        .status
        .as_ref()
        .filter(|status| is_current && status.observed_generation == profile.metadata.generation)
}

fn profile(node: &Node, rule: Recommend, catalog: &Catalog, edition: &str) -> Profile {
    let mut metadata = ours(Some(NAMESPACE), node.name_any());
    metadata.annotations = Some(pairs([(EDITION, edition)]));
    metadata.owner_references = Some(node.owner_ref(&()).into_iter().collect());
    let provider_id = node
        .spec
        .as_ref()
        .and_then(|spec| spec.provider_id.as_deref());
    let operand = rule.operand.unwrap_or_default();
    let config = ProfileConfig {
        tuned_profile: rule.profile,
        provider_name: provider_id
            .and_then(|id| id.split("://").next())
            .map(str::to_owned),
        debug: operand.debug,
        verbosity: operand.verbosity,
        tuned_config: operand.tuned_config,
    };
    let texts = catalog.profiles.iter().map(|(name, data)| ProfileText {
        name: name.clone(),
        data: data.clone(),
    });
    Profile {
        metadata,
        spec: ProfileSpec {
            config,
            profile: texts.collect(),
        },
        status: None,
    }
}

fn has_taint(node: &Node, key: &str) -> bool {
    node.spec
        .iter()
        .flat_map(|spec| spec.taints.iter().flatten())
        .any(|taint| taint.key == key)
}

/// Opens the node to workloads once it has reported, whatever it reported.
fn node_patch(
    node: &Node,
    report: Option<&ProfileStatus>,
    performance: Option<&str>,
) -> Option<Value> {
    let mut patch = json!({});
    if report.is_some() && has_taint(node, STARTUP_TAINT) {
        let taints = node
            .spec
            .iter()
            .flat_map(|spec| spec.taints.iter().flatten());
        patch["spec"]["taints"] = json!(
            taints
                .filter(|taint| taint.key != STARTUP_TAINT)
                .collect::<Vec<_>>()
        );
    }
    let held = label(&node.metadata, PERFORMANCE_LABEL);
    let wanted = match report {
        Some(report) => performance.filter(|_| {
            report
                .settings
                .iter()
                .all(|setting| setting.state != SettingState::AwaitingReboot)
        }),
        None => performance.filter(|name| held == Some(name)),
    };
    if wanted != held {
        patch["metadata"]["labels"][PERFORMANCE_LABEL] = json!(wanted);
    }
    (patch != json!({})).then_some(patch)
}
