//! `hostel node join`: the agent, on a machine that the user brings.

use std::{
    fs::File,
    io,
    net::UdpSocket,
    path::{Path, PathBuf},
    process::ExitCode,
    time::Duration,
};

use anyhow::{Context as _, anyhow, bail, ensure};
use hostel_agent::{
    node::{self, NodeError, ProgramSource},
    os::has_systemd,
};
use hostel_api::node_spec::MachineIdentity;
use hostel_linux::{Attempt, Error};
use hostel_machine_config::{AGENT_SERVICE as SERVICE, Invitation, agent_unit};
use hostel_packages::{NodePrograms, Toolchain};
use nix::unistd::geteuid;
use tokio::signal::unix::{SignalKind, signal};

use super::system::{own_os, systemctl};

pub const ACCEPTED: &str = "/var/lib/hostel/invitation.json";
pub const LOCK: &str = "/run/hostel-node.lock";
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
    /// Reboot this machine for kernel arguments, and for updates in place instead of restarting the node's programs
    #[arg(long)]
    allow_reboot: bool,
}

pub async fn run(args: Args) -> anyhow::Result<ExitCode> {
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
            has_systemd(),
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
            node::provision(invitation.user_data.as_bytes(), own_os(args.allow_reboot)),
        )
        .await
        .context(
            "the cluster's Ignition server did not answer; check that this machine can reach it",
        )?
        .map_err(|error| match error {
            NodeError::Fetch(_) => anyhow!(error).context(
                "cannot join with this invitation; if it is hours old, run `hostel node invite` again",
            ),
            _ => error.into(),
        })?;
        node::write_json(ACCEPTED, &invitation)?;
    }

    let toolchain = Toolchain::from_env()?.with_progress(true);
    if args.service {
        // Here, so that a failed download is seen by the user and not only by the journal.
        fetch_programs(&invitation.machine, &toolchain).await?;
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
            "this machine has already joined a cluster as node {}; to move it, run `hostel node leave` first",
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
    let os = own_os(allow_reboot);
    identity.shares_kernel = os.is_none();
    loop {
        let programs = fetch_programs(&identity, toolchain).await?;
        let source = ProgramSource::Toolchain(toolchain.clone());
        node::run_until_reboot(identity.clone(), programs, source, os, None).await?;
        if allow_reboot {
            return systemctl(&["reboot"]).await;
        }
        crate::process::note("Restarting the node's programs for an update");
    }
}

async fn fetch_programs(
    identity: &MachineIdentity,
    toolchain: &Toolchain,
) -> anyhow::Result<NodePrograms> {
    let fetched = toolchain
        .node_programs(node::spec()?.kubernetes_version)
        .await;
    if let Err(error) = &fetched {
        node::report_failure(&identity.node_name, error).await;
    }
    Ok(fetched?)
}

async fn install_service(toolchain: &Toolchain, allow_reboot: bool) -> anyhow::Result<()> {
    let path = Path::new("/etc/systemd/system").join(SERVICE);
    let settings = [
        "HOSTEL_PROGRAMS",
        "HOSTEL_CONDA_CHANNEL",
        "HOSTEL_KUBERNETES_MIRROR",
    ]
    .into_iter()
    .filter_map(|name| Some(format!("{name}={}", std::env::var(name).ok()?)));
    let environment: Vec<_> = settings
        .chain([format!("HOSTEL_CACHE={}", toolchain.cache().display())])
        .collect();
    let mut command = vec![std::env::current_exe()?.display().to_string()];
    command.extend(["node", "join"].map(str::to_owned));
    command.extend(allow_reboot.then(|| "--allow-reboot".to_owned()));
    let unit = agent_unit(&command, &environment);
    // Private, since a mirror's URL may hold a password.
    hostel_linux::file::replace(&path, unit.as_bytes(), 0o600).on("write", &path)?;
    systemctl(&["daemon-reload"]).await?;
    systemctl(&["enable", "--now", SERVICE]).await
}
