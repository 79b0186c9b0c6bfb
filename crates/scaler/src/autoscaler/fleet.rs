//! The object whose replicas are an autoscaled pool's size.

use std::sync::Arc;

use hostel_api::{
    capi::{MachineDeployment, MachineSet, PAUSED_ANNOTATION, condition::ROLLING_OUT},
    conditions,
    hosted_cluster::HostedCluster,
    keys::{MAX_SIZE, MIN_SIZE, NODE_POOL, handshake},
    node_pool::{AutoScaling, NodePool, Taint},
    pause::Pause,
};
use hostel_reconcile::{ObjectKey, Write};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;

use super::plan::{Pool, World};

pub enum Fleet {
    Replace(Arc<MachineDeployment>),
    InPlace(Arc<MachineSet>),
}

impl Fleet {
    /// All of the pool but its predicted node. `None` until the node pool controller has noted
    /// bounds on this object.
    pub(super) fn state(
        &self,
        pool: &NodePool,
        cluster: &HostedCluster,
        world: &World,
    ) -> Option<Pool> {
        let mut state = self.describe(pool.spec.auto_scaling?, &pool.spec.taints)?;
        state.is_paused |= [&pool.spec.paused_until, &cluster.spec.paused_until]
            .iter()
            .any(|until| Pause::of(until.as_deref(), world.now).is_active());
        let key = Some(ObjectKey::of(pool));
        state.machines = (world.machines.iter())
            .filter(|it| ObjectKey::annotated(&***it, NODE_POOL) == key)
            .cloned()
            .collect();
        Some(state)
    }

    fn describe(&self, bounds: AutoScaling, taints: &[Taint]) -> Option<Pool> {
        let meta = self.metadata();
        let noted = |key: &str| meta.annotations.as_ref()?.get(key);
        let (replicas, observed, is_paused, is_rolling_out) = match self {
            Self::Replace(it) => {
                let status = it.status.clone().unwrap_or_default();
                let rollout = conditions::find(&status.conditions, ROLLING_OUT);
                (
                    it.spec.replicas,
                    status.observed_generation,
                    it.spec.paused == Some(true),
                    rollout.is_some_and(|condition| condition.status == "True"),
                )
            }
            Self::InPlace(it) => (
                it.spec.replicas,
                (it.status.as_ref()).and_then(|status| status.observed_generation),
                false,
                noted(handshake::TARGET) != noted(handshake::CURRENT)
                    || noted(handshake::IN_PROGRESS).is_some(),
            ),
        };
        // Outside the noted bounds, which can be narrower, the two controllers would undo each other.
        let limit = |key| noted(key)?.parse::<i32>().ok();
        let count = |number: i32| u32::try_from(number).ok();
        Some(Pool {
            name: meta.name.clone()?,
            min: count(bounds.min.max(limit(MIN_SIZE)?))?,
            max: count(bounds.max.min(limit(MAX_SIZE).filter(|max| *max > 0)?))?,
            replicas: count(replicas?)?,
            is_paused: is_paused
                || noted(PAUSED_ANNOTATION).is_some()
                || meta.deletion_timestamp.is_some(),
            is_rolling_out,
            is_observed: observed >= meta.generation,
            taints: taints.iter().map(Into::into).collect(),
            ..Pool::default()
        })
    }

    /// Fails if the object has changed since the plan was made from it.
    pub(super) fn resize(&self, replicas: u32) -> Option<Write> {
        let replicas = Some(i32::try_from(replicas).unwrap_or(i32::MAX));
        match self {
            Self::Replace(it) => Write::edit(it, |it| it.spec.replicas = replicas),
            Self::InPlace(it) => Write::edit(it, |it| it.spec.replicas = replicas),
        }
    }

    fn metadata(&self) -> &ObjectMeta {
        match self {
            Self::Replace(it) => &it.metadata,
            Self::InPlace(it) => &it.metadata,
        }
    }
}
