//! What workloads' pods will need and what new nodes will offer, gathered for the planner.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
};

use hostel_api::shapes;
use k8s_openapi::api::{
    apps::v1::DaemonSet,
    core::v1::{Node, Pod},
};
use kube::ResourceExt;
use parking_lot::Mutex;

use super::Scaler;
use crate::{
    Terms,
    backend::{BackendError, Pool},
    claim,
    demand::{Fault, Kind, Workload, bounded, kueue::REQUIRED_TOPOLOGY, pods::denial},
    packing::{self, Context, NodeShape, PodShape},
    planner::Catalog,
    record::State,
};

/// Of the stuck pods of one workload, which asks for no more kinds than that.
const MAX_STUCK_SHAPES: usize = 32;

pub(super) struct Seen<'a> {
    pub terms: &'a Terms,
    pub pools: &'a [Pool],
    pub nodes: &'a [Arc<Node>],
    pub pods: &'a [Arc<Pod>],
    /// By workload, its pods that the scheduler has found no node for.
    pub denied: Vec<Vec<&'a Arc<Pod>>>,
    pub daemon_sets: Vec<Arc<DaemonSet>>,
}

#[derive(Default)]
pub(super) struct Forecast {
    /// By instance type, before anything was learnt.
    pub foreseen: BTreeMap<String, NodeShape>,
    pub catalog: Catalog,
    pub room: Vec<NodeShape>,
}

/// By instance type, a node that was made for a workload. Losing them costs one misjudged pool each.
#[derive(Default)]
pub(super) struct Samples(Mutex<HashMap<String, Sample>>);

struct Sample {
    /// The sample counts for as long as this is the forecast.
    foreseen: NodeShape,
    node: NodeShape,
}

impl Scaler {
    /// Also puts the pods that admission would make in place of the workloads' templates. `None`
    /// while a watch does not work.
    pub(super) async fn forecast(
        &self,
        workloads: &mut [Workload],
        seen: Seen<'_>,
    ) -> Result<Option<Forecast>, BackendError> {
        let is_due = |(workload, denied): &(&mut Workload, &Vec<_>)| {
            may_be_sized(workload) || !denied.is_empty()
        };
        let mut due = Vec::from_iter(workloads.iter_mut().zip(&seen.denied).filter(is_due));
        if due.is_empty() {
            self.samples.update_zones(&self.cluster.surroundings);
            return Ok(Some(Forecast::default()));
        }
        let mut catalog = self
            .catalog(seen.terms, due.iter().map(|it| &*it.0).collect())
            .await?;
        let sets = due.iter().flat_map(|it| it.0.pod_sets.iter().flatten());
        let admitted = self
            .cluster
            .admission
            .of_templates(sets.filter_map(|it| it.template.clone()).collect())
            .await;
        let daemons = self
            .cluster
            .admission
            .of_daemons(seen.daemon_sets.clone())
            .await;
        let has_zones = catalog.shapes.values().any(|it| it.zones.is_some());
        let pods = seen.pods.iter().chain(&admitted).chain(&daemons);
        let Some(context) = self.cluster.surroundings.context(pods, has_zones) else {
            return Ok(None);
        };
        // Terminating pods will have gone by the time that new nodes are there.
        let staying = seen
            .pods
            .iter()
            .map(Arc::as_ref)
            .filter(|it| it.metadata.deletion_timestamp.is_none());
        let room = packing::live_nodes(seen.nodes.iter().map(Arc::as_ref), staying, &context);
        let mut admitted = admitted.iter();
        for (workload, denied) in &mut due {
            read_admitted(workload, &mut admitted, &context);
            workload.denial = denied.first().and_then(|it| denial(it)).map(str::to_owned);
            let stuck = packing::alike(denied, &room, &context, MAX_STUCK_SHAPES);
            workload.stuck = stuck.into_iter().map(|it| it.0).collect();
        }
        catalog.daemons = daemons
            .iter()
            .filter_map(|it| PodShape::of_pod(it, &context).ok())
            .map(Arc::new)
            .collect();
        let foreseen = catalog.shapes.clone();
        let provisioning = due
            .iter()
            .filter(|it| it.0.state() == Some(State::Provisioning));
        self.samples.take(
            &provisioning.map(|it| &it.0.id).collect(),
            &seen,
            &foreseen,
            &context,
        );
        self.samples.correct(&mut catalog);
        Ok(Some(Forecast {
            foreseen,
            catalog,
            room,
        }))
    }

