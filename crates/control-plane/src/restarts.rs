//! What a change to a HostedCluster restarts, found by describing its components before and after.

use std::collections::{BTreeMap, BTreeSet};

use hostel_api::{hosted_cluster::HostedCluster, version::Release};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::PodTemplateSpec;
use kube::ResourceExt;
use serde_json::Value;

use crate::{
    Address, Keys, Plane, PodOptions, Role, Settings, checks, components,
    options::refuse_overrides, pods, release, settings,
};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Restart {
    pub role: Role,
    /// Each would restart it by itself.
    pub fields: Vec<String>,
}

/// Fails if the operator would refuse the change. Secrets count as different if their names are.
pub fn restarts(old: &HostedCluster, new: &HostedCluster) -> Result<Vec<Restart>, String> {
    let mut new = new.clone();
    new.status.clone_from(&old.status);
    let wanted = release::wanted(&new)?;
    let Some(running) = release::installed(old).or_else(|| old.spec.release.image.parse().ok())
    else {
        return Ok(Vec::new());
    };
    release::check_step(running.version, running.version, wanted.version)?;
    let others = single_changes(old, &new);
    // Describing a cluster makes its keys, which is most of the cost of planning a fleet.
    if others.is_empty() && running == wanted {
        return Ok(Vec::new());
    }
    let mut keys = Keys::default();
    // Nothing of a cluster that cannot be described is running.
    let Ok(before) = describe(old, &running, &mut keys) else {
        return Ok(Vec::new());
    };
    let mut restarted = BTreeMap::<Role, Vec<String>>::new();
    let release = ("spec.release".to_owned(), old.clone(), &wanted);
    for (field, changed, release) in [release]
        .into_iter()
        .chain(others.into_iter().map(|(field, it)| (field, it, &running)))
    {
        let after = describe(&changed, release, &mut keys.clone())?;
        for (role, _) in before
            .iter()
            .filter(|(role, pod)| after.get(role) != Some(pod))
        {
            restarted.entry(*role).or_default().push(field.clone());
        }
    }
    let restarted = restarted.into_iter();
    Ok(restarted
        .map(|(role, fields)| Restart { role, fields })
        .collect())
}

/// `old` with one field or annotation as `new` has it, for each that differs.
fn single_changes(old: &HostedCluster, new: &HostedCluster) -> Vec<(String, HostedCluster)> {
    let fields = |cluster: &HostedCluster| match serde_json::to_value(&cluster.spec) {
        Ok(Value::Object(fields)) => fields,
        _ => Default::default(),
    };
    let (before, after) = (fields(old), fields(new));
    let mut changes = Vec::new();
    for name in before.keys().chain(after.keys()).collect::<BTreeSet<_>>() {
        // The operator fills these in, and they never change.
        if before.get(name) == after.get(name) || name == "infraID" || name == "clusterID" {
            continue;
        }
        let mut spec = before.clone();
        spec.remove(name);
        spec.extend(after.get(name).map(|value| (name.clone(), value.clone())));
        if let Ok(spec) = serde_json::from_value(spec.into()) {
            changes.push((
                format!("spec.{name}"),
                HostedCluster {
                    spec,
                    ..old.clone()
                },
            ));
        }
    }
    let (before, after) = (old.annotations(), new.annotations());
    for name in before.keys().chain(after.keys()).collect::<BTreeSet<_>>() {
        if before.get(name) != after.get(name) {
            let mut changed = old.clone();
            let annotations = changed.annotations_mut();
            annotations.remove(name);
            annotations.extend(after.get(name).map(|value| (name.clone(), value.clone())));
            changes.push((format!("annotation {name}"), changed));
        }
    }
    changes
}

/// A pod's template holds all that restarts a process too.
fn describe(
    cluster: &HostedCluster,
    release: &Release,
    keys: &mut Keys,
) -> Result<BTreeMap<Role, PodTemplateSpec>, String> {
    let mut plane = Plane::of(cluster, Some(release))?;
    plane.pull_secret = cluster.spec.pull_secret_name().map(|_| Vec::new());
    let mut settings = Settings::of(cluster, release.version, &settings::unread)?;
    let anywhere = || Address::new("localhost", 1);
    let site = pods::site(&plane, anywhere(), anywhere());
    if !checks::may_be_orchestrated(cluster) {
        settings.cloud = None;
        plane = Plane {
            restart_date: plane.restart_date,
            ..Plane::default()
        };
    }
    *keys = (keys.complete(&settings, &site, Timestamp::UNIX_EPOCH))
        .map_err(|error| error.to_string())?;
    // A rotation takes a new key of the user's into use, and restarts the same components.
    keys.adopt_user_keys(&settings);
    let components = components(&settings, &site, keys);
    refuse_overrides(&settings.options, &components)?;
    let options = PodOptions::default();
    Ok(components
        .into_iter()
        .map(|it| (it.role, pods::template(&plane, &it, &options)))
        .collect())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::fixtures::cluster;

    fn restarted(platform: &str, mut change: Value) -> Result<Vec<String>, String> {
        let platform = json!({"type": platform});
        change["platform"] = platform.clone();
        let restarts = restarts(&cluster(json!({"platform": platform})), &cluster(change))?;
        let lines = restarts
            .iter()
            .map(|it| format!("{}: {}", it.role, it.fields.join(" ")));
        Ok(lines.collect())
    }

    #[test]
    fn each_change_restarts_what_depends_on_it() {
        assert_eq!(
            restarted("Local", json!({"sshKey": {"name": "k"}})).unwrap(),
            [""; 0]
        );
        assert_eq!(
            restarted(
                "Local",
                json!({"release": {"image": "1.34.4"}, "serviceAccountSigningKey": {"name": "k"}})
            )
            .unwrap(),
            [
                "kube-apiserver: spec.release spec.serviceAccountSigningKey",
                "kube-controller-manager: spec.release spec.serviceAccountSigningKey",
                "kube-scheduler: spec.release",
            ]
        );
        let encryption =
            json!({"secretEncryption": {"type": "aescbc", "aescbc": {"activeKey": {"name": "k"}}}});
        assert_eq!(
            restarted("Local", encryption).unwrap(),
            ["kube-apiserver: spec.secretEncryption"]
        );

        let placed = json!({"nodeSelector": {"tier": "planes"}});
        assert_eq!(restarted("Local", placed.clone()).unwrap().len(), 0);
        assert_eq!(restarted("None", placed).unwrap().len(), 5);
        let refusal = restarted("Local", json!({"release": {"image": "1.36.0"}})).unwrap_err();
        assert!(refusal.contains("one minor version at a time"));
    }
}
