//! A client that writes without retrying, and remembers what was acknowledged.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use hostel_reconcile::{Connection, Filter};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::ResourceExt;
use parking_lot::Mutex;
use serde_json::json;
use tokio::{task::JoinSet, time::Instant};

const PACE: Duration = Duration::from_millis(200);

#[derive(Default)]
struct Record {
    acknowledged: BTreeSet<String>,
    /// These three since the last report.
    sent: usize,
    failures: Vec<String>,
    slowest: Duration,
}

pub struct Writer {
    api: Connection,
    record: Arc<Mutex<Record>>,
    _task: JoinSet<()>,
}

impl Writer {
    pub fn start(api: &Connection) -> Self {
        let record = Arc::<Mutex<Record>>::default();
        let mut task = JoinSet::new();
        task.spawn(write(api.clone(), Arc::clone(&record)));
        Self {
            api: api.clone(),
            record,
            _task: task,
        }
    }

    /// Checks that every acknowledged write is there, and describes the requests since the last call.
    pub async fn verify(&self) -> String {
        let (acknowledged, sent, failures, slowest) = {
            let record = &mut *self.record.lock();
            (
                record.acknowledged.clone(),
                std::mem::take(&mut record.sent),
                std::mem::take(&mut record.failures),
                std::mem::take(&mut record.slowest),
            )
        };
        let stored = hostel_testkit::eventually("the writes to be listed", || async {
            self.api
                .list::<ConfigMap>(Filter::namespace("default"))
                .await
                .ok()
        });
        let stored = stored.await.iter().map(ResourceExt::name_any).collect();
        let lost: Vec<_> = acknowledged.difference(&stored).collect();
        assert!(lost.is_empty(), "acknowledged, but lost: {lost:?}");
        assert!(failures.len() < sent, "no write succeeded: {failures:?}");
        let failed = failures.len();
        let causes: BTreeSet<_> = failures.into_iter().collect();
        format!(
            "{failed} of {sent} writes failed, the slowest took {slowest:.1?}, none is lost {causes:?}"
        )
    }
}

async fn write(api: Connection, record: Arc<Mutex<Record>>) {
    for number in 0.. {
        let name = format!("write-{number}");
        let object = json!({"metadata": {"namespace": "default", "name": name}});
        let began = Instant::now();
        let answer = api
            .create::<ConfigMap>(&serde_json::from_value(object).unwrap())
            .await;
        {
            let mut record = record.lock();
            record.sent += 1;
            record.slowest = record.slowest.max(began.elapsed());
            match answer {
                Ok(_) => drop(record.acknowledged.insert(name)),
                Err(error) => record.failures.push(error.message),
            }
        }
        tokio::time::sleep_until(began + PACE).await;
    }
}
