//! Serves the workloads of one cluster. One reconcile covers them all, because they share the cap.

mod cluster;
pub(crate) mod execute;
mod forecast;
pub(crate) mod nodes;
mod tolerations;

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use hostel_reconcile::{Connection, Controller, Next, Queue};
use jiff::Timestamp;

use self::cluster::Cluster;
use crate::{
    Terms,
    backend::{Backend, BackendError},
    demand::pods,
    planner::{self, Input, Plan},
    record::State,
};

/// Finds pools that changed behind a back end that cannot watch.
const RESYNC: Duration = Duration::from_secs(60);
const AT_ONCE: usize = 8;
const UNTIL_WATCHING: Duration = Duration::from_millis(100);

/// What the scaler may do in a cluster now.
pub(crate) struct ActivePolicy {
    /// `None` where there is no policy. What was begun under an earlier one is still seen through.
    pub terms: Option<Terms>,
    /// Why no pool can be made.
    pub obstacle: Option<String>,
}

/// Gives the workloads of `cluster` pools from `backend`, until it is dropped.
pub async fn serve(cluster: Connection, backend: Arc<dyn Backend>, terms: Terms) {
    let active_policy = move || ActivePolicy {
        terms: Some(terms.clone()),
        obstacle: None,
    };
    Scaler::new(cluster, backend, String::new(), Box::new(active_policy))
        .run()
        .await;
}

pub(crate) struct Scaler {
    cluster: Cluster,
    backend: Arc<dyn Backend>,
    /// The cluster's name, where there are several.
    scope: String,
    active_policy: Box<dyn Fn() -> ActivePolicy + Send + Sync>,
    queue: Queue<String>,
    memory: execute::Memory,
    samples: forecast::Samples,
}

impl Scaler {
    pub fn new(
        connection: Connection,
        backend: Arc<dyn Backend>,
        scope: String,
        active_policy: Box<dyn Fn() -> ActivePolicy + Send + Sync>,
    ) -> Self {
        let queue = Queue::new("scaler");
        let (waker, key) = (queue.clone(), key(&scope));
        let wake: Arc<dyn Fn() + Send + Sync> =
            Arc::new(move || waker.push(key.clone(), "watched object"));
        backend.on_change(Arc::clone(&wake));
        Self {
            cluster: Cluster::new(connection, wake),
            backend,
            scope,
            active_policy,
            queue,
            memory: execute::Memory::default(),
            samples: forecast::Samples::default(),
        }
    }

    pub fn wake(&self, cause: &'static str) {
        self.queue.push(key(&self.scope), cause);
    }

    pub async fn run(&self) {
        let controller = Controller::on(self.queue.clone()).starts_with(key(&self.scope));
        tokio::join!(
            controller.run(|_| self.reconcile()),
            self.cluster.tolerations.run()
        );
    }

    async fn reconcile(&self) -> Result<Next, BackendError> {
        let active_policy = (self.active_policy)();
        if !self.cluster.is_watching() {
            return Ok(Next::After(UNTIL_WATCHING));
        }
        // Before the workloads, so that a pool is never newer than the list that lacks its holder.
        let pools = self.backend.list().await?;
        let Some((objects, mut workloads)) = self.cluster.workloads(active_policy.terms.is_some())
        else {
            return Ok(Next::After(UNTIL_WATCHING));
        };
        let unreadable = self.cluster.unreadable(&pools);
        // Pods are not watched in a cluster from which no workload can come.
        let expects_work = active_policy.terms.is_some() && self.cluster.can_have_workloads();
        if !expects_work && workloads.is_empty() && pools.is_empty() {
            return Ok(Next::Idle);
        }
        let Some(contents) = self.cluster.contents() else {
            return Ok(Next::After(UNTIL_WATCHING));
        };
        let (nodes, all_pods) = (contents.nodes.all(), contents.pods.all());
        let denied = pods::measure(&mut workloads, &all_pods, &contents.jobs.all());
        self.cluster.tolerations.admit(&workloads);
        let terms = active_policy.terms.unwrap_or_default();
        let seen = forecast::Seen {
            terms: &terms,
            pools: &pools,
            nodes: &nodes,
            pods: &all_pods,
            denied,
            daemon_sets: contents.daemon_sets.all(),
        };
        let Some(forecast::Forecast {
            foreseen,
            catalog,
            room,
        }) = self.forecast(&mut workloads, seen).await?
        else {
            return Ok(Next::After(UNTIL_WATCHING));
        };
        let input = Input {
            now: Timestamp::now(),
            terms,
            obstacle: active_policy.obstacle,
            scope: self.scope.clone(),
            max_name_length: self.backend.max_name_length(),
            nodes: nodes::count(&pools, &nodes, &all_pods, &foreseen),
            errors: self.memory.errors_of(&workloads, &pools),
            workloads,
            unreadable,
            pools,
            catalog,
            room,
        };
        // However much a cluster asks for, it holds up no other and takes half a core at most.
        let planned = tokio::task::spawn_blocking(move || {
            let began = Instant::now();
            let plan = planner::plan(&input);
            (input, plan, began.elapsed())
        });
        let (input, plan, took) =
            (planned.await).map_err(|error| BackendError::Unavailable(error.to_string()))?;
        let next = self.next(&input, &plan);
        let executor = execute::Executor {
            cluster: &self.cluster.connection,
            pools: &*self.backend,
            memory: &self.memory,
            at_once: AT_ONCE,
        };
        let done = executor.execute(&input, &objects, plan).await;
        tokio::time::sleep(took).await;
        done.map(|()| next)
    }

    fn next(&self, input: &Input, plan: &Plan) -> Next {
        let is_moving = |step: &planner::Step| {
            let state = step.record.as_ref().map(|record| record.state);
            !step.changes.is_empty() || state == Some(State::Provisioning)
        };
        let in_flux = !plan.sweep.is_empty()
            || plan.steps.iter().any(is_moving)
            || input.pools.iter().any(|pool| pool.deleting);
        let poll = if in_flux {
            self.backend.poll_interval()
        } else {
            RESYNC
        };
        match Next::at(plan.wake) {
            Next::After(wake) => Next::After(wake.min(poll)),
            Next::Idle => Next::After(poll),
        }
    }
}

fn key(scope: &str) -> String {
    format!("workloads {scope}").trim_end().to_owned()
}
