//! `hostel dashboard`.

use std::process::{Command, ExitCode, Stdio};

use anyhow::Result;
use hostel_dashboard::Dashboard;

use super::create::dns_label;
use crate::{
    context::{Context, Intent},
    local_plane::LocalPlane,
    output,
};

/// Show the fleet in a browser, read-only, until interrupted
#[derive(clap::Args)]
#[command(after_help = "Examples:
  hostel dashboard
  hostel dashboard --port 8080 --no-open

It listens on loopback only. Whoever has the URL sees what your kubeconfig can read.")]
pub struct Args {
    /// The port to listen on; 0 picks a free one
    #[arg(long, default_value_t = 0)]
    port: u16,

    /// Only print the URL, and open no browser
    #[arg(long)]
    no_open: bool,

    /// Only this namespace [default: all]
    #[arg(short, long, value_parser = dns_label)]
    namespace: Option<String>,
}

pub async fn run(args: Args, context: &Context) -> Result<ExitCode> {
    let management = context.management(Intent::Read).await?;
    let home = LocalPlane::behind(context, &management)
        .await
        .map(|it| it.home);
    let dashboard = Dashboard::listen(args.port, management, home, args.namespace).await?;
    output::print(format_args!("The dashboard is at {}", dashboard.url()))?;
    if !args.no_open {
        let mut open = Command::new("xdg-open");
        if open
            .arg(dashboard.url())
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()
            .is_err()
        {
            output::note("Open that in a browser.");
        }
    }
    dashboard.serve().await?;
    Ok(ExitCode::SUCCESS)
}
