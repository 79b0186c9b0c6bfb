//! Moves a machine to other kernel arguments, or to the real-time kernel, without ever stranding it.
//!
//! The boot loader tries the new kernel once. It becomes the default only when the agent confirms
//! it, so any later boot, after a panic or a power cycle, has the last one that worked.

use std::{fmt, fs, time::Duration};

use hostel_api::{
    kernel_line,
    node_spec::{NodeSpec, V1},
};
use hostel_linux::{Attempt, Error};
use serde::{Deserialize, Serialize};

use super::{OsError, Result, grub};
use crate::node::{read_json, write_json};

const RECORD: &str = "/var/lib/hostel/kernel.json";
/// On the command line of a trial. The first marks it, and the rest make a failed boot end in another.
const TRIAL_ARGUMENTS: [&str; 5] = [
    "hostel.trial",
    "panic=10",
    "rd.shell=0",
    "rd.emergency=reboot",
    "rd.timeout=300",
];
/// How long a trial has to reach the API server. An argument may also take the network away.
const TRIAL_TIME: Duration = Duration::from_secs(600);

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Kernel {
    pub arguments: Vec<String>,
    /// Otherwise the machine's default kernel, whichever that is.
    pub real_time: bool,
}

#[derive(Default, Serialize, Deserialize)]
struct Record {
    version: V1,
    /// What the boot loader adds to the machine's own configuration.
    good: Kernel,
    /// With the ID of the boot that asked for it.
    trial: Option<(Kernel, String)>,
    /// The last trial, if the machine fell back from it.
    failed: Option<Kernel>,
}

impl Kernel {
    pub fn of(spec: &NodeSpec) -> Self {
        Self {
            arguments: spec.kernel_arguments.clone(),
            real_time: spec.real_time_kernel,
        }
    }

    fn running() -> Result<Self> {
        let line = read("/proc/cmdline")?;
        Ok(Self {
            arguments: kernel_line::split(&line, char::is_whitespace),
            real_time: read("/proc/sys/kernel/version")?.contains("PREEMPT_RT"),
        })
    }

    /// The part of this that `other` lacks.
    fn beyond(&self, other: &Self) -> Self {
        let arguments = self
            .arguments
            .iter()
            .filter(|it| !other.arguments.contains(it));
        Self {
            arguments: arguments.cloned().collect(),
            real_time: self.real_time && !other.real_time,
        }
    }

    fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    fn is_trial(&self) -> bool {
        self.arguments.iter().any(|it| it == TRIAL_ARGUMENTS[0])
    }
}

impl fmt::Display for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let arguments = self.arguments.join(" ");
        match (self.real_time, arguments.is_empty()) {
            (true, true) => f.write_str("the real-time kernel"),
            (true, false) => write!(f, "the real-time kernel and `{arguments}`"),
            (false, true) => f.write_str("its own kernel arguments alone"),
            (false, false) => write!(f, "`{arguments}`"),
        }
    }
}

fn read(path: &str) -> Result<String> {
    Ok(fs::read_to_string(path).on("read", path)?)
}

fn boot_id() -> Result<String> {
    read("/proc/sys/kernel/random/boot_id")
}

fn record() -> Result<Record> {
    Ok(Error::unless_missing(read_json(RECORD))?.unwrap_or_default())
}

/// Whether the boot loader has to change. `before` is what the pool asked for until now. The error
/// has the arguments that would have to go, and that hostel did not put there.
fn needs_boot(
    good: &Kernel,
    running: &Kernel,
    before: &Kernel,
    wanted: &Kernel,
) -> std::result::Result<bool, Kernel> {
    let mut foreign = before.beyond(wanted).beyond(good);
    foreign
        .arguments
        .retain(|it| running.arguments.contains(it));
    foreign.real_time = false;
    match foreign.is_empty() {
        // A machine whose own configuration has all of it is left alone.
        true => Ok(!wanted.beyond(running).is_empty() || !(good.is_empty() || good == wanted)),
        false => Err(foreign),
    }
}

/// Returns whether the machine has to reboot, or why it cannot get to `wanted`.
pub(super) fn check(before: &Kernel, wanted: &Kernel, may_reboot: bool) -> Result<bool> {
    let needed = needs_boot(&record()?.good, &Kernel::running()?, before, wanted).map_err(|foreign| {
        OsError::Refused(format!(
            "{foreign} comes from the machine's own boot configuration; take it out there and reboot, or replace the machine"
        ))
    })?;
    let problem = match grub::check(wanted) {
        _ if !needed => return Ok(false),
        Err(problem) => problem,
        Ok(()) if may_reboot => return Ok(true),
        Ok(()) => "that takes a reboot; run `hostel node join` with --allow-reboot",
    };
    Err(OsError::Refused(format!(
        "the machine is to boot with {wanted}, but {problem}"
    )))
}

