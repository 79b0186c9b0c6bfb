//! What a NUMAResourcesOperator must satisfy on any platform, and the defaults of its groups.

use std::{collections::HashMap, time::Duration};

use hostel_api::{
    duration,
    numa::{NodeGroup, NodeGroupConfig, NumaOperator, NumaOperatorSpec},
};
use kube::ResourceExt;

use crate::{
    exporter::{Fingerprinting, TopologyManager},
    platform::{MAY_BE_EMPTY, Pool, invalid},
    progress::Fault,
};

const PAUSE: &str = "config.numa-operator.openshift.io/pause-reconciliation";
const MULTIPLE_POOLS: &str = "config.node.openshift-kni.io/multiple-pools-per-tree";
/// Annotations of a group, for pools whose kubelets are configured where the operator cannot see.
const POLICY: &str = "hostel.dev/topology-manager-policy";
const SCOPE: &str = "hostel.dev/topology-manager-scope";
const ANNOTATIONS: [(&str, &[&str]); 3] = [
    (
        POLICY,
        &["none", "best-effort", "restricted", "single-numa-node"],
    ),
    (SCOPE, &["container", "pod"]),
    (MAY_BE_EMPTY, &["true", "false"]),
];
const MAX_ANNOTATIONS: usize = 8;

/// A group's `config`, understood.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Settings {
    /// With its defaults.
    pub config: NodeGroupConfig,
    /// Zero for no periodic reports.
    pub period: Duration,
    pub on_change: bool,
    pub fingerprinting: Fingerprinting,
    pub publish: bool,
}

fn is_enabled(operator: &NumaOperator, annotation: &str) -> bool {
    operator
        .annotations()
        .get(annotation)
        .is_some_and(|value| value == "enabled")
}

pub(super) fn is_paused(operator: &NumaOperator) -> bool {
    is_enabled(operator, PAUSE)
}

/// Returns the settings of each group.
pub(super) fn check(spec: &NumaOperatorSpec) -> Result<Vec<Settings>, Fault> {
    if spec
        .image_spec
        .as_ref()
        .is_some_and(|image| !image.is_empty())
    {
        let problem =
            "spec.imageSpec is not supported, because the exporter is hostel's own; remove it";
        return Err(Fault::new("CustomUserImage", problem));
    }
    let mut named = HashMap::new();
    let mut all = Vec::new();
    for (index, group) in spec.node_groups.iter().enumerate() {
        let problem = match (
            group.pool_name.as_deref(),
            &group.machine_config_pool_selector,
        ) {
            (None, None) => Some("names no pool; set poolName".to_owned()),
            (Some(_), Some(_)) => {
                Some("has both poolName and machineConfigPoolSelector; remove one".to_owned())
            }
            (Some(""), None) => Some("has an empty poolName; name a pool".to_owned()),
            (Some(name), None) => (named.insert(name, index)).map(|earlier| {
                format!("names pool {name:?}, as group {earlier} does; give a pool one group")
            }),
            (None, Some(_)) => None,
        };
        let checked = problem.map_or_else(|| settings(group), Err);
        all.push(checked.map_err(|problem| invalid(index, problem))?);
    }
    Ok(all)
}

fn settings(group: &NodeGroup) -> Result<Settings, String> {
    let count = group.annotations.len();
    if count > MAX_ANNOTATIONS {
        return Err(format!(
            "has {count} annotations; keep at most {MAX_ANNOTATIONS}"
        ));
    }
    for (key, allowed) in ANNOTATIONS {
        if group
            .annotations
            .get(key)
            .is_some_and(|value| !allowed.contains(&value.as_str()))
        {
            return Err(format!(
                "has an unknown value for {key}; choose one of {}",
                allowed.join(", ")
            ));
        }
    }
    let mut config = group.config.clone().unwrap_or_default();
    let or = |field: &mut Option<String>, default: &str| {
        field.get_or_insert_with(|| default.to_owned()).clone()
    };
    let period = duration::parse(&or(&mut config.info_refresh_period, "10s"))
        .map_err(|error| format!("has a wrong config.infoRefreshPeriod: {error}"))?;
    let mode = or(&mut config.info_refresh_mode, "Periodic");
    let fingerprinting =
        match or(&mut config.pods_fingerprinting, "EnabledExclusiveResources").as_str() {
            "Disabled" => Fingerprinting::Off,
            "Enabled" => Fingerprinting::All,
            _ => Fingerprinting::Exclusive,
        };
    Ok(Settings {
        period: if mode == "Events" {
            Duration::ZERO
        } else {
            period
        },
        on_change: mode != "Periodic",
        fingerprinting,
        publish: or(&mut config.info_refresh_pause, "Disabled") == "Disabled",
        config,
    })
}

/// The group's annotations, else what the platform found.
pub(super) fn topology_manager(group: &NodeGroup, pool: &Pool) -> TopologyManager {
    let found = &pool.topology_manager;
    TopologyManager {
        policy: group
            .annotations
            .get(POLICY)
            .unwrap_or(&found.policy)
            .clone(),
        scope: group.annotations.get(SCOPE).unwrap_or(&found.scope).clone(),
    }
}

/// The one fault that does not keep exporters from being deployed.
pub(super) fn several_pools(operator: &NumaOperator, pools: &[Pool]) -> Option<Fault> {
    let has_selector = |pool: &Pool| operator.spec.node_groups[pool.group].pool_name.is_none();
    let pair = pools
        .windows(2)
        .find(|pair| pair[0].group == pair[1].group && has_selector(&pair[0]))?;
    let problem = format!(
        "selects several pools, {} and {} among them; give each a group, or annotate this resource with {MULTIPLE_POOLS}=enabled",
        pair[0].name, pair[1].name
    );
    (!is_enabled(operator, MULTIPLE_POOLS)).then(|| invalid(pair[0].group, problem))
}

/// What is accepted but has no effect.
pub(super) fn unsupported(spec: &NumaOperatorSpec) -> Vec<String> {
    let mut fields = Vec::new();
    for (index, group) in spec.node_groups.iter().enumerate() {
        let is_known = |key: &&String| ANNOTATIONS.iter().any(|(known, _)| known == *key);
        let unknown = group.annotations.keys().filter(|key| !is_known(key));
        fields.extend(unknown.map(|key| format!("spec.nodeGroups[{index}].annotations[{key}]")));
    }
    for (index, pods) in spec.pod_excludes.iter().enumerate() {
        if pods.namespace.is_empty() || pods.name.is_empty() {
            fields.push(format!(
                "spec.podExcludes[{index}] (it needs a namespace and a name; * matches any)"
            ));
        }
    }
    fields
}
