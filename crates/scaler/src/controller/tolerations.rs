//! Lets a workload's pods onto its tainted nodes.
//!
//! Neither MCAD nor Kueue adds tolerations for a provisioner, but a pod accepts new ones at any
//! time, and the scheduler then tries it again.

use hostel_reconcile::{Connection, Controller, Next, ObjectKey, Queue, Result};
use k8s_openapi::api::core::v1::{Pod, Toleration};
use parking_lot::Mutex;
use serde_json::json;

use crate::{
    claim,
    demand::{
        Kind, Workload,
        pods::{self, Tenant},
    },
    record::State,
};

pub(super) struct Tolerations {
    connection: Connection,
    tenants: Mutex<Vec<Tenant>>,
    queue: Queue,
}

impl Tolerations {
    pub fn new(connection: Connection) -> Self {
        Self {
            connection,
            tenants: Mutex::default(),
            queue: Queue::new("scaler-pods"),
        }
    }

    pub fn watch(&self) {
        self.queue
            .follow(&self.connection.cache::<Pod>(), |_, pod| {
                pod.filter(|pod| pods::node_name(pod).is_none())
                    .map(ObjectKey::of)
            });
    }

    /// Only workloads that have all of their nodes are let in, so none starts on a part of them.
    pub fn admit(&self, workloads: &[Workload]) {
        let has_nodes = |it: &&Workload| {
            it.state().is_some_and(State::is_served) && !matches!(it.kind, Kind::Check { .. })
        };
        let tenants: Vec<_> = workloads.iter().filter(has_nodes).map(Tenant::of).collect();
        if std::mem::replace(&mut *self.tenants.lock(), tenants.clone()) != tenants {
            let all = self.connection.cache::<Pod>().all();
            for pod in all.iter().filter(|pod| pods::node_name(pod).is_none()) {
                self.queue.push(ObjectKey::of(&**pod), "workload admitted");
            }
        }
    }

    pub async fn run(&self) {
        Controller::on(self.queue.clone())
            .workers(8)
            .run(|key| self.tolerate(key))
            .await;
    }

    async fn tolerate(&self, key: ObjectKey) -> Result<Next> {
        let Some(pod) = self.connection.cache::<Pod>().find(&key) else {
            return Ok(Next::Idle);
        };
        let owner = |tenants: &[Tenant]| Some(tenants.iter().find(|it| it.owns(&pod))?.id.clone());
        let Some(id) = owner(&self.tenants.lock()) else {
            return Ok(Next::Idle);
        };
        let held = pod.spec.as_ref().and_then(|spec| spec.tolerations.clone());
        let mut tolerations = held.unwrap_or_default();
        let wanted = Toleration {
            key: Some(claim::WORKLOAD.to_owned()),
            operator: Some("Equal".to_owned()),
            value: Some(id),
            ..Toleration::default()
        };
        if !tolerations.contains(&wanted) {
            tolerations.push(wanted);
            let patch = json!({"spec": {"tolerations": tolerations}});
            self.connection.patch_unchanged(&*pod, patch).await?;
        }
        Ok(Next::Idle)
    }
}
