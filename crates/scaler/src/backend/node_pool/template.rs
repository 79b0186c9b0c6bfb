//! A workload's NodePool, from the template and the policy.

use std::{collections::BTreeMap, sync::Arc};

use hostel_api::{
    capacity_policy::{self, CapacityPolicy, OfferedZone},
    keys,
    name_syntax::{is_label_value, is_qualified_name},
    node_model::{Declared, ZONE},
    node_pool::{
        Arch, IntOrString, NodePool, NodePoolSpec, ReplaceUpgrade, RollingUpdate, UpgradeStrategy,
        UpgradeType,
    },
    shapes::{self, Shape},
};
use hostel_reconcile::{Cache, ObjectKey};
use kube::{ResourceExt, api::ObjectMeta};
use serde_json::json;

use super::{INSTANCE_TYPE, is_for};
use crate::{backend::PoolSpec, claim};

/// The template's annotations that shape its machines. The others are its state.
const INHERITED: [&str; 4] = [
    "hypershift.openshift.io/machine-health-check-",
    keys::IMDS_TOKENS,
    keys::SPOT,
    keys::PUBLIC_IPS,
];

/// What a new pool is made from.
pub(crate) struct PoolTemplate {
    pub template: Arc<NodePool>,
    /// The value of the pool's policy label.
    policy: String,
    shapes: BTreeMap<String, Shape>,
    hardware: BTreeMap<String, Declared>,
    zones: Vec<OfferedZone>,
}

impl PoolTemplate {
    pub(super) fn standalone(template: Arc<NodePool>) -> Self {
        Self {
            template,
            policy: "standalone".to_owned(),
            shapes: BTreeMap::new(),
            hardware: BTreeMap::new(),
            zones: Vec::new(),
        }
    }

    /// The error says what to correct in the policy.
    pub fn under(policy: &CapacityPolicy, template: Arc<NodePool>) -> Result<Self, String> {
        let spec = &policy.spec;
        for zone in &spec.zones {
            (template.spec.platform.clone().set_zone(zone))
                .map_err(|why| format!("in the policy's spec.zones, {why}; add one"))?;
        }
        if let Some((name, _)) = spec.hardware.iter().find(|it| !it.1.is_valid()) {
            return Err(format!(
                "in the policy's spec.hardware, the devices of {name} must be extended resources and their counts, such as example.com/fuse: 2"
            ));
        }
        let is_open = |key: &str| {
            let domain = key.split_once('/').map_or("", |it| it.0);
            is_qualified_name(key)
                && key != ZONE
                && !["hostel.dev", "kubernetes.io"].contains(&domain)
                && key != keys::NODE_POOL
        };
        let is_valid = |key, values: &[String]| {
            is_open(key) && !values.is_empty() && values.iter().all(|it| is_label_value(it))
        };
        if let Some((key, _)) = spec
            .node_labels
            .iter()
            .find(|(key, values)| !is_valid(key, values))
        {
            return Err(format!(
                "in the policy's spec.nodeLabels, {key:.300} must be a label of your own, with a list of its values"
            ));
        }
        Ok(Self {
            template,
            policy: policy.name_any(),
            shapes: crate::policy::shapes(policy),
            hardware: spec.hardware.clone(),
            zones: spec.zones.clone(),
        })
    }
}

pub(crate) fn usable_template(
    pools: &Cache<NodePool>,
    cluster: &ObjectKey,
    name: &str,
) -> Result<Arc<NodePool>, String> {
    let problem = match pools.get(&cluster.namespace, name) {
        None => "does not exist",
        Some(pool) if pool.spec.cluster_name != cluster.name => "belongs to another cluster",
        Some(pool) if !pool.platform().makes_machines() => {
            "is on platform None, which makes no machines"
        }
        Some(pool) if is_for(&pool, cluster) => "was itself made for a workload",
        Some(pool) => return Ok(pool),
    };
    Err(format!(
        "the template of new pools, NodePool {name}, {problem}"
    ))
}

pub(super) fn write(from: &PoolSpec, to: &mut NodePoolSpec) {
    to.replicas = Some(i32::try_from(from.replicas).unwrap_or(i32::MAX));
    to.auto_scaling = None;
    to.node_labels = from.labels.clone();
    to.taints = from.taints.clone();
    // A rollout must not take the pool past the size that was granted to it.
    let management = &mut to.management;
    if management.upgrade_type == UpgradeType::Replace
        && management.strategy() == UpgradeStrategy::RollingUpdate
    {
        let unavailable = Some(management.max_unavailable())
            .filter(|it| !matches!(it, IntOrString::Int(0) | IntOrString::String(_)));
        let rolling_update = RollingUpdate {
            max_surge: Some(IntOrString::Int(0)),
            max_unavailable: unavailable.or(Some(IntOrString::Int(1))),
        };
        management.replace = Some(ReplaceUpgrade {
            strategy: Some(UpgradeStrategy::RollingUpdate),
            rolling_update: Some(rolling_update),
        });
    }
}

