//! What a payload asks of a machine beyond its files: a kernel, accounts and units. Local nodes in
//! namespaces have none of these.

mod accounts;
mod grub;
mod kernel;
mod units;

use std::{collections::BTreeSet, path::Path};

use hostel_api::node_spec::NodeSpec;
use hostel_linux::Attempt;
use hostel_machine_config::{INVENTORY_PATH, Inventory, Payload};

use self::kernel::Kernel;
pub(crate) use self::kernel::{confirm_trial, trial_expires};
use crate::{node::read_json, payload};

#[derive(Debug, thiserror::Error)]
pub enum OsError {
    /// The machine cannot do what the pool asks for. With the remedy.
    #[error("{0}")]
    Refused(String),
    #[error(transparent)]
    System(#[from] hostel_linux::Error),
    #[error(transparent)]
    Files(#[from] payload::ApplyError),
    #[error(transparent)]
    Payload(#[from] hostel_machine_config::Error),
}

type Result<T> = std::result::Result<T, OsError>;

/// The operating system of a machine with a kernel of its own.
#[derive(Clone, Copy, Debug)]
pub struct Os {
    /// Otherwise an update only restarts the node's programs and the pool's units.
    pub may_reboot: bool,
}

/// What an installation has changed.
pub(crate) struct Changes {
    pub paths: BTreeSet<String>,
    pub units: bool,
}

pub fn has_systemd() -> bool {
    Path::new("/run/systemd/system").is_dir()
}

fn installed() -> Result<Inventory> {
    let found = hostel_linux::Error::unless_missing(read_json(INVENTORY_PATH))?;
    Ok(found.unwrap_or_default())
}

impl Os {
    /// Fails if a machine that has `before`, or is new, cannot go to `payload`. It disturbs nothing.
    pub(crate) fn check(self, before: Option<&NodeSpec>, payload: &Payload) -> Result<()> {
        let spec = payload.node_spec()?;
        if before.is_some_and(|it| it.first_boot != spec.first_boot) {
            return Err(OsError::Refused(
                "disks, file systems and groups are made only at a machine's first boot; take the \
                 change back, or delete this Machine to get one that has it"
                    .to_owned(),
            ));
        }
        let before = before.map(Kernel::of).unwrap_or_default();
        kernel::check(&before, &Kernel::of(&spec), self.may_reboot)?;
        accounts::check(&payload.inventory().users)
    }

    /// Applies all of `payload` but its kernel. With `live`, units are stopped and started too,
    /// since no reboot will do that.
    pub(crate) async fn install(self, payload: &Payload, live: bool) -> Result<Changes> {
        let (old, new) = (installed()?, payload.inventory());
        // Before the files, which may belong to a new user, and among which is the inventory:
        // a repetition still knows what to take back.
        accounts::apply(&old.users, &new.users).await?;
        units::release(&old.units, &new.units, live).await;
        let paths = payload::apply_off_thread(payload.clone().with_inventory(), "/".into()).await?;
        units::take_up(&new.units, live).await?;
        Ok(Changes {
            paths,
            units: old.units != new.units,
        })
    }

    /// Returns whether the machine must reboot to have the kernel of `spec`, which it then will try.
    pub(crate) async fn switch_kernel(
        self,
        before: Option<&NodeSpec>,
        spec: &NodeSpec,
    ) -> Result<bool> {
        let before = before.map(Kernel::of).unwrap_or_default();
        kernel::switch(&before, &Kernel::of(spec), self.may_reboot).await
    }

    /// Fails unless the running kernel is the one of `spec`.
    pub(crate) fn verify(self, spec: &NodeSpec) -> Result<()> {
        kernel::verify(&Kernel::of(spec))
    }

    /// Call it at every start of the agent. Returns whether a machine that has yet to join must
    /// reboot first. One that has joined is never rebooted unasked.
    pub(crate) async fn start(self, spec: &NodeSpec, has_joined: bool) -> Result<bool> {
        kernel::note_fallback().await?;
        if has_joined {
            return Ok(false);
        }
        confirm_trial().await?;
        if kernel::has_failed(&Kernel::of(spec))? {
            self.verify(spec)?;
        }
        self.switch_kernel(None, spec).await
    }

    /// Takes back all that payloads have put on the machine.
    pub async fn uninstall() -> Result<()> {
        let (old, new) = (installed()?, Inventory::default());
        accounts::apply(&old.users, &new.users).await?;
        units::release(&old.units, &new.units, true).await;
        grub::remove().await?;
        hostel_tuning::node::uninstall().to("remove the tuning")?;
        payload::remove(Path::new("/"))?;
        units::take_up(&new.units, true).await?;
        Ok(())
    }
}
