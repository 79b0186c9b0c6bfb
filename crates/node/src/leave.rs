//! `hostel node leave`: undoes `hostel node join`.

use std::{
    fs::{self, File},
    io::IsTerminal,
    path::Path,
    process::ExitCode,
};

use anyhow::{Context as _, anyhow, ensure};
use hostel_agent::{node, os::Os};
use hostel_linux::{Attempt, Error};
use hostel_machine_config::{AGENT_SERVICE as SERVICE, Invitation};

use super::{
    join::{ACCEPTED, LOCK},
    process::note,
    system::systemctl,
};

/// Take this machine out of its cluster, and remove what `hostel node join` put on it
///
/// Delete the node's Machine first, which drains it. Accounts, their homes and the download cache stay.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  kubectl -n clusters-demo delete machine rack-1    # on the management cluster
  sudo hostel node leave")]
pub struct Args {
    /// Leave although the cluster still has the node, or cannot be asked. Its pods are killed
    #[arg(long)]
    force: bool,
    /// Do not ask for confirmation
    #[arg(short, long)]
    yes: bool,
}

pub async fn run(args: Args) -> anyhow::Result<ExitCode> {
    ensure!(
        nix::unistd::geteuid().is_root(),
        "leaving needs root; run this with sudo"
    );
    let joined: Option<Invitation> = Error::unless_missing(node::read_json(ACCEPTED))?;
    let name = joined
        .context("this machine has not joined a cluster with `hostel node join`")?
        .machine
        .node_name;
    if !args.force {
        let is_registered = node::is_registered(&name)
            .await
            .map_err(|error| anyhow!(error));
        ensure!(
            !is_registered.context(
                "cannot ask the cluster about this node; to leave all the same, add --force"
            )?,
            "the cluster still has node {name}; delete its Machine first, which drains it, or add --force"
        );
    }
    if !args.yes && std::io::stdin().is_terminal() {
        eprint!("Remove node {name}, with its pods' local data, from this machine? [y/N] ");
        let answer = std::io::stdin()
            .lines()
            .next()
            .transpose()?
            .unwrap_or_default();
        ensure!(["y", "yes"].contains(&answer.trim()), "nothing was changed");
    }

    let unit = Path::new("/etc/systemd/system").join(SERVICE);
    if unit.exists() {
        systemctl(&["disable", "--now", SERVICE]).await?;
        fs::remove_file(&unit).on("remove", &unit)?;
    }
    let lock = File::create(LOCK).on("make", LOCK)?;
    ensure!(
        lock.try_lock().is_ok(),
        "`hostel node join` is running in the foreground; stop it first"
    );
    let has_own_bridge = node::spec().is_ok_and(|it| it.manage_pod_network);
    Os::uninstall().await?;
    node::remove_node(has_own_bridge).await?;
    note(format_args!(
        "Node {name} has left. The pool's kernel arguments and tuning stay in effect until the next reboot."
    ));
    Ok(ExitCode::SUCCESS)
}
