//! What the input does to one control plane.

use std::sync::Arc;

use hostel_api::{
    hosted_cluster::{HostedCluster, UpdateHistory, UpdateState, VersionStatus},
    node_pool::NodePool,
    version::Release,
};
use hostel_control_plane::planner::{self, Observed};
use hostel_reconcile::ObjectKey;

use crate::{
    admission::Admission,
    baseline::Baseline,
    fields,
    proposal::{Proposal, authority_config_maps, key_secrets, pruned},
    report::{Action, ClusterPlan, Reason, Restart},
};

pub(crate) fn plan(key: &ObjectKey, baseline: &Baseline, proposal: &Proposal) -> ClusterPlan {
    let mut plan = ClusterPlan {
        namespace: key.namespace.to_string(),
        name: key.name.to_string(),
        ..Default::default()
    };
    if let Err(problems) = explain(key, baseline, proposal, &mut plan) {
        plan.reasons = problems
            .iter()
            .map(|why| Action::Invalid.because(why))
            .collect();
    }
    plan.action = Action::heaviest(&plan.reasons);
    plan
}

/// Fills in `plan`, or says why the cluster is invalid.
fn explain(
    key: &ObjectKey,
    baseline: &Baseline,
    proposal: &Proposal,
    plan: &mut ClusterPlan,
) -> Result<(), Vec<String>> {
    let refusal = proposal.refusal("HostedCluster", key);
    let new = proposal
        .objects
        .clusters
        .get(key)
        .filter(|_| refusal.is_empty());
    let new = new.ok_or_else(|| refusal.to_vec())?;
    if proposal.is_pruned("HostedCluster", key) {
        plan.reasons.push(pruned(
            &*new.object,
            "it is not in the files; its data goes with it",
        )?);
        return Ok(());
    }
    let old = baseline.objects.clusters.get(key);
    let mut cluster = HostedCluster::clone(&new.object);
    let status = cluster.status.get_or_insert_default();
    if status.version.is_none() {
        status.version = old.and_then(|old| installed(&old.object));
    }
    // Pools are left out, since the planner cannot tell those that an upgrade only waits for.
    let mut observed = Observed::without_runtime(Arc::new(cluster), Vec::new());
    let release = &new.object.spec.release;
    if !observed.is_orchestrated && old.is_none_or(|old| old.object.spec.release != *release) {
        observed.unsupported_release = baseline.lacks_programs(&release.image);
    }
    let mut problems = planner::check(&observed).refusals();
    problems.extend(secret_problem(&mut observed, baseline, proposal));
    if !problems.is_empty() {
        return Err(problems);
    }
    plan.notes.extend(
        observed
            .unsupported()
            .iter()
            .map(|field| format!("{field} is not acted on")),
    );
    let Some(old) = old else {
        plan.reasons
            .push(Action::Create.because("the cluster does not exist yet"));
        return Ok(());
    };

    plan.reasons.extend(skew(key, &observed.cluster, proposal)?);
    let [was, is] =
        [old, new].map(|it| Admission::hosted_clusters().with_all_defaults(&it.document.value));
    let mut differences = fields::differences("spec", &was["spec"], &is["spec"]);
    if old.object.spec.release.image.parse::<Release>() == release.image.parse() {
        differences.retain(|it| it.path != "spec.release.image");
    }
    for secret in key_secrets(&new.object) {
        let [was, is] = [&baseline.objects, &proposal.objects]
            .map(|it| Some(&it.secrets.get(&secret)?.object.data));
        if was.is_some() && was != is {
            let configuration = new.object.spec.plane_configuration().unwrap_or_default();
            let is_reloaded = configuration.secret_names().any(|name| name == secret.name);
            let effect = if is_reloaded {
                "the API server takes without a restart"
            } else {
                "restarts the API server"
            };
            plan.reasons.push(Action::Update.because(format_args!(
                "Secret {} changed, which {effect}",
                secret.name
            )));
        }
    }
    for credential in hostel_api::hosted_cluster::controls::Rotated::ALL {
        let [was, is] = [old, new].map(|it| {
            it.object
                .metadata
                .annotations
                .as_ref()?
                .get(&credential.annotation())
        });
        if is.is_some() && was != is {
            plan.reasons.push(Action::Update.because(format_args!(
                "annotation {} changed, which rotates the {credential}",
                credential.annotation()
            )));
        }
    }
    plan.reasons.extend(
        differences
            .iter()
            .map(|it| Action::Update.because(it.redacted())),
    );
    let restarts = hostel_control_plane::restarts(&old.object, &new.object)
        .map_err(|why| vec![why.to_string()])?;
    plan.restarts
        .extend(restarts.into_iter().map(|restart| Restart {
            component: restart.role.to_string(),
            fields: restart.fields,
        }));
    // An annotation can restart a component, and is no difference in the spec.
    if plan.reasons.is_empty() && !plan.restarts.is_empty() {
        plan.reasons
            .push(Action::Update.because("metadata.annotations changed"));
    }
    Ok(())
}

fn secret_problem(
    observed: &mut Observed,
    baseline: &Baseline,
    proposal: &Proposal,
) -> Option<String> {
    for key in key_secrets(&observed.cluster) {
        if proposal.is_pruned("Secret", &key) {
            return Some(format!(
                "Secret {key} would be deleted, and the cluster still uses it"
            ));
        }
        match proposal.objects.secrets.get(&key) {
            Some(secret) => observed.user_secrets.push(secret.object.clone()),
            // Files often leave Secrets out.
            None if !baseline.is_live => return None,
            None => {}
        }
    }
    for key in authority_config_maps(&observed.cluster) {
        if proposal.is_pruned("ConfigMap", &key) {
            return Some(format!(
                "ConfigMap {key} would be deleted, and the cluster still uses it"
            ));
        }
        match proposal.objects.config_maps.get(&key) {
            Some(found) => observed.user_config_maps.push(found.object.clone()),
            None if !baseline.is_live => return None,
            None => {}
        }
    }
    observed.secret_problem()
}

/// An upgrade waits for pools that are on their way to a later version, and for others for ever.
fn skew(
    key: &ObjectKey,
    cluster: &HostedCluster,
    proposal: &Proposal,
) -> Result<Option<Reason>, Vec<String>> {
    let problem = |pools: &[NodePool]| {
        let problem = hostel_control_plane::skew_problem(cluster, &Vec::from_iter(pools))?;
        Some(format!("spec.release.image: {problem}"))
    };
    let pools = (proposal.objects.pools.iter()).filter(|(it, pool)| {
        !proposal.is_pruned("NodePool", it)
            && it.namespace == key.namespace
            && pool.object.spec.cluster_name == key.name
    });
    let mut pools = Vec::from_iter(pools.map(|(_, pool)| NodePool::clone(&pool.object)));
    let Some(today) = problem(&pools) else {
        return Ok(None);
    };
    pools.iter_mut().for_each(|pool| pool.status = None);
    match problem(&pools) {
        Some(lasting) => Err(vec![lasting]),
        None => Ok(Some(Action::Update.because(today))),
    }
}

/// A file has no status, so the release that it named is taken to have been installed.
fn installed(old: &HostedCluster) -> Option<VersionStatus> {
    let release: Release = old.spec.release.image.parse().ok()?;
    let history = vec![UpdateHistory {
        state: UpdateState::Completed,
        version: release.version.to_string(),
        ..Default::default()
    }];
    Some(VersionStatus {
        history,
        ..Default::default()
    })
}
