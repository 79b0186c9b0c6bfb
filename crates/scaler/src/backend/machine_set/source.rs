//! Reading the cluster's own MachineSets, and copying one.

use hostel_api::shapes::{self, Shape};
use kube::{
    ResourceExt,
    api::{ObjectMeta, TypeMeta},
};
use serde_json::json;

use super::{
    marks,
    shares::{self, Shares},
};
use crate::{
    backend::{PoolSpec, openshift::MachineSet},
    claim,
};

const SET_LABEL: &str = "machine.openshift.io/cluster-api-machineset";
const NODE_LABELS: &str = "capacity.cluster-autoscaler.kubernetes.io/labels";
const AUTOSCALED: &str = "machine.openshift.io/cluster-api-autoscaler-node-group-max-size";

/// As AWS, Azure and GCP name it.
pub(super) fn instance_type(set: &MachineSet) -> Option<&str> {
    let provider = &set.spec["template"]["spec"]["providerSpec"]["value"];
    ["instanceType", "vmSize", "machineType"]
        .into_iter()
        .find_map(|field| provider[field].as_str())
}

pub(super) fn shape(set: &MachineSet) -> Option<Shape> {
    annotated_shape(set).or_else(|| shapes::lookup(instance_type(set)?))
}

/// From the annotations that OpenShift's providers write for scaling from zero.
fn annotated_shape(set: &MachineSet) -> Option<Shape> {
    let annotation = |key: &str| {
        set.annotations()
            .get(&format!("machine.openshift.io/{key}"))
    };
    let labels = set.annotations().get(NODE_LABELS);
    let is_arm = labels.is_some_and(|labels| labels.contains("kubernetes.io/arch=arm64"));
    Some(Shape {
        cpus: annotation("vCPU")?.parse().ok()?,
        memory_mib: annotation("memoryMb")?.parse().ok()?,
        gpus: annotation("GPU").map_or(Some(0), |gpus| gpus.parse().ok())?,
        arch: if is_arm { "arm64" } else { "amd64" },
    })
}

/// Whether the scaler made it.
pub(super) fn is_copy(set: &MachineSet) -> bool {
    set.labels().get(claim::POOL) == set.metadata.name.as_ref()
}

pub(super) fn is_autoscaled(set: &MachineSet) -> bool {
    set.annotations().contains_key(AUTOSCALED)
}

pub(super) fn copy(source: &MachineSet, pool: &PoolSpec) -> MachineSet {
    let mut shares = Shares::default();
    let share = shares.pools.entry(pool.name.clone()).or_default();
    share.set(pool);

    let mut spec = source.spec.clone();
    spec["selector"] = json!({"matchLabels": spec["selector"]["matchLabels"]});
    spec["selector"]["matchLabels"][SET_LABEL] = json!(pool.name);
    spec["template"]["metadata"]["labels"][SET_LABEL] = json!(pool.name);
    marks::machine(&mut spec["template"], share);
    spec["replicas"] = json!(shares.resize(0));

    // Other labels and annotations would hand the copy to whatever manages the source.
    let mut labels = source.labels().clone();
    labels.retain(|key, _| key.starts_with("machine.openshift.io/") && key != SET_LABEL);
    labels.insert(claim::POOL.to_owned(), pool.name.clone());
    let record = shares.encode().unwrap_or_default();
    MachineSet {
        types: Some(TypeMeta::resource::<MachineSet>()),
        metadata: ObjectMeta {
            name: Some(pool.name.clone()),
            namespace: source.namespace(),
            labels: Some(labels),
            annotations: Some([(shares::ANNOTATION.to_owned(), record)].into()),
            ..ObjectMeta::default()
        },
        spec,
        ..MachineSet::default()
    }
}