pub(super) async fn switch(before: &Kernel, wanted: &Kernel, may_reboot: bool) -> Result<bool> {
    let (needed, old) = (check(before, wanted, may_reboot)?, record()?);
    if !needed && old.trial.is_none() && old.failed.is_none() {
        return Ok(false);
    }
    let mut trial = wanted.clone();
    // First, so that the pool's own arguments win.
    trial
        .arguments
        .splice(..0, TRIAL_ARGUMENTS.map(str::to_owned));
    let record = Record {
        trial: needed.then_some((wanted.clone(), boot_id()?)),
        failed: None,
        ..old
    };
    write_json(RECORD, &record)?;
    grub::configure(&record.good, needed.then_some(&trial)).await?;
    Ok(needed)
}

/// Notes that a trial has failed, if this is the boot after it.
pub(super) async fn note_fallback() -> Result<()> {
    let (mut record, this_boot) = (record()?, boot_id()?);
    let is_trial = Kernel::running()?.is_trial();
    if let Some((kernel, _)) = record
        .trial
        .take_if(|(_, asked_in)| *asked_in != this_boot && !is_trial)
    {
        tracing::warn!("the boot with {kernel} failed, and the machine fell back");
        record.failed = Some(kernel);
        grub::configure(&record.good, None).await?;
        write_json(RECORD, &record)?;
    }
    Ok(())
}

/// The kernel that is running, if it has yet to be confirmed.
fn on_trial() -> Result<Option<Kernel>> {
    let (this_boot, is_trial) = (boot_id()?, Kernel::running()?.is_trial());
    let trial = record()?
        .trial
        .filter(|(_, asked_in)| is_trial && *asked_in != this_boot);
    Ok(trial.map(|(kernel, _)| kernel))
}

/// Makes the kernel that is on trial the default.
pub(crate) async fn confirm_trial() -> Result<()> {
    if let Some(good) = on_trial()? {
        grub::configure(&good, None).await?;
        write_json(
            RECORD,
            &Record {
                good,
                ..Record::default()
            },
        )?;
    }
    Ok(())
}

/// Returns if the running kernel stays unconfirmed for too long. A reboot then falls back.
pub(crate) async fn trial_expires() {
    tokio::time::sleep(TRIAL_TIME).await;
    match on_trial() {
        Ok(Some(kernel)) => tracing::warn!("with {kernel} the node does not reach its cluster"),
        _ => std::future::pending().await,
    }
}

pub(super) fn has_failed(wanted: &Kernel) -> Result<bool> {
    Ok(record()?.failed.as_ref() == Some(wanted))
}

pub(super) fn verify(wanted: &Kernel) -> Result<()> {
    let missing = wanted.beyond(&Kernel::running()?);
    Err(OsError::Refused(if has_failed(wanted)? {
        format!(
            "the machine did not come up with {wanted}, and fell back to its last good kernel; correct the pool's configuration"
        )
    } else if !missing.is_empty() {
        format!("the machine has booted without {missing}; see to its boot loader, and reboot it")
    } else {
        return Ok(());
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn kernel(line: &str) -> Kernel {
        let words = line.split_whitespace().filter(|word| *word != "RT");
        Kernel {
            arguments: words.map(str::to_owned).collect(),
            real_time: line.contains("RT"),
        }
    }

    #[test]
    fn the_boot_loader_changes_only_for_what_is_missing_or_hostels_to_remove() {
        // What hostel has added, what runs, what the pool had, and what it wants.
        for (case, expected) in [
            (["", "quiet", "", ""], Ok(false)),
            (["", "quiet", "", "nosmt"], Ok(true)),
            (["", "quiet", "", "RT"], Ok(true)),
            (["", "quiet nosmt", "", "nosmt"], Ok(false)),
            (["", "quiet RT", "RT", ""], Ok(false)),
            (["nosmt", "quiet nosmt", "nosmt", "nosmt"], Ok(false)),
            (["nosmt", "quiet nosmt", "nosmt", ""], Ok(true)),
            (["RT", "quiet RT", "RT", ""], Ok(true)),
            (["a b", "a b", "a b", "b a"], Ok(true)),
            // After a fall back, the bad argument is taken out of the pool.
            (
                ["nosmt", "quiet nosmt", "nosmt init=/none", "nosmt"],
                Ok(false),
            ),
            (["", "quiet nosmt", "nosmt", ""], Err(kernel("nosmt"))),
        ] {
            let [good, running, before, wanted] = case.map(kernel);
            assert_eq!(
                needs_boot(&good, &running, &before, &wanted),
                expected,
                "{case:?}"
            );
        }
    }
}