    async fn catalog(
        &self,
        terms: &Terms,
        asking: Vec<&Workload>,
    ) -> Result<Catalog, BackendError> {
        let mut described = self.backend.shapes().await?;
        described.extend(terms.shapes.clone());
        let choices = match &terms.instance_types {
            Some(allowed) => allowed.clone(),
            None if !described.is_empty() => described.keys().cloned().collect(),
            // A pod that does not say which architecture its image is for most likely means this one.
            None => (shapes::all().filter(|(_, shape)| shape.arch == "amd64"))
                .map(|(name, _)| name)
                .collect(),
        };
        let named = (asking.iter().filter(|_| terms.instance_types.is_none()))
            .flat_map(|workload| workload.pod_sets.iter().flatten())
            .filter_map(|set| set.instance_type.as_ref());
        let names: BTreeSet<_> = choices.iter().chain(named).collect();
        let shapes = names.into_iter().filter_map(|name| {
            let hardware = described
                .get(name)
                .copied()
                .or_else(|| shapes::lookup(name));
            Some((name.clone(), self.backend.node_shape(name, hardware)?))
        });
        Ok(Catalog {
            shapes: shapes.collect(),
            choices,
            ..Catalog::default()
        })
    }
}

/// Takes as many of `admitted` as the workload has templates.
fn read_admitted<'a>(
    workload: &mut Workload,
    admitted: &mut impl Iterator<Item = &'a Arc<Pod>>,
    context: &Context,
) {
    let (mut fault, mut priority) = (None, None);
    let sets = workload
        .pod_sets
        .iter_mut()
        .flatten()
        .filter(|it| it.template.is_some());
    for (number, (set, pod)) in sets.zip(admitted).enumerate() {
        priority = priority.max(pod.spec.as_ref().and_then(|it| it.priority));
        let Ok(mut shape) = PodShape::of_pod(pod, context) else {
            continue;
        };
        if let Some(key) = pod.annotations().get(REQUIRED_TOPOLOGY) {
            shape = shape.together_in(key, number);
        }
        fault = fault.or(shape.unfollowed.clone());
        set.pods.pod = match workload.owner {
            // Kueue adds this selector, and the pods then spread over their own nodes alone.
            Some(_) if workload.kind == Kind::Provision => {
                shape.selecting(claim::WORKLOAD, &workload.id)
            }
            _ => shape,
        };
    }
    workload.priority = workload.priority.or(priority);
    if let Some(why) = fault {
        workload.pod_sets = Err(Fault::Invalid(format!(
            "no node is made for one of its pods, because {why}"
        )));
    } else if let Ok(sets) = &mut workload.pod_sets {
        // Admission can make a template larger.
        workload.pod_sets = bounded(std::mem::take(sets).into_iter().map(Ok));
    }
}

impl Samples {
    /// From the pools of the workloads `ids`. Older pools may have been made under other settings.
    fn take(
        &self,
        ids: &BTreeSet<&String>,
        seen: &Seen,
        foreseen: &BTreeMap<String, NodeShape>,
        context: &Context,
    ) {
        let is_new = |pool: &&Pool| {
            pool.spec
                .labels
                .get(claim::WORKLOAD)
                .is_some_and(|id| ids.contains(id))
        };
        let pools = HashMap::<_, _>::from_iter(
            seen.pools
                .iter()
                .filter(is_new)
                .map(|it| (&it.spec.name, &it.spec.instance_type)),
        );
        let has_reported = |node: &Node| {
            node.status
                .as_ref()
                .is_some_and(|it| it.allocatable.is_some())
        };
        for node in seen
            .nodes
            .iter()
            .filter(|it| packing::is_ready(it) && has_reported(it))
        {
            let instance_type = node.labels().get(claim::POOL).and_then(|it| pools.get(it));
            if let Some((name, foreseen)) = instance_type.and_then(|it| foreseen.get_key_value(*it))
            {
                let sample = Sample {
                    foreseen: foreseen.clone(),
                    node: NodeShape::of_node(node, context),
                };
                self.0.lock().insert(name.clone(), sample);
            }
        }
    }

    /// A node's report comes after the node, often when its workload has begun.
    fn update_zones(&self, surroundings: &crate::surroundings::Surroundings) {
        let mut samples = self.0.lock();
        let lacking = Vec::from_iter(
            samples
                .values_mut()
                .filter(|it| it.foreseen.zones.is_some() && it.node.zones.is_none()),
        );
        if let Some(context) = surroundings.context([].into_iter(), !lacking.is_empty()) {
            lacking.into_iter().for_each(|it| {
                it.node.zones = packing::reported_zones(&it.node.name, &context, true)
            });
        }
    }

    fn correct(&self, catalog: &mut Catalog) {
        for (name, Sample { foreseen, node }) in self.0.lock().iter() {
            if let Some(shape) = catalog.shapes.get_mut(name).filter(|it| *it == foreseen) {
                shape.correct_by(node);
                catalog
                    .corrected
                    .extend((shape != foreseen).then(|| name.clone()));
            }
        }
    }
}

/// Errs towards true. It saves a settled cluster from working out shapes.
fn may_be_sized(workload: &Workload) -> bool {
    workload.ended.is_none()
        && match workload.state() {
            None => workload.asking,
            Some(State::Waiting | State::Provisioning) => !workload.is_evicted(),
            // What a check has booked must be sized as it was.
            Some(state) => {
                workload.kind == Kind::AppWrapper && workload.asking
                    || matches!(workload.kind, Kind::Check { .. }) && state.is_served()
            }
        }
}
