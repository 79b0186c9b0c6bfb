//! A simulated kubelet's topology manager. It keeps nothing: after a restart the running pods are admitted anew.

use std::{collections::HashMap, sync::Arc};

use hostel_api::{
    node_model::{NodeModel, Resources, Zones, needs},
    numa::SimulatedReport,
    reported::pod_has_ended,
};
use k8s_openapi::api::core::v1::{Pod, PodStatus};
use kube::ResourceExt;

pub(super) struct TopologyManager {
    allocatable: Resources,
    empty: Zones,
    zones: Zones,
    /// By pod UID. `None` for a pod that was refused.
    given: HashMap<String, Option<Vec<Resources>>>,
}

impl TopologyManager {
    pub fn of(node: NodeModel) -> Option<Self> {
        let zones = node.zones?;
        Some(Self {
            allocatable: node.allocatable,
            empty: zones.clone(),
            zones,
            given: HashMap::new(),
        })
    }

    /// Takes back what ended pods had, and admits the new ones.
    pub fn follow(&mut self, mut pods: Vec<Arc<Pod>>) -> SimulatedReport {
        pods.retain(|pod| !pod_has_ended(pod));
        pods.sort_by_key(|pod| (!has_started(pod), pod.creation_timestamp()));
        let uids = Vec::from_iter(pods.iter().map(|pod| pod.uid().unwrap_or_default()));
        for (_, given) in self.given.extract_if(|uid, _| !uids.contains(uid)) {
            self.zones.give_back(&given.unwrap_or_default());
        }
        for (pod, uid) in pods.iter().zip(uids) {
            self.given.entry(uid).or_insert_with(|| {
                let needs = pod.spec.as_ref().and_then(|spec| needs(spec).ok());
                self.zones.admit(&needs.unwrap_or_default().1)
            });
        }
        SimulatedReport {
            topology: self.zones.report(&self.empty, &self.allocatable),
            pods: pods
                .iter()
                .map(|pod| (pod.namespace().unwrap_or_default(), pod.name_any()))
                .collect(),
        }
    }

    /// The status of a pod that no zone had room for.
    pub fn refusal(&self, pod: &Pod) -> Option<PodStatus> {
        let is_refused = self.given.get(&pod.uid()?)?.is_none() && !has_started(pod);
        is_refused.then(|| PodStatus {
            phase: Some("Failed".to_owned()),
            reason: Some("TopologyAffinityError".to_owned()),
            message: Some("No NUMA zone of the simulated node has room for the pod".to_owned()),
            ..pod.status.clone().unwrap_or_default()
        })
    }
}

fn has_started(pod: &Pod) -> bool {
    pod.status
        .as_ref()
        .is_some_and(|it| it.start_time.is_some())
}
