//! In which waves the ClusterPolicies would upgrade the clusters.

use std::collections::{BTreeMap, BTreeSet};

use hostel_api::{
    hosted_cluster::policies::UpgradeState,
    version::{KubeVersion, Release},
};
use hostel_control_plane::waves::{Member, statuses};
use hostel_reconcile::{ObjectKey, OfCluster};
use jiff::Timestamp;

use crate::{baseline::Baseline, proposal::Proposal, report::Wave};

fn version(image: &str) -> Option<KubeVersion> {
    image.parse().ok().map(|it: Release| it.version)
}

/// The clusters whose own version the input changes, or that of one of their pools.
pub(crate) fn upgraded(baseline: &Baseline, proposal: &Proposal) -> BTreeSet<ObjectKey> {
    let (old, new) = (&baseline.objects, &proposal.objects);
    let clusters = new.clusters.iter().filter(|(key, it)| {
        old.clusters.get(key).is_some_and(|was| {
            version(&was.object.spec.release.image) != version(&it.object.spec.release.image)
        })
    });
    let pools = new.pools.iter().filter(|(key, it)| {
        old.pools.get(key).is_some_and(|was| {
            version(&was.object.spec.release.image) != version(&it.object.spec.release.image)
        })
    });
    clusters
        .map(|(key, _)| key.clone())
        .chain(pools.map(|(_, it)| it.object.cluster()))
        .collect()
}

pub(crate) fn plan(baseline: &Baseline, proposal: &Proposal, now: Timestamp) -> Vec<Wave> {
    let objects = &proposal.objects;
    let policies = Vec::from_iter(objects.policies.values().map(|it| it.object.clone()));
    if policies.is_empty() {
        return Vec::new();
    }
    let (upgraded, mut pools) = (upgraded(baseline, proposal), BTreeMap::<_, Vec<_>>::new());
    for pool in objects.pools.values() {
        pools
            .entry(pool.object.cluster())
            .or_default()
            .push(pool.object.clone());
    }
    let staying = objects
        .clusters
        .iter()
        .filter(|(key, _)| !proposal.is_pruned("HostedCluster", key));
    let members = staying.map(|(key, it)| {
        let mut member = Member::of(&it.object, pools.get(key).map_or(&[], Vec::as_slice), now);
        // Files have no status to be behind.
        if !baseline.is_live && upgraded.contains(key) {
            member.behind = Some("the new release".to_owned());
        }
        (it.object.clone(), member)
    });
    let mut waves = BTreeMap::new();
    for (cluster, status) in statuses(members.collect(), &policies, now).0 {
        let (Some(status), ObjectKey { namespace, name }) = (status, ObjectKey::of(&*cluster))
        else {
            continue;
        };
        let wave = waves
            .entry((namespace.clone(), status.policy.clone(), status.wave))
            .or_insert(Wave {
                namespace,
                policy: status.policy,
                number: status.wave,
                clusters: Vec::new(),
                waits_for: (status.state == UpgradeState::Waiting).then_some(status.message),
            });
        wave.clusters.push(name);
    }
    waves.into_values().collect()
}
