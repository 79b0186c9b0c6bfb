//! The agent of a local node, which is told everything through the drive that its sandbox mounts.

use std::{path::Path, process::ExitCode};

use anyhow::ensure;
use hostel_agent::node::{self, ProgramSource};
use hostel_linux::{Attempt, boot};

pub async fn run() -> anyhow::Result<ExitCode> {
    let drive = Path::new(boot::DRIVE);
    ensure!(
        drive.is_dir(),
        "this command runs inside a local node; to make this machine a node, see `hostel node join --help`"
    );
    if !node::is_provisioned() {
        let user_data = drive.join(boot::USER_DATA);
        node::provision(&std::fs::read(&user_data).on("read", &user_data)?, None).await?;
        return Ok(boot::PROVISIONED.into());
    }
    let identity = node::read_json(drive.join(boot::IDENTITY))?;
    let programs = node::read_json(drive.join(boot::PROGRAMS))?;
    node::run_until_reboot(identity, programs, ProgramSource::Sandbox, None, None).await?;
    Ok(boot::REBOOT.into())
}
