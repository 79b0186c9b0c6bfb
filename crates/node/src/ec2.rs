//! The agent of an EC2 instance, which the unit in its payload starts.

use std::{
    env, fs,
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Command, ExitCode},
};

use anyhow::ensure;
use hostel_agent::{ec2::Document, node};
use hostel_linux::Attempt;
use hostel_machine_config::PROGRAMS_PATH;
use hostel_packages::Installed;

use super::{installed, system::own_os};

const METADATA_SERVICE: &str = "http://169.254.169.254";

#[derive(clap::Args)]
pub struct Args {
    /// Read the instance identity document from this file, and leave the metadata service alone
    #[arg(long, value_name = "FILE", env = "HOSTEL_INSTANCE_IDENTITY")]
    identity: Option<PathBuf>,
    /// Where Ignition is absent: install what this user data points to, and hand over to its agent
    #[arg(long, value_name = "FILE")]
    user_data: Option<PathBuf>,
}

pub async fn run(args: Args) -> anyhow::Result<ExitCode> {
    if let Some(user_data) = &args.user_data {
        return hand_over(user_data, args.identity.as_deref()).await;
    }
    let document = match &args.identity {
        Some(path) => node::read_json(path)?,
        None => {
            ensure!(
                !env::var("AWS_EC2_METADATA_DISABLED")
                    .is_ok_and(|value| value.eq_ignore_ascii_case("true")),
                "AWS_EC2_METADATA_DISABLED is set; name the instance identity document with --identity"
            );
            Document::ask(METADATA_SERVICE).await?
        }
    };
    installed::run(document.into_identity(own_os(true).is_none())).await
}

async fn hand_over(user_data: &Path, identity: Option<&Path>) -> anyhow::Result<ExitCode> {
    if !node::is_provisioned() {
        node::provision(&fs::read(user_data).on("read", user_data)?, own_os(true)).await?;
    }
    let Installed { agent, .. } = node::read_json(PROGRAMS_PATH)?;
    let mut command = Command::new(&agent);
    command.args(["node", "ec2"]);
    if let Some(path) = identity {
        command.arg("--identity").arg(path);
    }
    Ok(Err(command.exec()).on("run", &agent)?)
}

#[cfg(test)]
mod released {
    use hostel_testkit::released::{opens_whole_until_later, text};

    use super::*;

    #[test]
    fn the_list_of_programs_opens_whole() {
        opens_whole_until_later::<Installed>(&text(&format!("node{PROGRAMS_PATH}")));
    }
}
