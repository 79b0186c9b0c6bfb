//! Carries a plan out, going on past a workload or a pool that fails.
//!
//! Pools are not always Kubernetes objects, so their changes go to a back end. Writes to workloads
//! go through the executor that all controllers share.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use futures::{FutureExt, StreamExt, stream};
use hostel_reconcile::{Event, Object, RateLimiter, Server, Severity, Write};
use kube::ResourceExt;
use parking_lot::Mutex;

use crate::{
    backend::{Backend, BackendError, Pool},
    demand::{
        FINALIZER, Workload, app_wrapper::AppWrapper, provisioning_request::ProvisioningRequest,
    },
    planner::{Change, Input, Plan, Step},
    record::{Record, State, reason},
};

/// Changes of pools and of workloads' states a second, and the burst. They reach the back end and the log.
const CHANGES: (u32, u32) = (20, 1000);

type Outcome<T = ()> = Result<T, BackendError>;

/// What a workload was read from, and is written to.
pub enum Source {
    AppWrapper(Arc<AppWrapper>),
    Request(Arc<ProvisioningRequest>),
}

/// The part of a [`Backend`] that changes pools.
pub trait Pools {
    async fn change(&self, change: &Change) -> Outcome;
}

impl Pools for dyn Backend + '_ {
    async fn change(&self, change: &Change) -> Outcome {
        match change {
            Change::Create(spec) => self.create(spec).await,
            Change::Update(spec) => self.update(spec).await,
            Change::Delete(pool) => self.delete(pool).await,
        }
    }
}

/// It only shapes messages and rates, so losing it is harmless.
pub struct Memory {
    /// By workload ID.
    errors: Mutex<HashMap<String, String>>,
    /// The pools whose sweep has been logged.
    swept: Mutex<HashSet<String>>,
    changes: RateLimiter,
}

impl Default for Memory {
    fn default() -> Self {
        Self {
            errors: Mutex::default(),
            swept: Mutex::default(),
            changes: RateLimiter::new(CHANGES.0, CHANGES.1),
        }
    }
}

impl Memory {
    /// Forgets the workloads and pools that are gone, and returns the errors of the others.
    pub(crate) fn errors_of(
        &self,
        workloads: &[Workload],
        pools: &[Pool],
    ) -> HashMap<String, String> {
        (self.swept.lock()).retain(|name| pools.iter().any(|it| it.spec.name == *name));
        let mut errors = self.errors.lock();
        errors.retain(|id, _| workloads.iter().any(|it| it.id == *id));
        errors.clone()
    }
}

pub struct Executor<'a, S, P: ?Sized> {
    /// The cluster that the workloads are in.
    pub cluster: &'a S,
    pub pools: &'a P,
    pub memory: &'a Memory,
    /// How many workloads are dealt with at a time.
    pub at_once: usize,
}

