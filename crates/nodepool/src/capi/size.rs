//! How many machines a pool has, and what an autoscaler is told about it.

use hostel_api::keys::{MAX_SIZE, MIN_SIZE};
use hostel_api::node_pool::{AutoScaling, IntOrString, NodePool};
use hostel_api::shapes::{self, Shape};
use hostel_api::share::{Rounding, scaled};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;

use super::Scope;
use crate::owner::annotate;

/// How many machines `pool` should have, given how many it is set to now.
pub fn desired_replicas(pool: &NodePool, current: Option<i32>) -> i32 {
    within(pool.spec.auto_scaling, pool, current)
}

/// What to tell the user about a pool of `size` nodes whose spec has no size.
pub fn kept_size(pool: &NodePool, size: i32) -> Option<String> {
    (pool.spec.replicas.is_none() && pool.spec.auto_scaling.is_none() && size > 0).then(|| {
        "neither spec.replicas nor spec.autoScaling is set, so the pool keeps its size; set one of \
         them, or replicas: 0 to remove the nodes"
            .to_owned()
    })
}

/// How many of `replicas` nodes may update in place at once.
pub fn in_place_budget(pool: &NodePool, replicas: i32) -> i32 {
    share(&pool.spec.management.max_unavailable(), replicas)
        .unwrap_or(1)
        .max(1)
}

/// How many of `replicas` machines a rolling update may replace at once.
pub fn replace_budget(pool: &NodePool, replicas: i32) -> i32 {
    let management = &pool.spec.management;
    let surge = rounded(&management.max_surge(), replicas, Rounding::Up).unwrap_or(0);
    let unavailable = share(&management.max_unavailable(), replicas).unwrap_or(0);
    surge.saturating_add(unavailable).max(1)
}

/// A count, or a percentage of `total` rounded down. `None` if it is neither, or negative.
pub(crate) fn share(value: &IntOrString, total: i32) -> Option<i32> {
    rounded(value, total, Rounding::Down)
}

fn rounded(value: &IntOrString, total: i32, rounding: Rounding) -> Option<i32> {
    let count = scaled(value, usize::try_from(total).unwrap_or(0), rounding).ok()?;
    Some(i32::try_from(count).unwrap_or(i32::MAX))
}

fn within(bounds: Option<AutoScaling>, pool: &NodePool, current: Option<i32>) -> i32 {
    let current = current.unwrap_or_default();
    match (bounds, pool.spec.replicas) {
        (Some(bounds), _) => current.min(bounds.max).max(bounds.min),
        // Only an explicit size removes nodes: a lost line or a stray sign must not empty the pool.
        (None, None | Some(..0)) => current,
        (None, Some(replicas)) => replicas,
    }
}

impl Scope<'_> {
    /// The pool's bounds. An autoscaler cannot grow a pool from nothing without knowing what a
    /// node offers, so then the minimum is 1.
    pub fn bounds(&self) -> Option<AutoScaling> {
        let AutoScaling { min, max } = self
            .pool
            .spec
            .auto_scaling
            .filter(|_| self.makes_machines())?;
        let known = min > 0 || self.shape().is_some() || self.platform.describes_nodes(self.owned);
        Some(AutoScaling {
            min: if known { min } else { 1 },
            max,
        })
    }

    /// Without `current`, as when the pool's MachineDeployment is lost, its status still has a size.
    pub fn replicas(&self, current: Option<i32>) -> i32 {
        let reported = self.pool.status.as_ref().filter(|_| self.makes_machines());
        let current = current.or(reported.map(|status| status.replicas));
        within(self.bounds(), self.pool, current)
    }

    fn shape(&self) -> Option<Shape> {
        shapes::for_pool(self.pool, self.pool.named_instance_type()?)
    }

    pub(super) fn tell_autoscaler(&self, meta: &mut ObjectMeta) {
        let bounds = self.bounds();
        let AutoScaling { min, max } = bounds.unwrap_or_default();
        annotate(meta, MIN_SIZE, min.to_string());
        annotate(meta, MAX_SIZE, max.to_string());

        let shape = bounds
            .filter(|bounds| bounds.min == 0)
            .and_then(|_| self.shape());
        let spec = &self.pool.spec;
        let labels = |shape: Shape| {
            let mut labels = spec.node_labels.clone();
            labels.insert("kubernetes.io/arch".to_owned(), shape.arch.to_owned());
            Vec::from_iter(labels.iter().map(|(key, value)| format!("{key}={value}"))).join(",")
        };
        let taints = |_| {
            let mut taints = Vec::from_iter(spec.taints.iter().map(|taint| {
                let value = taint.value.iter().filter(|value| !value.is_empty());
                let value: String = value.map(|value| format!("={value}")).collect();
                format!("{}{value}:{}", taint.key, taint.effect.as_str())
            }));
            taints.sort();
            (!taints.is_empty()).then(|| taints.join(","))
        };
        for (key, value) in [
            (
                "machine.openshift.io/vCPU",
                shape.map(|it| it.cpus.to_string()),
            ),
            (
                "machine.openshift.io/memoryMb",
                shape.map(|it| it.memory_mib.to_string()),
            ),
            (
                "machine.openshift.io/GPU",
                shape.map(|it| it.gpus.to_string()),
            ),
            (
                "capacity.cluster-autoscaler.kubernetes.io/labels",
                shape.map(labels),
            ),
            (
                "capacity.cluster-autoscaler.kubernetes.io/taints",
                shape.and_then(taints),
            ),
        ] {
            annotate(meta, key, value);
        }
    }
}
