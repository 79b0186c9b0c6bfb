//! OpenShift, whose pools are MachineConfigPools.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use async_trait::async_trait;
use hostel_api::numa::NodeGroup;
use hostel_reconcile::{Cache, Connection};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{LabelSelector, LabelSelectorRequirement};
use kube::{
    CustomResource, ResourceExt,
    core::{Selector, SelectorExt},
};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Platform, Pool, choices, invalid};
use crate::{
    exporter::TopologyManager,
    progress::Fault,
    singleton::{Wake, follow},
};

/// The pool whose label the nodes of other pools often have too.
const WORKER: &str = "worker";

#[derive(CustomResource, Clone, Debug, Default, Serialize, Deserialize)]
#[kube(
    group = "machineconfiguration.openshift.io",
    version = "v1",
    kind = "MachineConfigPool",
    schema = "disabled"
)]
#[serde(rename_all = "camelCase", default)]
pub struct PoolSpec {
    node_selector: Option<LabelSelector>,
    paused: bool,
}

#[derive(CustomResource, Clone, Debug, Default, Serialize, Deserialize)]
#[kube(
    group = "machineconfiguration.openshift.io",
    version = "v1",
    kind = "KubeletConfig",
    schema = "disabled"
)]
#[serde(rename_all = "camelCase", default)]
pub struct KubeletConfigSpec {
    machine_config_pool_selector: Option<LabelSelector>,
    kubelet_config: Value,
}

#[derive(CustomResource, Clone, Debug, Serialize, Deserialize)]
#[kube(
    group = "config.openshift.io",
    version = "v1",
    kind = "Infrastructure",
    status = "Value",
    schema = "disabled"
)]
pub struct InfrastructureSpec {}

impl Infrastructure {
    pub(super) fn has_external_control_plane(&self) -> bool {
        (self.status.as_ref()).is_some_and(|status| status["controlPlaneTopology"] == "External")
    }
}

pub(super) struct OpenShift {
    pools: Cache<MachineConfigPool>,
    kubelet_configs: Cache<KubeletConfig>,
}

impl OpenShift {
    pub fn new(cluster: &Connection) -> Self {
        Self {
            pools: cluster.cache(),
            kubelet_configs: cluster.cache(),
        }
    }

    /// Of several KubeletConfigs, the newest is the one in force.
    fn topology_manager(&self, pool: &MachineConfigPool) -> TopologyManager {
        let selects = |config: &Arc<KubeletConfig>| {
            let selector = config
                .spec
                .machine_config_pool_selector
                .clone()
                .map(Selector::try_from);
            matches!(selector, Some(Ok(it)) if !it.selects_all() && it.matches(pool.labels()))
        };
        let configs = self.kubelet_configs.all().into_iter().filter(selects);
        let newest = configs.max_by_key(|config| config.creation_timestamp());
        newest
            .map(|config| TopologyManager::of(&config.spec.kubelet_config))
            .unwrap_or_default()
    }
}

#[async_trait]
impl Platform for OpenShift {
    async fn follow(&self, wake: &Wake) {
        tokio::join!(
            follow(&self.pools, wake),
            follow(&self.kubelet_configs, wake)
        );
    }

    fn resolve(&self, groups: &[NodeGroup], _: &BTreeSet<String>) -> Result<Vec<Pool>, Fault> {
        let all = self.pools.all();
        let (mut pools, mut taken) = (Vec::new(), BTreeMap::new());
        for (index, group) in groups.iter().enumerate() {
            for found in chosen(index, group, &all)? {
                let name = found.name_any();
                if let Some(earlier) = taken.insert(name.clone(), index) {
                    let problem = format!(
                        "takes MachineConfigPool {name}, as group {earlier} does; give a pool one group"
                    );
                    return Err(invalid(index, problem));
                }
                let nodes = found.spec.node_selector.clone().filter(|it| !is_empty(it)).ok_or_else(|| {
                    invalid(index, format_args!("takes MachineConfigPool {name}, which has no nodeSelector; give it one"))
                })?;
                pools.push(Pool {
                    group: index,
                    name,
                    nodes,
                    topology_manager: self.topology_manager(found),
                    paused: Some(found.spec.paused),
                });
            }
        }
        separate_workers(&mut pools);
        Ok(pools)
    }
}

fn is_empty(selector: &LabelSelector) -> bool {
    Selector::try_from(selector.clone()).is_ok_and(|it| it.selects_all())
}

/// At least one.
fn chosen<'a>(
    index: usize,
    group: &NodeGroup,
    all: &'a [Arc<MachineConfigPool>],
) -> Result<Vec<&'a MachineConfigPool>, Fault> {
    let selector = group
        .machine_config_pool_selector
        .clone()
        .map(Selector::try_from)
        .transpose();
    let selector = selector.map_err(|error| {
        invalid(
            index,
            format_args!(
                "has a malformed machineConfigPoolSelector ({}); correct it",
                error.0
            ),
        )
    })?;
    let is_chosen = |pool: &&MachineConfigPool| match &selector {
        Some(selector) => selector.matches(pool.labels()),
        None => pool.metadata.name == group.pool_name,
    };
    let found: Vec<_> = all.iter().map(Arc::as_ref).filter(is_chosen).collect();
    if !found.is_empty() {
        return Ok(found);
    }
    let choices = choices(&all.iter().map(|pool| pool.name_any()).collect());
    let problem = match &group.pool_name {
        Some(name) => format!(
            "names pool {name:?}, which is no MachineConfigPool; correct poolName ({choices})"
        ),
        None => format!(
            "selects no MachineConfigPool; correct the selector, or use poolName ({choices})"
        ),
    };
    Err(invalid(index, problem))
}

/// A node that is in `worker` and in another pool belongs to the other, and has room for one exporter.
fn separate_workers(pools: &mut [Pool]) {
    let exclusion = |pool: &Pool| {
        let labels = pool
            .nodes
            .match_labels
            .as_ref()
            .filter(|labels| labels.len() == 1)?;
        let (key, value) = labels.first_key_value()?;
        let is_whole = pool
            .nodes
            .match_expressions
            .as_ref()
            .is_none_or(Vec::is_empty);
        (pool.name != WORKER && is_whole).then(|| LabelSelectorRequirement {
            key: key.clone(),
            operator: "NotIn".to_owned(),
            values: Some(vec![value.clone()]),
        })
    };
    let exclusions: Vec<_> = pools.iter().filter_map(exclusion).collect();
    if let Some(workers) = pools.iter_mut().find(|pool| pool.name == WORKER) {
        workers
            .nodes
            .match_expressions
            .get_or_insert_default()
            .extend(exclusions);
    }
}
