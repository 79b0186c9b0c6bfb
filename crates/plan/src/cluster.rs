//! What the input does to one control plane.

use hostel_api::{
    hosted_cluster::{HostedCluster, UpdateHistory, UpdateState, VersionStatus},
    version::Release,
};
use hostel_reconcile::ObjectKey;

use crate::{
    baseline::Baseline,
    fields::{self, Difference},
    proposal::Proposal,
    report::{Action, ClusterPlan, Reason},
};

pub(crate) fn plan(key: &ObjectKey, baseline: &Baseline, proposal: &Proposal) -> ClusterPlan {
    let reasons = reasons(key, baseline, proposal);
    ClusterPlan {
        namespace: key.namespace.to_string(),
        name: key.name.to_string(),
        action: Action::heaviest(&reasons),
        reasons,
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
    fields::differences("spec", old, new)
        .into_iter()
        .map(describe)
        .collect()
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
