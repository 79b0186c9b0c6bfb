//! The machine that an update is installed on.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use async_trait::async_trait;
use futures::future::BoxFuture;
use hostel_api::node_spec::{NODE_SPEC_PATH, NodeSpec, REGISTRATION_PATH};
use hostel_machine_config::{INVENTORY_PATH, MIRRORS_DIR, PULL_SECRET_PATH, Payload};
use parking_lot::Mutex;

use crate::{os::Os, payload};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Installed {
    /// The running node already behaves as the new revision says.
    Live,
    NeedsReboot,
}

/// Shown on the Node and on the pool.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct HostError(pub String);

impl HostError {
    fn of(error: impl ToString) -> Self {
        Self(error.to_string())
    }
}

/// One boot of a machine.
#[async_trait]
pub trait Host: Send + Sync {
    /// The revision in effect: the one it booted with, or the last that was installed live.
    fn revision(&self) -> String;

    /// Fetches what `payload` needs, and fails if the machine could not run it. It disturbs nothing.
    async fn prepare(&self, _payload: &Payload) -> Result<(), HostError> {
        Ok(())
    }

    /// Makes `payload` what the next boot runs. May be repeated, also after a failure.
    async fn install(&self, payload: &Payload) -> Result<Installed, HostError>;

    /// Fails if the machine lacks some of the revision that it says it runs.
    fn verify(&self) -> Result<(), HostError> {
        Ok(())
    }

    /// Starts a reboot.
    async fn reboot(&self) -> Result<(), HostError>;
}

type BootCheck = dyn Fn(Payload) -> BoxFuture<'static, Result<(), String>> + Send + Sync;

/// A machine with a file system. Make one for each boot; clones share what it knows.
#[derive(Clone)]
pub struct RealHost {
    root: PathBuf,
    reboot: Arc<dyn Fn() + Send + Sync>,
    boot_check: Option<Arc<BootCheck>>,
    os: Option<Os>,
    boot: Arc<Mutex<Boot>>,
}

struct Boot {
    in_effect: NodeSpec,
    /// An earlier install may have changed what only a reboot takes up.
    stale: bool,
}

impl RealHost {
    pub fn new(root: PathBuf, booted: NodeSpec, reboot: impl Fn() + Send + Sync + 'static) -> Self {
        let boot = Arc::new(Mutex::new(Boot {
            in_effect: booted,
            stale: false,
        }));
        Self {
            root,
            reboot: Arc::new(reboot),
            boot_check: None,
            os: None,
            boot,
        }
    }

    /// With an `os`, it also applies the kernel, the accounts and the units.
    pub fn with_os(self, os: Option<Os>) -> Self {
        Self { os, ..self }
    }

    fn in_effect(&self) -> NodeSpec {
        self.boot.lock().in_effect.clone()
    }

    /// Adds what only the node's programs can tell about a payload to [`Host::prepare`].
    pub fn with_boot_check(
        self,
        check: impl Fn(Payload) -> BoxFuture<'static, Result<(), String>> + Send + Sync + 'static,
    ) -> Self {
        Self {
            boot_check: Some(Arc::new(check)),
            ..self
        }
    }
}

/// Files that are read anew for each use, or never again after the node has joined.
fn takes_effect_live(path: &str) -> bool {
    Path::new(path).starts_with(MIRRORS_DIR)
        || [
            INVENTORY_PATH,
            PULL_SECRET_PATH,
            REGISTRATION_PATH,
            NODE_SPEC_PATH,
        ]
        .contains(&path)
}

#[async_trait]
impl Host for RealHost {
    fn revision(&self) -> String {
        self.boot.lock().in_effect.revision.clone()
    }

    async fn prepare(&self, payload: &Payload) -> Result<(), HostError> {
        let (files, root) = (payload.clone(), self.root.clone());
        let mut new_users = Vec::new();
        if let Some(os) = self.os {
            os.check(Some(&self.in_effect()), payload)
                .map_err(HostError::of)?;
            new_users.extend(payload.inventory().users.into_keys());
        }
        tokio::task::spawn_blocking(move || payload::check(&files, &root, &new_users))
            .await
            .map_err(HostError::of)?
            .map_err(HostError::of)?;
        match &self.boot_check {
            Some(check) => check(payload.clone()).await.map_err(HostError),
            None => Ok(()),
        }
    }

    async fn install(&self, payload: &Payload) -> Result<Installed, HostError> {
        let spec = payload.node_spec().map_err(HostError::of)?;
        let was_stale = std::mem::replace(&mut self.boot.lock().stale, true);
        let mut before = self.in_effect();
        let (changed, needs_boot) = match self.os {
            None => {
                let applied = payload::apply_off_thread(payload.clone(), self.root.clone());
                (applied.await.map_err(HostError::of)?, false)
            }
            Some(os) => {
                let changes = os
                    .install(payload, !os.may_reboot)
                    .await
                    .map_err(HostError::of)?;
                let switches = os
                    .switch_kernel(Some(&before), &spec)
                    .await
                    .map_err(HostError::of)?;
                // Whether these take a reboot has just been decided from the kernel that runs.
                before.kernel_arguments.clone_from(&spec.kernel_arguments);
                before.real_time_kernel = spec.real_time_kernel;
                (changes.paths, switches || changes.units)
            }
        };

        before.revision.clone_from(&spec.revision);
        // The node follows a rotation by itself.
        before.cluster_ca.clone_from(&spec.cluster_ca);
        if was_stale
            || needs_boot
            || spec != before
            || !changed.iter().all(|path| takes_effect_live(path))
        {
            return Ok(Installed::NeedsReboot);
        }
        *self.boot.lock() = Boot {
            in_effect: spec,
            stale: false,
        };
        Ok(Installed::Live)
    }

    fn verify(&self) -> Result<(), HostError> {
        let verified = self.os.map_or(Ok(()), |os| os.verify(&self.in_effect()));
        verified.map_err(HostError::of)
    }

    async fn reboot(&self) -> Result<(), HostError> {
        (self.reboot)();
        Ok(())
    }
}
