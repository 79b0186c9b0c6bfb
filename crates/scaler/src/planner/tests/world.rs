//! A cluster and a back end in memory, in which every write succeeds.

use crate::{
    packing::{PodGroup, PodShape, Resources},
    planner::*,
};

pub const SMALL: &str = "m5.large";
pub const GPU: &str = "g4dn.xlarge";

/// Pods that each fill a node of their type.
pub fn pods(instance_type: &str, count: u32) -> PodSet {
    let cpu = if instance_type == SMALL { 2000 } else { 4000 };
    let pod = PodShape::needing(Resources::from_iter([("cpu", cpu)]));
    PodSet {
        pods: PodGroup { pod, count },
        instance_type: Some(instance_type.to_owned()),
        template: None,
    }
}

pub struct World(pub Input);

impl World {
    pub fn new(max_nodes: u32) -> Self {
        let shape = |name: &str| {
            let shape = NodeShape::simulated(name, hostel_api::shapes::lookup(name).unwrap());
            (name.to_owned(), shape)
        };
        Self(Input {
            now: "2026-01-01T00:00:00Z".parse().unwrap(),
            terms: Terms {
                max_nodes,
                ..Terms::default()
            },
            max_name_length: 15,
            catalog: Catalog {
                shapes: [shape(SMALL), shape(GPU)].into(),
                choices: vec![SMALL.to_owned(), GPU.to_owned()],
                ..Catalog::default()
            },
            ..Input::default()
        })
    }

    pub fn submit(&mut self, kind: Kind, sets: Vec<PodSet>) -> usize {
        self.wait(1);
        let index = self.0.workloads.len();
        let name = format!("work-{}", self.0.now.as_second());
        let meta = kube::api::ObjectMeta {
            uid: Some(name.clone()),
            name: Some(name),
            namespace: Some("ns".to_owned()),
            ..Default::default()
        };
        let mut workload = Workload::new(kind, &meta);
        (workload.created, workload.pod_sets) = (self.0.now, Ok(sets));
        self.0.workloads.push(workload);
        index
    }

    pub fn wrap(&mut self, sets: &[(&str, u32)]) -> usize {
        let sets = sets.iter().map(|(name, count)| pods(name, *count));
        self.submit(Kind::AppWrapper, sets.collect())
    }

    pub fn wait(&mut self, seconds: u64) {
        self.0.now += Duration::from_secs(seconds);
    }

    /// Carries out one plan, and returns whether it changed anything.
    fn pass(&mut self) -> bool {
        let plan = plan(&self.0);
        let (mut changes, mut recorded) = (Vec::new(), false);
        for step in plan.steps {
            let workload = &mut self.0.workloads[step.workload];
            recorded |=
                (&workload.record, workload.has_finalizer) != (&step.record, step.finalizer);
            (workload.record, workload.has_finalizer) = (step.record, step.finalizer);
            changes.extend(step.changes);
        }
        changes.extend(plan.sweep.into_iter().map(|(change, _)| change));
        let changed = recorded || !changes.is_empty();
        changes.into_iter().for_each(|change| self.change(change));
        changed
    }

    fn change(&mut self, change: Change) {
        let (Change::Create(spec) | Change::Update(spec) | Change::Delete(Pool { spec, .. })) =
            change.clone();
        let found = self.0.pools.iter_mut().find(|it| it.spec.name == spec.name);
        match (change, found) {
            (Change::Create(_), None) => self.0.pools.push(Pool {
                spec,
                ..Pool::default()
            }),
            (Change::Update(_), Some(pool)) if !pool.deleting => {
                self.0.nodes.entry(spec.name.clone()).or_default().ready = 0;
                pool.spec = spec;
            }
            (Change::Delete(_), Some(pool)) => pool.deleting = true,
            (change, _) => panic!("impossible: {change:?}"),
        }
    }

    pub fn settle(&mut self) {
        assert!((0..10).any(|_| !self.pass()), "it never settles");
    }

    /// Machines come and go.
    pub fn boot(&mut self) {
        self.0.pools.retain(|pool| !pool.deleting);
        let all = |count| Nodes {
            present: count,
            ready: count,
            ..Nodes::default()
        };
        let pools = self.0.pools.iter();
        self.0.nodes = pools
            .map(|it| (it.spec.name.clone(), all(it.spec.replicas)))
            .collect();
    }

    pub fn run(&mut self) {
        for _ in 0..4 {
            self.settle();
            self.boot();
        }
        self.settle();
    }

    pub fn end(&mut self, index: usize) {
        self.0.workloads[index].ended = Some("completed");
    }

    pub fn told(&self, index: usize) -> &Record {
        self.0.workloads[index].record.as_ref().unwrap()
    }

    pub fn states(&self) -> Vec<State> {
        self.0
            .workloads
            .iter()
            .filter_map(Workload::state)
            .collect()
    }

    pub fn sizes(&self) -> Vec<(&str, u32)> {
        let pools = self.0.pools.iter().filter(|pool| !pool.deleting);
        pools
            .map(|it| (it.spec.instance_type.as_str(), it.spec.replicas))
            .collect()
    }

    pub fn held_by(&self, workload: &Workload) -> impl Iterator<Item = &Pool> {
        (self.0.pools.iter()).filter(|it| it.spec.labels.get(claim::WORKLOAD) == Some(&workload.id))
    }
}
