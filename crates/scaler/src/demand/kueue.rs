//! Kueue's Workload, which owns a ProvisioningRequest and knows whether the work goes on.

use hostel_api::conditions::{self, Condition};
use kube::CustomResource;
use serde::{Deserialize, Serialize};

/// On a pod template. Kueue puts all of its pods in one domain of the node label that this names.
pub(crate) const REQUIRED_TOPOLOGY: &str = "kueue.x-k8s.io/podset-required-topology";

#[derive(CustomResource, Clone, Debug, Default, Serialize, Deserialize)]
#[kube(
    group = "kueue.x-k8s.io",
    version = "v1beta2",
    kind = "Workload",
    root = "KueueWorkload",
    namespaced,
    status = "Status",
    schema = "disabled"
)]
pub struct Spec {
    priority: Option<i32>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Status {
    conditions: Vec<Condition>,
    admission: Admission,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Admission {
    pod_set_assignments: Vec<Assignment>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Assignment {
    delayed_topology_request: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Owner {
    pub name: String,
    /// Its pods may run, or are between two attempts.
    pub is_admitted: bool,
    /// It has lost its quota, and may get it again.
    pub is_evicted: bool,
    /// Kueue will choose the nodes before any pod exists, and so before any has our toleration.
    pub is_topology_aware: bool,
}

impl super::Workload {
    pub fn follow(&mut self, source: &KueueWorkload) {
        let (Some(owner), Some(status)) = (&mut self.owner, &source.status) else {
            return;
        };
        let is = |kind| conditions::is_true(&status.conditions, kind);
        owner.is_evicted = is("Evicted") || !is("QuotaReserved");
        owner.is_admitted = is("Admitted") && !owner.is_evicted;
        owner.is_topology_aware = (status.admission.pod_set_assignments.iter())
            .any(|it| it.delayed_topology_request.is_some());
        self.asking &= !owner.is_evicted;
        self.priority = source.spec.priority;
        if is("Finished") {
            self.ended
                .get_or_insert("is for a Workload that has finished");
        }
    }

    pub fn is_evicted(&self) -> bool {
        self.owner.as_ref().is_some_and(|it| it.is_evicted)
    }
}
