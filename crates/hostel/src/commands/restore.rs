use std::process::ExitCode;

use crate::context::Context;

#[derive(clap::Args)]
pub struct Args {}

pub async fn run(_: Args, _: &Context) -> anyhow::Result<ExitCode> {
    anyhow::bail!("hostel restore is not built yet")
}
