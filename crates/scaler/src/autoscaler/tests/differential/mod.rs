//! The planner against the real kube-scheduler, on generated clusters. `HOSTEL_TEST_SEEDS`, such
//! as `0..1000`, chooses the cases.

mod bench;
mod cases;
mod workloads;

use rand::{SeedableRng, rngs::StdRng, seq::SliceRandom};

use self::{bench::Bench, cases::Dice};
use super::*;
use crate::{autoscaler::pods::goes_with_its_node, demand::pods::node_name, packing::PodShape};

#[derive(Debug, Default)]
struct Tally {
    bought: u32,
    /// The scheduler put their pods on other nodes that were bought with them, and they were given back.
    passed_over: u32,
    unservable: usize,
    removed: u32,
    moved: usize,
    workloads: workloads::Tally,
}

struct Case<'a> {
    bench: &'a mut Bench,
    tally: &'a mut Tally,
    dice: Dice,
    paper: Paper,
    daemon: Option<Pod>,
    waiting: Vec<Arc<Pod>>,
}

#[tokio::test]
async fn the_scheduler_runs_the_pods_on_the_nodes_that_are_bought_and_kept() {
    let seeds = std::env::var("HOSTEL_TEST_SEEDS").unwrap_or("0..25".to_owned());
    let (first, end) = seeds.split_once("..").unwrap();
    let (mut bench, mut tally) = (Bench::start().await, Tally::default());
    for seed in first.parse::<u64>().unwrap()..end.parse().unwrap() {
        println!("seed {seed}");
        let mut dice = Dice(StdRng::seed_from_u64(seed));
        let mut paper = Paper::new(
            json!({"scaleDown": {"delayAfterAddSeconds": 0, "delayAfterFailureSeconds": 0, "unneededDurationSeconds": 0, "utilizationThresholdPercent": 100}}),
        );
        let daemon = dice.one_in(3).then(|| dice.daemon());
        paper.world.daemons = daemon
            .iter()
            .map(|it| PodShape::of_pod(it, &bench.context).unwrap().into())
            .collect();
        (paper.world.pools, paper.world.context) = (dice.pools(), bench.context.clone());
        Case {
            bench: &mut bench,
            tally: &mut tally,
            dice,
            paper,
            daemon,
            waiting: Vec::new(),
        }
        .run()
        .await;
    }
    println!("{} verdicts agree; {tally:?}", bench.verdicts);
    assert!(
        tally.bought > 0 && tally.moved > 0,
        "the cases show nothing"
    );
}

impl Case<'_> {
    async fn run(mut self) {
        for pool in 0..self.paper.world.pools.len() {
            for _ in 0..self.dice.pick(&[0, 0, 1, 2]) {
                self.add_node(pool).await;
            }
        }
        for (pod, count) in self.dice.apps() {
            self.waiting
                .extend(std::iter::repeat_n(Arc::new(pod), count as usize));
        }
        self.settle().await;
        let unused = self.grow().await;
        self.no_further_node_would_help().await;
        self.tally.unservable += std::mem::take(&mut self.waiting).len();
        self.shrink().await;
        let is_kept = |name: &String| {
            self.bench.nodes.iter().any(|it| it.name_any() == *name) && !self.is_used(name)
        };
        assert!(!unused.iter().any(is_kept), "an unused node stays");
        let dice = &mut self.dice;
        self.bench
            .remove_pods(|pod| !goes_with_its_node(pod) && dice.one_in(2))
            .await;
        self.shrink().await;
        self.serve_a_workload().await;
        while let Some(node) = self.bench.nodes.last().cloned() {
            self.bench.remove_node(&node.name_any()).await;
        }
    }

    /// Tries the waiting pods in any order until the scheduler takes no more, and says how many it took.
    async fn settle(&mut self) -> usize {
        let before = self.waiting.len();
        self.waiting.shuffle(&mut self.dice.0);
        let mut denied = Vec::<Arc<Pod>>::new();
        while let Some(pod) = self.waiting.pop() {
            let twin = denied
                .iter()
                .find(|it| it.labels() == pod.labels())
                .cloned();
            match if twin.is_some() {
                twin
            } else {
                self.bench.place(&pod).await
            } {
                Some(pod) => denied.push(pod),
                None => drop(self.waiting.splice(..0, denied.drain(..))),
            }
        }
        self.waiting = denied;
        before - self.waiting.len()
    }

    fn plan(&mut self, scales_down: bool) -> Plan {
        let world = &mut self.paper.world;
        world.settings.scales_down = scales_down;
        world.machines = world
            .pools
            .iter()
            .flat_map(|it| it.machines.clone())
            .collect();
        world.nodes.clone_from(&self.bench.nodes);
        world.pods = [&self.bench.bound[..], &self.waiting].concat();
        plan(world, &mut Memory::default())
    }

    /// Returns the nodes that got no pod.
    async fn grow(&mut self) -> Vec<String> {
        let mut bought = Vec::new();
        loop {
            let plan = self.plan(false);
            if plan.resize.is_empty() {
                self.tally.bought += bought.len() as u32;
                bought.retain(|name: &String| !self.is_used(name));
                self.tally.passed_over += bought.len() as u32;

                return bought;
            }
            for at in 0..self.paper.world.pools.len() {
                let pool = &self.paper.world.pools[at];
                for _ in pool.replicas..plan.resize.get(&pool.name).map_or(0, |it| it.replicas) {
                    bought.push(self.add_node(at).await);
                }
            }
            assert!(self.settle().await > 0, "{plan:?} ran no pod");
        }
    }

    async fn no_further_node_would_help(&mut self) {
        for at in 0..self.paper.world.pools.len() {
            let pool = &self.paper.world.pools[at];
            if !self.waiting.is_empty() && pool.replicas < pool.max {
                let node = self.add_node(at).await;
                assert_eq!(self.settle().await, 0, "{node} was not bought");
                self.remove_node(&node).await;
            }
        }
    }

    async fn shrink(&mut self) {
        loop {
            let closed = self.plan(true).close;
            if closed.is_empty() {
                return;
            }
            for node in &closed {
                let pods = self.remove_node(node).await;
                self.waiting
                    .extend(pods.into_iter().filter(|it| !goes_with_its_node(it)));
            }
            self.tally.removed += closed.len() as u32;
            self.tally.moved += self.settle().await;
            assert!(
                self.waiting.is_empty(),
                "removing {closed:?} strands {}",
                json!(*self.waiting[0])
            );
        }
    }

    fn is_used(&self, node: &str) -> bool {
        self.bench
            .bound
            .iter()
            .any(|pod| node_name(pod) == Some(node) && !goes_with_its_node(pod))
    }

    async fn add_node(&mut self, pool: usize) -> String {
        let pool = &mut self.paper.world.pools[pool];
        let name = self
            .bench
            .add_node(pool.predicted.as_ref().unwrap(), self.daemon.as_ref())
            .await;
        let mut machine = Machine::default();
        machine.metadata.name = Some(name.clone());
        machine.status.get_or_insert_default().node_ref = Some(NodeRef { name: name.clone() });
        pool.machines.push(Arc::new(machine));
        pool.replicas += 1;
        name
    }

    async fn remove_node(&mut self, name: &str) -> Vec<Arc<Pod>> {
        for pool in &mut self.paper.world.pools {
            pool.machines.retain(|it| it.name_any() != name);
            pool.replicas = pool.machines.len() as u32;
        }
        self.bench.remove_node(name).await
    }
}
