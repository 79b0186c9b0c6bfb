//! `hostel node join`: the agent, on a machine that the user brings.

use std::{
    fs::{self, File},
    io,
    net::UdpSocket,
    path::{Path, PathBuf},
    process::ExitCode,
    time::Duration,
};

use anyhow::{Context as _, bail, ensure};
use hostel_agent::node;
use hostel_api::node_spec::MachineIdentity;
use hostel_linux::{Attempt, Error, program};
use hostel_packages::Toolchain;
use nix::unistd::{AccessFlags, access, geteuid};
use tokio::{
    process::Command,
    signal::unix::{SignalKind, signal},
};

use super::invitation::Invitation;
use crate::context::Context;

const ACCEPTED: &str = "/var/lib/hostel/invitation.json";
const LOCK: &str = "/run/hostel-node.lock";
const SERVICE: &str = "hostel-node.service";
const FETCH_TIMEOUT: Duration = Duration::from_secs(120);

/// Make this machine a node, from the invitation that `hostel node invite` printed
///
/// It writes the pool's files to this machine, and runs containerd, the kubelet and kube-proxy until it is stopped.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  sudo hostel node join rack-1.json              # in the foreground
  sudo hostel node join rack-1.json --service    # now and at every boot
  sudo hostel node join                          # again, on a machine that has joined")]
pub struct Args {
    /// The invitation's file, or - for standard input [default: the one that this machine joined with]
    invitation: Option<PathBuf>,
    /// Install and start a systemd service instead of running in the foreground
    #[arg(long)]
    service: bool,
    /// Reboot this machine when an update in place asks for it, instead of restarting the node's programs
    #[arg(long)]
    allow_reboot: bool,
}

pub async fn run(args: Args, context: &Context) -> anyhow::Result<ExitCode> {
    let given = args
        .invitation
        .as_deref()
        .map(read_invitation)
        .transpose()?;
    ensure!(
        geteuid().is_root(),
        "a node runs containers and changes routes, so joining needs root; run this with sudo"
    );
    let invitation = choose(given)?;
    let address = invitation.machine.address;
    ensure!(
        UdpSocket::bind((address, 0)).is_ok(),
        "the invitation is for the machine with the address {address}, which this one does not have; \
         run `hostel node invite` with the right --address"
    );
    if args.service {
        ensure!(
            Path::new("/run/systemd/system").is_dir(),
            "this machine does not run systemd; leave out --service to run in the foreground"
        );
    }
    let lock = File::create(LOCK).on("make", LOCK)?;
    ensure!(
        lock.try_lock().is_ok(),
        "another `hostel node join` is running on this machine; stop it first (`systemctl stop {SERVICE}`)"
    );

    // Until the kubelet has its certificate, a new invitation may bring the token that it lacks.
    if !node::has_kubelet_credentials() {
        eprintln!("Fetching the pool's configuration");
        tokio::time::timeout(
            FETCH_TIMEOUT,
            node::provision(invitation.user_data.as_bytes()),
        )
        .await
        .context(
            "the cluster's Ignition server did not answer; check that this machine can reach it",
        )?
        .context(
            "cannot join with this invitation; if it is hours old, run `hostel node invite` again",
        )?;
        node::write_json(ACCEPTED, &invitation)?;
    }

    let toolchain = context.toolchain()?;
    if args.service {
        // Here, so that a failed download is seen by the user and not only by the journal.
        toolchain
            .node_programs(node::spec()?.kubernetes_version)
            .await?;
        drop(lock);
        install_service(&toolchain, args.allow_reboot).await?;
        eprintln!("Started {SERVICE}; follow it with `journalctl -fu {SERVICE}`");
        return Ok(ExitCode::SUCCESS);
    }
    eprintln!(
        "Running node {}; stop it with Ctrl-C",
        invitation.machine.node_name
    );
    let mut terminate = signal(SignalKind::terminate())?;
    tokio::select! {
        outcome = run_agent(invitation.machine, &toolchain, args.allow_reboot) => outcome?,
        _ = terminate.recv() => {}
        _ = tokio::signal::ctrl_c() => {}
    }
    Ok(ExitCode::SUCCESS)
}

fn read_invitation(path: &Path) -> anyhow::Result<Invitation> {
    let read = if path == Path::new("-") {
        Invitation::read(io::stdin())
    } else {
        Invitation::read(File::open(path).on("open", path)?)
    };
    read.with_context(|| {
        format!(
            "{} is not an invitation from `hostel node invite`",
            path.display()
        )
    })
}

