//! What a ClusterPolicy's backups and upgrades record on a cluster.

use std::sync::Arc;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::ResourceExt;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::HostedCluster;
use crate::{
    cluster_policy::{BackupTarget, ClusterPolicy, governing},
    node_pool::NodePool,
    version::{KubeVersion, Release},
};

/// A finalizer, and the annotation whose value `false` takes it off.
pub const FINAL_BACKUP: &str = "hostel.dev/final-backup";
/// The reason of a pool's `RolloutBlocked` while its new version waits for its turn.
pub const WAITING_FOR_WAVE: &str = "WaitingForWave";

/// The backups that a ClusterPolicy asks for.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct BackupStatus {
    /// Where they go. The final backup goes there even if the policy is deleted first.
    pub target: BackupTarget,
    /// The time of the newest one that was read back.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last: Option<Time>,
    /// When the next one is due.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub due: Option<Time>,
    /// Why the last attempt failed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub failure: Option<String>,
}

/// A cluster's place in the waves of a ClusterPolicy. It is absent while there is no upgrade.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct UpgradeStatus {
    /// The ClusterPolicy.
    pub policy: String,
    /// Waiting, Upgrading, Soaking or Failed.
    pub state: UpgradeState,
    /// The wave that it is in, or is expected to be in.
    pub wave: u32,
    /// When it came to this state.
    pub since: Time,
    /// What it waits for, or what has failed.
    pub message: String,
}

/// How far a cluster's upgrade is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum UpgradeState {
    Waiting,
    Upgrading,
    Soaking,
    Failed,
}

impl HostedCluster {
    pub fn backup(&self) -> Option<&BackupStatus> {
        self.status.as_ref()?.backup.as_ref()
    }

    pub fn upgrade(&self) -> Option<&UpgradeStatus> {
        self.status.as_ref()?.upgrade.as_ref()
    }

    pub fn awaits_final_backup(&self) -> bool {
        self.finalizers().iter().any(|it| it == FINAL_BACKUP)
    }

    /// The newest version that the control plane has reached.
    pub fn reached_version(&self) -> Option<KubeVersion> {
        self.status
            .as_ref()?
            .version
            .as_ref()?
            .current()
            .parse()
            .ok()
    }

    /// Whether a change of version must wait. That takes no status, so no change slips through before there is one.
    pub fn awaits_wave(&self, policies: &[Arc<ClusterPolicy>]) -> bool {
        let has_turn = self
            .upgrade()
            .is_some_and(|it| matches!(it.state, UpgradeState::Upgrading | UpgradeState::Failed));
        !has_turn && governing(policies, self, |it| &it.upgrade).is_some()
    }

    /// [`Self::awaits_wave`] for one of its pools, which also waits for the control plane.
    pub fn holds_back(&self, pool: &NodePool, policies: &[Arc<ClusterPolicy>]) -> bool {
        let version = |image: &str| image.parse().ok().map(|it: Release| it.version);
        let (wanted, planned) = (
            version(&pool.spec.release.image),
            version(&self.spec.release.image),
        );
        let is_ahead = self.reached_version() < wanted && self.reached_version() < planned;
        self.awaits_wave(policies)
            || is_ahead && governing(policies, self, |it| &it.upgrade).is_some()
    }
}
