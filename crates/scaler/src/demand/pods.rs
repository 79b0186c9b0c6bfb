//! Which pods are a workload's, and whether they still need its nodes.

use std::{collections::HashMap, sync::Arc};

use hostel_api::reported::pod_has_ended;

use jiff::Timestamp;
use k8s_openapi::api::{
    batch::v1::Job,
    core::v1::{Pod, PodSpec},
};
use kube::{ResourceExt, api::ObjectMeta};

use super::{Kind, Workload};
use crate::claim;

/// Annotations that name a pod's request. The second is the deprecated spelling.
pub(crate) const CONSUMES: [&str; 2] = [
    "autoscaling.x-k8s.io/consume-provisioning-request",
    "cluster-autoscaler.kubernetes.io/consume-provisioning-request",
];
const WRAPPED_BY: [&str; 2] = [
    "appwrapper.mcad.ibm.com",
    "workload.codeflare.dev/appwrapper",
];

/// Names a pod's Workload. The pods of a merged pod set have nothing else that leads to their request.
const KUEUE_WORKLOAD: &str = "kueue.x-k8s.io/workload";

/// A workload's pods and Jobs. A ProvisioningRequest has no other way to say that the work is over.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Usage {
    /// A pod or a Job has not ended. A Job counts because it has no pods between two attempts.
    pub active: bool,
    /// A pod or a Job has ended.
    pub finished: bool,
    /// Pods that have been given a node.
    pub scheduled: u32,
    /// Those of them that have not ended.
    pub running: u32,
    /// When the oldest pod without a node was made.
    pub pending_since: Option<Timestamp>,
}

/// How a pod, or the template of one, names its workload.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Reference {
    Name(String),
    Id(String),
    Owner(String),
    Wrapper(String),
}

impl Reference {
    fn of(meta: Option<&ObjectMeta>, spec: Option<&PodSpec>) -> Option<Self> {
        let annotated = |key: &&str| meta?.annotations.as_ref()?.get(*key).cloned();
        let labelled = |key: &&str| meta?.labels.as_ref()?.get(*key).cloned();
        let selected = || spec?.node_selector.as_ref()?.get(claim::WORKLOAD).cloned();
        (CONSUMES.iter().find_map(annotated).map(Self::Name))
            .or_else(|| selected().map(Self::Id))
            .or_else(|| annotated(&KUEUE_WORKLOAD).map(Self::Owner))
            .or_else(|| WRAPPED_BY.iter().find_map(labelled).map(Self::Wrapper))
    }

    fn all_to(workload: &Workload) -> Vec<Self> {
        let by_name = if workload.kind == Kind::AppWrapper {
            Self::Wrapper
        } else {
            Self::Name
        };
        // A Workload's earlier requests have failed, and its pods are not theirs.
        let owner = workload.owner.as_ref().filter(|_| workload.ended.is_none());
        let own = [
            by_name(workload.key.name.clone()),
            Self::Id(workload.id.clone()),
        ];
        own.into_iter()
            .chain(owner.map(|it| Self::Owner(it.name.clone())))
            .collect()
    }
}

/// What the scheduler has said of a pod that it found no node for.
pub(crate) fn denial(pod: &Pod) -> Option<&str> {
    let status = pod
        .status
        .as_ref()
        .filter(|it| it.phase.as_deref() == Some("Pending") && node_name(pod).is_none())?;
    // The scheduler is already making room for a nominated pod.
    status
        .nominated_node_name
        .as_deref()
        .is_none_or(str::is_empty)
        .then_some(())?;
    let denial = status.conditions.iter().flatten().find(|it| {
        it.type_ == "PodScheduled"
            && it.status == "False"
            && it.reason.as_deref() == Some("Unschedulable")
    });
    Some(denial?.message.as_deref().unwrap_or_default())
}

pub(crate) fn node_name(pod: &Pod) -> Option<&str> {
    let name = pod.spec.as_ref()?.node_name.as_deref();
    name.filter(|name| !name.is_empty())
}

pub(crate) fn pod_usage(pod: &Pod) -> Option<(Reference, Usage)> {
    let reference = Reference::of(Some(&pod.metadata), pod.spec.as_ref())?;
    let usage = Usage {
        active: !pod_has_ended(pod),
        finished: pod_has_ended(pod),
        scheduled: node_name(pod).is_some().into(),
        running: (node_name(pod).is_some() && !pod_has_ended(pod)).into(),
        pending_since: pod
            .creation_timestamp()
            .map(|it| it.0)
            .filter(|_| node_name(pod).is_none() && !pod_has_ended(pod)),
    };
    Some((reference, usage))
}

pub(crate) fn job_usage(job: &Job) -> Option<(Reference, Usage)> {
    let spec = job.spec.as_ref()?;
    let reference = Reference::of(spec.template.metadata.as_ref(), spec.template.spec.as_ref())?;
    let mut conditions = (job.status.iter()).flat_map(|status| status.conditions.iter().flatten());
    let finished = conditions
        .any(|it| it.status == "True" && matches!(it.type_.as_str(), "Complete" | "Failed"));
    let usage = Usage {
        active: !finished && spec.suspend != Some(true),
        finished,
        ..Usage::default()
    };
    Some((reference, usage))
}

