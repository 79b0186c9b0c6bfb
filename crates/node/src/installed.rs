//! The agent of a machine whose payload brought its programs.

use std::{env, fs, process::ExitCode};

use hostel_agent::{
    ec2::Metadata,
    node::{self, ProgramSource},
    os::has_systemd,
    payload,
};
use hostel_api::node_spec::MachineIdentity;
use hostel_linux::boot;
use hostel_machine_config::PROGRAMS_PATH;
use hostel_packages::Installed;

use super::system::{own_os, systemctl};

pub async fn run(identity: MachineIdentity, ec2: Option<Metadata>) -> anyhow::Result<ExitCode> {
    let installed: Installed = node::read_json(PROGRAMS_PATH)?;
    // Between an update and its reboot, the earlier ones are still in use.
    if env::current_exe()? == fs::canonicalize(&installed.agent)?
        && let Err(error) = payload::remove_other_programs(&installed)
    {
        tracing::warn!("{error}");
    }
    node::run_until_reboot(
        identity,
        installed.programs,
        ProgramSource::Payload,
        own_os(true),
        ec2,
    )
    .await?;
    if !has_systemd() {
        return Ok(boot::REBOOT.into());
    }
    systemctl(&["reboot"]).await?;
    Ok(ExitCode::SUCCESS)
}
