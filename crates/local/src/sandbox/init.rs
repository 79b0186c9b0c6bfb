//! Process 1 of a node.

use std::{
    io,
    os::unix::process::CommandExt,
    process::{Command, Stdio},
};

use hostel_api::node_spec::SYSTEM_PATH;
use hostel_linux::{Attempt, Error};
use nix::{
    errno::Errno,
    sched::{CloneFlags, unshare},
    sys::{
        prctl::set_pdeathsig,
        signal::Signal,
        stat::{Mode, umask},
        wait::{WaitStatus, wait},
    },
    unistd::{Pid, getpid, sethostname},
};

use super::{Sandbox, cgroups, mounts, power::Boot};
use crate::node_error::NodeError;

impl Sandbox {
    /// Enters the node's root, runs its command and returns that command's exit code. When this
    /// process ends, the kernel ends every other process of the node. It must have no other thread.
    pub fn init(&self) -> Result<u8, NodeError> {
        if getpid() != Pid::from_raw(1) {
            let refusal = io::Error::other("only `hostel node sandbox` can start it");
            return Ok(Err(refusal).to("be a node's init")?);
        }
        set_pdeathsig(Signal::SIGKILL).to("tie the node to its sandbox")?;
        let boot: Boot = serde_json::from_reader(io::stdin()).to("read the boot plan")?;

        for group in &boot.groups {
            cgroups::join(&group.directory)?;
        }
        unshare(
            CloneFlags::CLONE_NEWNS
                | CloneFlags::CLONE_NEWUTS
                | CloneFlags::CLONE_NEWIPC
                | CloneFlags::CLONE_NEWCGROUP,
        )
        .to("make the node's namespaces")?;
        umask(Mode::from_bits_truncate(0o022));
        sethostname(&boot.hostname).to("set the node's host name")?;
        mounts::enter(&self.root(), self.home.path(), &boot)?;

        let command = Command::new("/proc/self/exe")
            .arg0("hostel")
            .args(&boot.command)
            .envs([("PATH", SYSTEM_PATH), ("HOME", "/root")])
            .envs(&boot.environment)
            .stdin(Stdio::null())
            .spawn();
        Ok(reap_until(command.to("start the node's agent")?.id())?)
    }
}

/// Collects the orphans that every container leaves to process 1, until process `main` ends.
fn reap_until(main: u32) -> Result<u8, Error> {
    let main = Pid::from_raw(main.cast_signed());
    loop {
        match wait() {
            Ok(WaitStatus::Exited(pid, code)) if pid == main => {
                return Ok(u8::try_from(code).unwrap_or(1));
            }
            Ok(WaitStatus::Signaled(pid, signal, _)) if pid == main => {
                return Err(io::Error::other(format!("its agent was ended by {signal}")))
                    .to("keep the node running");
            }
            // EINVAL is an orphan that died of a real-time signal, for which nix has no name.
            Ok(_) | Err(Errno::EINTR | Errno::EINVAL) => {}
            Err(error) => return Err(error).to("wait for the node's processes"),
        }
    }
}
