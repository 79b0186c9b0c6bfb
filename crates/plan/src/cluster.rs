//! What the input does to one control plane.

use hostel_api::{
    hosted_cluster::{HostedCluster, UpdateHistory, UpdateState, VersionStatus},
    node_pool::NodePool,
    version::Release,
};
use hostel_reconcile::ObjectKey;

use crate::{
    baseline::Baseline,
    fields::{self, Difference},
    proposal::Proposal,
    report::{Action, ClusterPlan, Reason, Restart},
};

pub(crate) fn plan(key: &ObjectKey, baseline: &Baseline, proposal: &Proposal) -> ClusterPlan {
    let mut reasons = reasons(key, baseline, proposal);
    let mut restarts = Vec::new();
    let versions = (baseline.objects.clusters.get(key)).zip(proposal.objects.clusters.get(key));
    if let Some((old, new)) = versions.filter(|_| Action::heaviest(&reasons) != Action::Invalid) {
        match hostel_control_plane::restarts(&old.object, &new.object) {
            Ok(found) => restarts.extend(found.into_iter().map(|restart| Restart {
                component: restart.role.to_string(),
                fields: restart.fields,
            })),
            Err(refusal) => reasons = vec![Action::Invalid.because(refusal)],
        }
    }
    // An annotation can restart a component, and is no difference in the spec.
    if reasons.is_empty() && !restarts.is_empty() {
        reasons.push(Action::Update.because("metadata.annotations changed"));
    }
    ClusterPlan {
        namespace: key.namespace.to_string(),
        name: key.name.to_string(),
        action: Action::heaviest(&reasons),
        reasons,
        restarts,
    }
}

fn reasons(key: &ObjectKey, baseline: &Baseline, proposal: &Proposal) -> Vec<Reason> {
    let refusal = proposal.refusal("HostedCluster", key);
    let Some(new) = proposal
        .objects
        .clusters
        .get(key)
        .filter(|_| refusal.is_empty())
    else {
        return refusal
            .iter()
            .map(|why| Action::Invalid.because(why))
            .collect();
    };
    let old = baseline.objects.clusters.get(key);
    let mut cluster = HostedCluster::clone(&new.object);
    let status = cluster.status.get_or_insert_default();
    if status.version.is_none() {
        status.version = old.and_then(|old| installed(&old.object));
    }
    let problems = hostel_control_plane::problems(&cluster);
    if !problems.is_empty() {
        return problems
            .iter()
            .map(|why| Action::Invalid.because(why))
            .collect();
    }
    let Some(old) = old else {
        return vec![Action::Create.because("the cluster does not exist yet")];
    };
    let describe = |difference: Difference| match difference.path.as_str() {
        "spec.release.image" => Action::Update.because(difference),
        _ => Action::Update.because(difference.without_values()),
    };
    let (old, new) = (&old.document.value["spec"], &new.document.value["spec"]);
    let differences = fields::differences("spec", old, new).into_iter();
    let skew = skew(key, &cluster, proposal);
    skew.into_iter().chain(differences.map(describe)).collect()
}

/// An upgrade waits for pools that are on their way to a later version, and for others for ever.
fn skew(key: &ObjectKey, cluster: &HostedCluster, proposal: &Proposal) -> Option<Reason> {
    let problem = |pools: &[NodePool]| {
        let problem = hostel_control_plane::skew_problem(cluster, &Vec::from_iter(pools))?;
        Some(format!("spec.release.image: {problem}"))
    };
    let pools = (proposal.objects.pools.iter()).filter(|(it, pool)| {
        it.namespace == key.namespace && pool.object.spec.cluster_name == key.name
    });
    let mut pools = Vec::from_iter(pools.map(|(_, pool)| NodePool::clone(&pool.object)));
    let today = problem(&pools)?;
    pools.iter_mut().for_each(|pool| pool.status = None);
    Some(match problem(&pools) {
        Some(lasting) => Action::Invalid.because(lasting),
        None => Action::Update.because(today),
    })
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