/// Fills in the `usage` of `workloads`, and returns the pods of each that the scheduler has found no node for.
pub(crate) fn measure<'a>(
    workloads: &mut [Workload],
    pods: &'a [Arc<Pod>],
    jobs: &[Arc<Job>],
) -> Vec<Vec<&'a Arc<Pod>>> {
    let mut requests = HashMap::new();
    for (index, workload) in workloads.iter().enumerate() {
        let references = Reference::all_to(workload).into_iter();
        requests.extend(references.map(|it| ((workload.key.namespace.clone(), it), index)));
    }
    let mut denied = vec![Vec::new(); workloads.len()];
    let pods = (pods.iter()).filter_map(|pod| Some((pod_usage(pod)?, &pod.metadata, Some(pod))));
    let jobs = (jobs.iter()).filter_map(|job| Some((job_usage(job)?, &job.metadata, None)));
    for ((reference, usage), meta, pod) in pods.chain(jobs) {
        let namespace = meta.namespace.clone().unwrap_or_default();
        if let Some(index) = requests.get(&(namespace, reference)) {
            let workload = &mut workloads[*index];
            // What ended under an earlier request of this name says nothing about this one.
            let is_older =
                (meta.creation_timestamp.as_ref()).is_some_and(|at| at.0 < workload.created);
            if is_older && !usage.active {
                continue;
            }
            let sum = &mut workload.usage;
            sum.active |= usage.active;
            sum.finished |= usage.finished;
            sum.scheduled += usage.scheduled;
            sum.running += usage.running;
            sum.pending_since = sum
                .pending_since
                .into_iter()
                .chain(usage.pending_since)
                .min();
            denied[*index]
                .extend(pod.filter(|it| meta.deletion_timestamp.is_none() && denial(it).is_some()));
        }
    }
    denied
}

/// Recognises the pods of a workload that has its nodes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Tenant {
    pub id: String,
    namespace: String,
    references: Vec<Reference>,
    own_labels: Vec<String>,
}

impl Tenant {
    pub fn of(workload: &Workload) -> Self {
        Self {
            id: workload.id.clone(),
            namespace: workload.key.namespace.clone(),
            references: Reference::all_to(workload),
            own_labels: workload.own_labels().collect(),
        }
    }

    pub fn owns(&self, pod: &Pod) -> bool {
        let selects = |spec| self.own_labels.iter().any(|label| selects(spec, label));
        pod.metadata.namespace.as_ref() == Some(&self.namespace)
            && match Reference::of(Some(&pod.metadata), pod.spec.as_ref()) {
                Some(Reference::Id(id)) => id == self.id,
                reference => {
                    reference.is_some_and(|it| self.references.contains(&it))
                        || pod.spec.as_ref().is_some_and(selects)
                }
            }
    }
}

/// Whether the pod requires nodes with the label `label=label`.
fn selects(spec: &PodSpec, label: &str) -> bool {
    let required = || {
        let affinity = spec.affinity.as_ref()?.node_affinity.as_ref()?;
        (affinity.required_during_scheduling_ignored_during_execution).as_ref()
    };
    let mut expressions = (required().into_iter())
        .flat_map(|required| &required.node_selector_terms)
        .flat_map(|term| term.match_expressions.iter().flatten());
    let selected = spec.node_selector.as_ref().and_then(|it| it.get(label));
    selected.is_some_and(|value| value == label)
        || expressions.any(|it| {
            let named = it.values.iter().flatten().any(|value| value == label);
            it.key == label && (it.operator == "Exists" || it.operator == "In" && named)
        })
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    fn workload(kind: Kind) -> Workload {
        let meta =
            json!({"name": "w", "namespace": "ns", "creationTimestamp": "2026-01-02T00:00:00Z"});
        Workload::new(kind, &from_value(meta).unwrap())
    }

    #[test]
    fn a_job_holds_its_request_between_attempts_and_an_old_one_does_not_end_it() {
        let done = json!([{"type": "Complete", "status": "True"}]);
        for (day, suspend, conditions, expected) in [
            (1, false, json!([]), (true, false)),
            (1, true, json!([]), (false, false)),
            (1, false, done.clone(), (false, false)),
            (3, false, done, (false, true)),
        ] {
            let job = json!({
                "metadata": {"namespace": "ns", "creationTimestamp": format!("2026-01-0{day}T00:00:00Z")},
                "spec": {"suspend": suspend, "template": {"metadata": {"annotations": {CONSUMES[0]: "w"}}}},
                "status": {"conditions": conditions},
            });
            let mut workloads = [workload(Kind::Provision)];
            measure(&mut workloads, &[], &[Arc::new(from_value(job).unwrap())]);
            let Usage {
                active, finished, ..
            } = workloads[0].usage;
            assert_eq!((active, finished), expected, "day {day}");
        }
    }

    #[test]
    fn a_wrapper_owns_the_pods_of_its_namespace_that_select_it() {
        let requiring = |operator: &str| {
            let term =
                json!({"matchExpressions": [{"key": "w", "operator": operator, "values": ["w"]}]});
            let required = json!({"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}});
            json!({"affinity": {"nodeAffinity": required}})
        };
        let owns = |namespace: &str, mut spec: Value| {
            spec["containers"] = json!([]);
            let pod = json!({"metadata": {"namespace": namespace}, "spec": spec});
            Tenant::of(&workload(Kind::AppWrapper)).owns(&from_value(pod).unwrap())
        };
        assert!(owns("ns", requiring("In")));
        assert!(owns("ns", json!({"nodeSelector": {"w-ns": "w-ns"}})));
        assert!(!owns("other", requiring("In")));
        assert!(!owns("ns", requiring("NotIn")));
        assert!(!owns("ns", json!({})));
    }
}
