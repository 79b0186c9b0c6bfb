//! A back end whose every call goes wrong once, in each of the ways that it can.

use std::{
    collections::{BTreeMap, HashSet},
    sync::Arc,
    time::Duration,
};

use async_trait::async_trait;
use hostel_scaler::{
    Terms,
    backend::{Backend, BackendError, Pool, PoolSpec},
};
use hostel_testkit::eventually;
use parking_lot::Mutex;
use serde_json::json;
use tokio::sync::Notify;

use super::harness::*;

#[derive(Clone, Copy, Debug)]
enum Fault {
    FailsBefore,
    LosesTheAnswer,
    KillsBefore,
    KillsAfter,
}

struct Flaky {
    fault: Fault,
    state: Mutex<Ledger>,
    kill: Notify,
}

#[derive(Default)]
struct Ledger {
    pools: BTreeMap<String, Pool>,
    /// The calls that have gone wrong already.
    tried: HashSet<String>,
    created: usize,
    most_nodes: u32,
}

impl Flaky {
    async fn call(
        &self,
        call: String,
        effect: impl FnOnce(&mut Ledger),
    ) -> Result<(), BackendError> {
        {
            let mut ledger = self.state.lock();
            let is_first = ledger.tried.insert(call);
            if !is_first || matches!(self.fault, Fault::LosesTheAnswer | Fault::KillsAfter) {
                effect(&mut ledger);
                let nodes = ledger.pools.values().map(|pool| pool.spec.replicas).sum();
                ledger.most_nodes = ledger.most_nodes.max(nodes);
            }
            if !is_first {
                return Ok(());
            }
        }
        if matches!(self.fault, Fault::KillsBefore | Fault::KillsAfter) {
            self.kill.notify_one();
            std::future::pending::<()>().await;
        }
        Err(BackendError::Unavailable("no answer".to_owned()))
    }

    /// Waits until both pools of the workload are there.
    async fn pools_of(&self, name: &str) -> Vec<PoolSpec> {
        eventually(
            &format!("the pools of {name} ({:?})", self.fault),
            || async {
                let specs: Vec<_> = self
                    .state
                    .lock()
                    .pools
                    .values()
                    .map(|it| it.spec.clone())
                    .collect();
                (specs.len() == 2 && specs.iter().all(|it| it.labels.contains_key(name)))
                    .then_some(specs)
            },
        )
        .await
    }
}

#[async_trait]
impl Backend for Flaky {
    fn max_name_length(&self) -> usize {
        15
    }

    async fn list(&self) -> Result<Vec<Pool>, BackendError> {
        let pools: Vec<_> = self.state.lock().pools.values().cloned().collect();
        self.call(format!("list {pools:?}"), |_| ()).await?;
        // Machines take one more listing to go.
        self.state.lock().pools.retain(|_, pool| !pool.deleting);
        Ok(pools)
    }

    async fn create(&self, spec: &PoolSpec) -> Result<(), BackendError> {
        let pool = Pool {
            spec: spec.clone(),
            ..Pool::default()
        };
        self.call(format!("create {}", spec.name), |ledger| {
            ledger.created += 1;
            ledger.pools.entry(spec.name.clone()).or_insert(pool);
        })
        .await
    }

    async fn update(&self, spec: &PoolSpec) -> Result<(), BackendError> {
        self.call(format!("update {spec:?}"), |ledger| {
            ledger.pools.get_mut(&spec.name).unwrap().spec = spec.clone();
        })
        .await
    }

    async fn delete(&self, pool: &Pool) -> Result<(), BackendError> {
        self.call(format!("delete {}", pool.spec.name), |ledger| {
            ledger.pools.get_mut(&pool.spec.name).unwrap().deleting = true;
        })
        .await
    }

    fn poll_interval(&self) -> Duration {
        Duration::from_millis(20)
    }
}

#[tokio::test]
async fn no_failure_or_death_doubles_or_leaks_a_pool() {
    for fault in [
        Fault::FailsBefore,
        Fault::LosesTheAnswer,
        Fault::KillsBefore,
        Fault::KillsAfter,
    ] {
        let Some(fixture) = Fixture::new().await else {
            return;
        };
        let backend = Arc::new(Flaky {
            fault,
            state: Mutex::default(),
            kill: Notify::new(),
        });
        let restarts = async {
            loop {
                let terms = Terms {
                    max_nodes: 4,
                    ..Terms::default()
                };
                let serve = |cluster| hostel_scaler::serve(cluster, backend.clone(), terms);
                let _scaler = Running::start(fixture.server.client(), serve);
                backend.kill.notified().await;
            }
        };
        tokio::select! {
            () = restarts => {}
            () = two_workloads_take_turns(&fixture, &backend) => {}
        }
        let ledger = backend.state.lock();
        assert_eq!(
            (ledger.created, ledger.most_nodes, ledger.pools.len()),
            (4, 4, 0),
            "{fault:?}"
        );
    }
}

async fn two_workloads_take_turns(fixture: &Fixture, backend: &Flaky) {
    let types = "m5.xlarge_g4dn.xlarge";
    fixture.wrap("first", types, 1).await;
    backend.pools_of("first").await;
    fixture.wrap("first", types, 2).await;
    let pools = eventually("the resizing", || async {
        Some(backend.pools_of("first").await)
            .filter(|pools| pools.iter().all(|it| it.replicas == 2))
    })
    .await;
    fixture.wrap("second", types, 1).await;
    for pool in &pools {
        fixture.boot_spec(pool).await;
    }
    fixture.told(WRAPPER, "first", "Provisioned").await;
    fixture.told(WRAPPER, "second", "Waiting").await;
    fixture
        .set_status(WRAPPER, "first", json!({"state": "Completed"}))
        .await;
    backend.pools_of("second").await;
    fixture.delete(WRAPPER, "second").await;
    eventually("the finalizer goes", || async {
        fixture.get(WRAPPER, "second").await.is_none().then_some(())
    })
    .await;
}
