//! The operating system of a machine that hostel did not assemble.

use std::path::Path;

use hostel_linux::{Attempt, program};
use nix::unistd::{AccessFlags, access};
use tokio::process::Command;

pub fn has_systemd() -> bool {
    Path::new("/run/systemd/system").is_dir()
}

/// Whether the machine is itself a container.
pub fn shares_kernel() -> bool {
    access("/proc/sys/vm/overcommit_memory", AccessFlags::W_OK).is_err()
}

pub async fn systemctl(arguments: &[&str]) -> anyhow::Result<()> {
    let mut command = Command::new("systemctl");
    command.args(arguments);
    program::run(command, "")
        .await
        .to(format_args!("run `systemctl {}`", arguments.join(" ")))?;
    Ok(())
}
