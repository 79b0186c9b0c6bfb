//! Carries a plan out, going on past a workload or a pool that fails.

use futures::{FutureExt, StreamExt, stream};
use hostel_reconcile::{Object, Severity};
use jiff::Timestamp;
use kube::ResourceExt;
use serde_json::{Value, json};

use super::{Scaler, cluster::Source};
use crate::{
    backend::{BackendError, Pool},
    demand::{FINALIZER, Workload},
    planner::{Change, Input, Plan, Step},
    record::{Record, State, reason},
};

const AT_ONCE: usize = 8;

type Outcome<T = ()> = Result<T, BackendError>;

impl Scaler {
    /// Returns the first error.
    pub(super) async fn execute(&self, input: &Input, sources: &[Source], plan: Plan) -> Outcome {
        let mut work = Vec::new();
        for step in plan.steps {
            let (source, workload) = (&sources[step.workload], &input.workloads[step.workload]);
            work.push(self.step(source, workload, step).boxed());
        }
        for (pool, why) in plan.sweep {
            work.push(self.sweep(pool, why).boxed());
        }
        let outcomes: Vec<_> = stream::iter(work).buffer_unordered(AT_ONCE).collect().await;
        outcomes.into_iter().collect()
    }

    async fn sweep(&self, pool: Pool, why: &str) -> Outcome {
        self.backend.delete(&pool).await?;
        if self.swept.lock().insert(pool.spec.name.clone()) {
            tracing::info!(
                cluster = self.scope,
                "pool {} is deleted: {why}",
                pool.spec.name
            );
        }
        Ok(())
    }

    async fn step(&self, source: &Source, workload: &Workload, step: Step) -> Outcome {
        let request = match source {
            Source::AppWrapper(wrapper) => return self.advance(&**wrapper, workload, step).await.2,
            Source::Request(request) => request,
        };
        let (written, record, outcome) = self.advance(&**request, workload, step).await;
        let request = written.as_ref().unwrap_or(request);
        if let Some(record) = record {
            let status = request.status_for(workload, &record);
            match self.cluster.connection.patch_status(request, &status).await {
                Err(error) if !error.is_not_found() => return outcome.and(Err(error.into())),
                _ => {}
            }
        }
        outcome
    }

    /// Returns the object if it was written, and the record that it now holds.
    async fn advance<K: Object>(
        &self,
        object: &K,
        workload: &Workload,
        step: Step,
    ) -> (Option<K>, Option<Record>, Outcome) {
        let (old, record) = (workload.record.as_ref(), step.record);
        let written = match self
            .write(object, workload, old, record.as_ref(), step.finalizer)
            .await
        {
            Ok(written) => written,
            Err(error) => return (None, None, Err(error)),
        };
        let is_buying = record
            .as_ref()
            .is_some_and(|it| it.state == State::Provisioning);
        match self.change(&step.changes, is_buying).await {
            Err(BackendError::Refused(why)) if is_buying => {
                let message = format!("its pool was refused: {why}");
                let failed =
                    Record::new(State::Failed, reason::REFUSED, &message, Timestamp::now());
                let object = written.as_ref().unwrap_or(object);
                match self
                    .write(object, workload, record.as_ref(), Some(&failed), true)
                    .await
                {
                    Ok(written) => (written, Some(failed), Ok(())),
                    Err(error) => (None, None, Err(error)),
                }
            }
            Err(error) => {
                // The first is kept. OCM's differ each time, and writing each to the workload
                // would start the next pass at once, without back-off.
                (self.errors.lock().entry(workload.id.clone()))
                    .or_insert_with(|| error.to_string());
                (written, record, Err(error))
            }
            Ok(()) => {
                self.errors.lock().remove(&workload.id);
                (written, record, Ok(()))
            }
        }
    }

    async fn change(&self, changes: &[Change], is_buying: bool) -> Outcome {
        let mut outcome = Ok(());
        for change in changes {
            self.changes.take(1).await;
            outcome = outcome.and(match change {
                Change::Create(spec) => self.backend.create(spec).await,
                Change::Delete(pool) => self.backend.delete(pool).await,
                Change::Update(spec) => match self.backend.update(spec).await {
                    // A pool that cannot be made warm must not stay with its workload for ever.
                    Err(BackendError::Refused(_)) if !is_buying => {
                        let spec = spec.clone();
                        self.backend
                            .delete(&Pool {
                                spec,
                                ..Pool::default()
                            })
                            .await
                    }
                    outcome => outcome,
                },
            });
            if is_buying && outcome.is_err() {
                break;
            }
        }
        outcome
    }

    /// One conditional write, so that of two attempts at the same transition only one is announced.
    async fn write<K: Object>(
        &self,
        object: &K,
        workload: &Workload,
        old: Option<&Record>,
        new: Option<&Record>,
        finalizer: bool,
    ) -> Outcome<Option<K>> {
        let Some(patch) = record_patch(object.finalizers(), workload, old, new, finalizer) else {
            return Ok(None);
        };
        let written = self
            .cluster
            .connection
            .patch_unchanged(object, patch)
            .await?;
        let was = old.map(|old| old.state);
        if let Some(new) = new.filter(|new| Some(new.state) != was)
            && !matches!(new.state, State::InUse | State::Idle)
        {
            self.changes.take(1).await;
            self.announce(&written, workload, new);
        }
        Ok(Some(written))
    }

    fn announce<K: Object>(&self, object: &K, workload: &Workload, record: &Record) {
        let Record { state, message, .. } = record;
        let (kind, key) = (workload.kind.name(), &workload.key);
        tracing::info!(cluster = self.scope, "{kind} {key}: {state:?}: {message:?}");
        let severity = match state {
            State::Failed => Severity::Warning,
            _ => Severity::Normal,
        };
        (self.cluster.connection).event(object, severity, &format!("Capacity{state:?}"), message);
    }
}

/// The merge patch that gives a workload its record and adds or removes the finalizer, if any.
pub(crate) fn record_patch(
    finalizers: &[String],
    workload: &Workload,
    old: Option<&Record>,
    new: Option<&Record>,
    finalizer: bool,
) -> Option<Value> {
    if old == new && finalizers.iter().any(|it| it == FINALIZER) == finalizer {
        return None;
    }
    let mut finalizers = finalizers.to_vec();
    finalizers.retain(|it| it != FINALIZER);
    finalizers.extend(finalizer.then(|| FINALIZER.to_owned()));
    let annotations = Record::patch(new, &workload.id);
    Some(json!({"metadata": {"annotations": annotations, "finalizers": finalizers}}))
}