fn choose(given: Option<Invitation>) -> anyhow::Result<Invitation> {
    let accepted: Option<Invitation> = Error::unless_missing(node::read_json(ACCEPTED))?;
    match (given, accepted) {
        (None, None) => bail!(
            "this machine has not joined a cluster; name the file that `hostel node invite` printed"
        ),
        (None, Some(accepted)) => Ok(accepted),
        (Some(given), _) if !node::has_kubelet_credentials() => Ok(given),
        (Some(given), Some(accepted)) if given.is_for_same_machine(&accepted) => Ok(given),
        (Some(_), Some(accepted)) => bail!(
            "this machine has already joined a cluster as node {}; to move it, stop the node, reboot, \
             and remove /etc/hostel, /var/lib/hostel and /var/lib/kubelet",
            accepted.machine.node_name
        ),
        (Some(_), None) => bail!(
            "this machine's kubelet already belongs to a cluster; reset it with the tool that joined it"
        ),
    }
}

async fn run_agent(
    mut identity: MachineIdentity,
    toolchain: &Toolchain,
    allow_reboot: bool,
) -> anyhow::Result<()> {
    // The machine may itself be a container.
    identity.shares_kernel = access("/proc/sys/vm/overcommit_memory", AccessFlags::W_OK).is_err();
    loop {
        let programs = toolchain
            .node_programs(node::spec()?.kubernetes_version)
            .await?;
        node::run_until_reboot(identity.clone(), programs).await?;
        if allow_reboot {
            return systemctl(&["reboot"]).await;
        }
        eprintln!("Restarting the node's programs for an update");
    }
}

async fn install_service(toolchain: &Toolchain, allow_reboot: bool) -> anyhow::Result<()> {
    let path = Path::new("/etc/systemd/system").join(SERVICE);
    let settings = ["HOSTEL_PROGRAMS", "HOSTEL_CONDA_CHANNEL"]
        .into_iter()
        .filter_map(|name| Some(format!("{name}={}", std::env::var(name).ok()?)));
    let environment: Vec<_> = settings
        .chain([format!("HOSTEL_CACHE={}", toolchain.cache().display())])
        .collect();
    let unit = service_unit(
        &std::env::current_exe()?.to_string_lossy(),
        &environment,
        allow_reboot,
    );
    fs::write(&path, unit).on("write", &path)?;
    systemctl(&["daemon-reload"]).await?;
    systemctl(&["enable", "--now", SERVICE]).await
}

fn service_unit(hostel: &str, environment: &[String], allow_reboot: bool) -> String {
    let environment: Vec<_> = environment
        .iter()
        .map(|assignment| quoted(assignment))
        .collect();
    // KillMode leaves the containers' shims running when the agent restarts.
    format!(
        "[Unit]\nDescription=hostel node\nWants=network-online.target\nAfter=network-online.target\n\n\
         [Service]\nExecStart={} node join{}\nEnvironment={}\nRestart=always\nRestartSec=5\n\
         KillMode=process\nDelegate=yes\nTasksMax=infinity\nLimitNOFILE=1048576\n\n\
         [Install]\nWantedBy=multi-user.target\n",
        quoted(hostel),
        if allow_reboot { " --allow-reboot" } else { "" },
        environment.join(" "),
    )
}

/// One word of a unit file, in which systemd expands nothing.
fn quoted(word: &str) -> String {
    format!(
        "\"{}\"",
        word.replace('\\', r"\\")
            .replace('"', "\\\"")
            .replace('\n', r"\n")
            .replace('%', "%%")
    )
}

async fn systemctl(arguments: &[&str]) -> anyhow::Result<()> {
    let mut command = Command::new("systemctl");
    command.args(arguments);
    program::run(command, "")
        .await
        .to(format_args!("run `systemctl {}`", arguments.join(" ")))?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn paths_stay_single_words_in_the_service() {
        let unit = service_unit(
            "/opt/my tools/hostel",
            &["HOSTEL_CACHE=/a\"b%h\nUser=x".to_owned()],
            true,
        );
        assert!(
            unit.contains("\nExecStart=\"/opt/my tools/hostel\" node join --allow-reboot\n"),
            "{unit}"
        );
        assert!(
            unit.contains(r#"Environment="HOSTEL_CACHE=/a\"b%%h\nUser=x""#),
            "{unit}"
        );
    }
}