/// The template, with the size, type and marks of `spec`.
pub(crate) fn derive(pool_template: &PoolTemplate, spec: &PoolSpec) -> Result<NodePool, String> {
    let template = &*pool_template.template;
    let name = &spec.instance_type;
    let mut derived = template.spec.clone();
    write(spec, &mut derived);
    derived.paused_until = None;
    if template.hardware().instance_type().is_some() {
        let hardware = pool_template.shapes.get(name).copied();
        let arch = hardware
            .or_else(|| shapes::for_pool(template, name))
            .map(|it| it.arch);
        let arch = arch.and_then(|arch| serde_json::from_value::<Arch>(json!(arch)).ok());
        derived.arch = arch.unwrap_or(derived.arch);
        let changes_arch = derived.arch != template.spec.arch;
        derived.platform.set_instance_type(name, changes_arch)?;
    }
    if let Some(zone) = pool_template
        .zones
        .iter()
        .find(|it| spec.labels.get(ZONE) == Some(&it.name))
    {
        derived.platform.set_zone(zone)?;
    }
    let mut annotations = template.annotations().clone();
    annotations.retain(|key, _| INHERITED.iter().any(|prefix| key.starts_with(prefix)));
    annotations.insert(keys::SCALER_TEMPLATE.to_owned(), template.name_any());
    let mut declared = Declared::on(template);
    // Devices come with the template's software, but its zones with its type.
    declared.numa_nodes = declared.numa_nodes.filter(|_| {
        template
            .hardware()
            .instance_type()
            .is_none_or(|own| own == name)
    });
    annotations.extend(
        declared
            .overridden_by(
                &pool_template
                    .hardware
                    .get(name)
                    .cloned()
                    .unwrap_or_default(),
            )
            .annotations(),
    );
    let labels = [
        (
            capacity_policy::LABEL.to_owned(),
            pool_template.policy.clone(),
        ),
        (claim::POOL.to_owned(), spec.name.clone()),
        (INSTANCE_TYPE.to_owned(), name.clone()),
    ];
    let pool = NodePool {
        metadata: ObjectMeta {
            name: Some(spec.name.clone()),
            namespace: template.namespace(),
            labels: Some(labels.into()),
            annotations: Some(annotations),
            ..ObjectMeta::default()
        },
        spec: derived,
        status: None,
    };
    pool.foreign_programs()
        .map(|_| pool)
        .map_err(|why| format!("{name} cannot be booted: {why}"))
}

#[cfg(test)]
mod tests {
    use hostel_api::node_model::own_arch;

    use super::*;

    #[test]
    fn a_pool_gets_its_zones_subnet_and_its_devices_but_no_surge_and_no_type_that_cannot_boot() {
        let platform = json!({"type": "AWS", "aws": {"instanceType": "m5.large", "subnet": {"id": "subnet-a"}}});
        let spec = json!({"clusterName": "demo", "release": {"image": "1.34.3"}, "management": {"upgradeType": "Replace"}, "platform": platform});
        let template = Arc::new(NodePool::new("base", serde_json::from_value(spec).unwrap()));
        let (own, foreign) = if own_arch() == "amd64" {
            ("m6i.large", "m6g.large")
        } else {
            ("m6g.large", "m6i.large")
        };
        let under = |zone| {
            let spec = json!({"clusterName": "demo", "template": "base", "maxNodes": 1, "zones": [zone], "hardware": {own: {"devices": {"a.io/x": 1}}}});
            PoolTemplate::under(
                &CapacityPolicy::new("p", serde_json::from_value(spec).unwrap()),
                template.clone(),
            )
        };
        assert!(
            under(json!({"name": "b"}))
                .err()
                .unwrap()
                .contains("zone b has no subnet")
        );
        let pool_template = under(json!({"name": "b", "subnet": "subnet-b"})).unwrap();
        let of_type = |name: &str| PoolSpec {
            instance_type: name.to_owned(),
            labels: [(ZONE.to_owned(), "b".to_owned())].into(),
            ..PoolSpec::default()
        };
        let pool = derive(&pool_template, &of_type(own)).unwrap();
        assert_eq!(Declared::on(&pool).devices["a.io/x"], 1);
        assert_eq!(pool.spec.management.max_surge(), IntOrString::Int(0));
        assert_eq!(
            pool.spec.platform.aws.unwrap().subnet.id.unwrap(),
            "subnet-b"
        );
        assert!(
            derive(&pool_template, &of_type(foreign))
                .unwrap_err()
                .contains("cannot be booted")
        );
    }
}
