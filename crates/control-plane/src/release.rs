//! Which release a control plane may move to.

use hostel_api::{
    hosted_cluster::{HostedCluster, VersionStatus},
    node_pool::NodePool,
    version::{KubeVersion, MAX_SKEW, Release},
};
use kube::ResourceExt;

fn versions(cluster: &HostedCluster) -> Option<&VersionStatus> {
    cluster.status.as_ref()?.version.as_ref()
}

/// The release that the plane last started, whose format its data may already have.
pub(crate) fn installed(cluster: &HostedCluster) -> Option<Release> {
    let versions = versions(cluster)?;
    let image = versions.desired.image.parse::<Release>().ok();
    Some(Release {
        version: versions.history.first()?.version.parse().ok()?,
        repository: image.and_then(|release| release.repository),
    })
}

fn completed(cluster: &HostedCluster) -> Option<KubeVersion> {
    versions(cluster)?.current().parse().ok()
}

/// Whether some components may still run another version.
pub(crate) fn is_upgrade(cluster: &HostedCluster, release: &Release) -> bool {
    completed(cluster).is_some_and(|version| version != release.version)
}

/// The release that the spec asks for, if the plane can go there.
pub(crate) fn wanted(cluster: &HostedCluster) -> Result<Release, String> {
    let release = cluster.spec.release.image.parse::<Release>();
    let release = release.map_err(|error| error.to_string())?;
    if let Some(Release { version, .. }) = installed(cluster) {
        check_step(
            version,
            completed(cluster).unwrap_or(version),
            release.version,
        )?;
    }
    Ok(release)
}

pub(crate) fn check_step(
    installed: KubeVersion,
    completed: KubeVersion,
    wanted: KubeVersion,
) -> Result<(), String> {
    if wanted.minor < installed.minor {
        Err(format!(
            "a control plane cannot go back from {installed} to {wanted}; restore the earlier value"
        ))
    } else if wanted.minor > completed.minor + 1 {
        Err(format!(
            "a control plane moves one minor version at a time; go from {completed} to 1.{} first",
            completed.minor + 1
        ))
    } else {
        Ok(())
    }
}

/// Why the move to a later minor version that the spec asks for must wait for a pool. `pools` are
/// those of the cluster's namespace.
pub fn skew_problem(cluster: &HostedCluster, pools: &[&NodePool]) -> Option<String> {
    let wanted = wanted(cluster).ok()?.version;
    if wanted.minor <= installed(cluster)?.version.minor {
        return None;
    }
    let ours = (pools.iter()).filter(|pool| pool.spec.cluster_name == cluster.name_any());
    let behind = ours.filter_map(|pool| {
        let oldest =
            oldest_version(pool).filter(|it| it.minor.saturating_add(MAX_SKEW) < wanted.minor)?;
        Some(format!("NodePool {} ({oldest})", pool.name_any()))
    });
    let behind: Vec<_> = behind.collect();
    (!behind.is_empty()).then(|| {
        format!(
            "{wanted} would leave {} more than {MAX_SKEW} minor versions behind; the upgrade starts once all nodes run 1.{} or later",
            behind.join(", "),
            wanted.minor - MAX_SKEW
        )
    })
}

/// Of the nodes that it has and those that it would make.
fn oldest_version(pool: &NodePool) -> Option<KubeVersion> {
    let status = pool.status.iter();
    let nodes = (status.clone().flat_map(|it| &it.nodes_info)).flat_map(|it| &it.node_versions);
    let releases = (status.flat_map(|status| &status.version))
        .chain(nodes.map(|nodes| &nodes.ocp_version))
        .chain([&pool.spec.release.image]);
    releases
        .filter_map(|text| Some(text.parse::<Release>().ok()?.version))
        .min()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::fixtures::cluster;

    fn from_1_32(image: &str) -> HostedCluster {
        let mut cluster = cluster(json!({"release": {"image": image}}));
        let entry = json!({"state": "Completed", "version": "1.32.3", "image": "1.32.3", "verified": false});
        let version = json!({"desired": {"image": "", "version": ""}, "observedGeneration": 1, "history": [entry]});
        cluster.status = serde_json::from_value(json!({"version": version})).unwrap();
        cluster
    }

    #[test]
    fn versions_move_forward_one_minor_at_a_time() {
        assert_eq!(
            ["1.31.4", "1.32.2", "1.33.4", "1.34.3"].map(|image| wanted(&from_1_32(image)).is_ok()),
            [false, true, true, false]
        );
    }

    #[test]
    fn an_upgrade_waits_for_the_oldest_nodes_of_the_clusters_own_pools() {
        let problem = |image: &str, owner: &str, asked: &str, running: &str| {
            let spec = json!({
                "clusterName": owner, "release": {"image": asked},
                "management": {"upgradeType": "Replace"}, "platform": {"type": "Local"},
            });
            let pool =
                json!({"metadata": {"name": "old"}, "spec": spec, "status": {"version": running}});
            skew_problem(&from_1_32(image), &[&serde_json::from_value(pool).unwrap()])
        };
        for (asked, running) in [("1.29.4", "1.32.3"), ("1.32.3", "1.29.4")] {
            let refusal = problem("1.33.4", "demo", asked, running).unwrap();
            assert!(refusal.contains("NodePool old (1.29.4)") && refusal.contains("1.30 or later"));
        }
        assert_eq!(problem("1.33.4", "demo", "1.30.3", "1.30.3"), None);
        assert_eq!(problem("1.33.4", "demo-2", "1.29.4", "1.29.4"), None);
        assert_eq!(problem("1.32.4", "demo", "1.28.0", "1.28.0"), None);
    }
}
