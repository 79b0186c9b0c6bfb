//! The agent of an EC2 instance, which the unit in its payload starts.

use std::{
    env, fs,
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Command, ExitCode},
};

use anyhow::bail;
use hostel_agent::{
    ec2::{Metadata, ecr_credentials},
    node,
};
use hostel_linux::Attempt;
use hostel_machine_config::PROGRAMS_PATH;
use hostel_packages::Installed;

use super::{installed, system::own_os};

const METADATA_SERVICE: &str = "http://169.254.169.254";

#[derive(clap::Args)]
pub struct Args {
    /// Read the instance identity document from this file
    #[arg(long, value_name = "FILE", env = "HOSTEL_INSTANCE_IDENTITY")]
    identity: Option<PathBuf>,
    /// The metadata service [default: EC2's, unless there is --identity or AWS_EC2_METADATA_DISABLED]
    #[arg(long, value_name = "URL", env = "AWS_EC2_METADATA_SERVICE_ENDPOINT")]
    metadata_endpoint: Option<String>,
    /// Where Ignition is absent: install what this user data points to, and hand over to its agent
    #[arg(long, value_name = "FILE")]
    user_data: Option<PathBuf>,
}

pub async fn run(args: Args) -> anyhow::Result<ExitCode> {
    if let Some(user_data) = &args.user_data {
        return hand_over(user_data, &args).await;
    }
    let is_disabled =
        env::var("AWS_EC2_METADATA_DISABLED").is_ok_and(|value| value.eq_ignore_ascii_case("true"));
    let default = (!is_disabled && args.identity.is_none()).then(|| METADATA_SERVICE.to_owned());
    let metadata = args.metadata_endpoint.or(default).map(Metadata);
    let document = match (&args.identity, &metadata) {
        (Some(path), _) => node::read_json(path)?,
        (None, Some(metadata)) => metadata.document().await?,
        (None, None) => bail!(
            "AWS_EC2_METADATA_DISABLED is set; name the instance identity document with --identity"
        ),
    };
    installed::run(document.into_identity(own_os(true).is_none()), metadata).await
}

async fn hand_over(user_data: &Path, args: &Args) -> anyhow::Result<ExitCode> {
    if !node::is_provisioned() {
        node::provision(&fs::read(user_data).on("read", user_data)?, own_os(true)).await?;
    }
    let Installed { agent, .. } = node::read_json(PROGRAMS_PATH)?;
    let mut command = Command::new(&agent);
    command.args(["node", "ec2"]);
    if let Some(path) = &args.identity {
        command.arg("--identity").arg(path);
    }
    command.args(
        args.metadata_endpoint
            .iter()
            .map(|url| format!("--metadata-endpoint={url}")),
    );
    Ok(Err(command.exec()).on("run", &agent)?)
}

#[derive(clap::Args)]
pub struct EcrArgs {
    #[arg(long, value_name = "URL")]
    metadata_endpoint: String,
    /// In place of the ECR API of the image's region
    #[arg(long, value_name = "URL", env = "AWS_ENDPOINT_URL_ECR")]
    ecr_endpoint: Option<String>,
}

pub async fn print_ecr_credentials(args: EcrArgs) -> anyhow::Result<ExitCode> {
    let request = serde_json::from_reader(std::io::stdin())?;
    let answer = ecr_credentials(
        &Metadata(args.metadata_endpoint),
        args.ecr_endpoint.as_deref(),
        &request,
    )
    .await?;
    serde_json::to_writer(std::io::stdout(), &answer)?;
    Ok(ExitCode::SUCCESS)
}