impl<S: Server, P: Pools + ?Sized> Executor<'_, S, P> {
    /// Returns the first error.
    pub(crate) async fn execute(&self, input: &Input, sources: &[Source], plan: Plan) -> Outcome {
        let mut work = Vec::new();
        for step in plan.steps {
            work.push(
                self.step(input, &sources[step.workload], step)
                    .left_future(),
            );
        }
        for (change, why) in plan.sweep {
            work.push(self.sweep(change, why).right_future());
        }
        let outcomes: Vec<_> = stream::iter(work)
            .buffer_unordered(self.at_once)
            .collect()
            .await;
        outcomes.into_iter().collect()
    }

    async fn sweep(&self, change: Change, why: &str) -> Outcome {
        self.change(std::slice::from_ref(&change), false).await?;
        if let Change::Delete(Pool { spec, .. }) = change
            && self.memory.swept.lock().insert(spec.name.clone())
        {
            tracing::info!("pool {} is deleted: {why}", spec.name);
        }
        Ok(())
    }

    async fn step(&self, input: &Input, source: &Source, step: Step) -> Outcome {
        let request = match source {
            Source::AppWrapper(wrapper) => return self.advance(input, wrapper, step).await.1,
            Source::Request(request) => request,
        };
        let workload = &input.workloads[step.workload];
        let (written, outcome) = self.advance(input, request, step).await;
        let Some((request, Some(record))) = written else {
            return outcome;
        };
        let status = Write::status(&request, request.status_for(workload, &record));
        let told = hostel_reconcile::Plan::only(status)
            .apply(self.cluster)
            .await;
        outcome.and(told.map(drop).map_err(Into::into))
    }

    /// Returns the object as it now is and the record that it holds, unless it could not be written.
    async fn advance<K: Object>(
        &self,
        input: &Input,
        object: &Arc<K>,
        step: Step,
    ) -> (Option<(Arc<K>, Option<Record>)>, Outcome) {
        let (workload, record) = (&input.workloads[step.workload], step.record);
        let old = workload.record.as_ref();
        let object = match self
            .write(
                object,
                workload,
                old,
                record.as_ref(),
                (step.finalizer, step.has_learnt),
            )
            .await
        {
            Ok(written) => written,
            Err(error) => return (None, Err(error)),
        };
        let is_buying = record
            .as_ref()
            .is_some_and(|it| it.state == State::Provisioning);
        match self.change(&step.changes, is_buying).await {
            Err(BackendError::Refused(why)) if is_buying => {
                let message = format!("its pool was refused: {why}");
                let failed = Record::new(State::Failed, reason::REFUSED, &message, input.now);
                match self
                    .write(
                        &object,
                        workload,
                        record.as_ref(),
                        Some(&failed),
                        (step.finalizer, false),
                    )
                    .await
                {
                    Ok(written) => (Some((written, Some(failed))), Ok(())),
                    Err(error) => (None, Err(error)),
                }
            }
            Err(error) => {
                // The first is kept. OCM's differ each time, and writing each to the workload
                // would start the next reconcile at once, without back-off.
                (self.memory.errors.lock().entry(workload.id.clone()))
                    .or_insert_with(|| error.to_string());
                (Some((object, record)), Err(error))
            }
            Ok(()) => {
                self.memory.errors.lock().remove(&workload.id);
                (Some((object, record)), Ok(()))
            }
        }
    }

    async fn change(&self, changes: &[Change], is_buying: bool) -> Outcome {
        let mut outcome = Ok(());
        for change in changes {
            self.memory.changes.take(1).await;
            outcome = outcome.and(match (change, self.pools.change(change).await) {
                // A pool that cannot be made warm must not stay with its workload for ever.
                (Change::Update(spec), Err(BackendError::Refused(_))) if !is_buying => {
                    let pool = Pool {
                        spec: spec.clone(),
                        ..Pool::default()
                    };
                    self.pools.change(&Change::Delete(pool)).await
                }
                (_, changed) => changed,
            });
            if is_buying && outcome.is_err() {
                break;
            }
        }
        outcome
    }

    /// Gives the workload its record, and adds or removes the finalizer. It is one conditional
    /// write, so that of two attempts at the same transition only one is announced. Returns the
    /// object as it now is.
    async fn write<K: Object>(
        &self,
        object: &Arc<K>,
        workload: &Workload,
        old: Option<&Record>,
        new: Option<&Record>,
        (finalizer, has_learnt): (bool, bool),
    ) -> Outcome<Arc<K>> {
        if old == new && object.finalizers().iter().any(|it| it == FINALIZER) == finalizer {
            return Ok(object.clone());
        }
        let mut wanted = K::clone(object);
        wanted.finalizers_mut().retain(|it| it != FINALIZER);
        (wanted.finalizers_mut()).extend(finalizer.then(|| FINALIZER.to_owned()));
        Record::store(new, &workload.id, wanted.annotations_mut());
        let is_news = |new: &&Record| {
            let is_new_state = Some(new.state) != old.map(|old| old.state)
                && !matches!(new.state, State::InUse | State::Idle);
            is_new_state || has_learnt
        };
        let event = new.filter(is_news).map(|Record { state, message, .. }| {
            let severity = if *state == State::Failed {
                Severity::Warning
            } else {
                Severity::Normal
            };
            Event::new(&**object, severity, &format!("Capacity{state:?}"), message)
        });
        if event.is_some() {
            self.memory.changes.take(1).await;
        }
        let write = Write::update(object, wanted.clone()).announcing(event);
        wanted.meta_mut().resource_version = write.send(self.cluster).await?;
        Ok(Arc::new(wanted))
    }
}
