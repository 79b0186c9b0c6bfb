//! Turns a machine that has its payload into a Kubernetes node, and keeps it one.

mod containerd;
mod daemon;
mod files;
mod images;
mod kube_proxy;
mod kubelet;
mod leave;
mod member;
mod output;
mod pod_network;
mod preflight;
mod problems;
mod trust;

use std::{
    ffi::{OsStr, OsString},
    path::{Path, PathBuf},
    sync::Arc,
};

use hostel_api::node_spec::{
    MachineIdentity, NODE_SPEC_PATH, NodeSpec, REGISTRATION_PATH, Registration, SYSTEM_PATH,
};
use hostel_linux::Attempt;
use hostel_packages::NodePrograms;
use hostel_reconcile::describe;
use tokio::{process::Command, sync::Notify};

use self::problems::{Problems, Reporter, Source};
pub use self::{
    files::{read_json, write_json},
    leave::{is_registered, remove_node},
    pod_network::run_as_cni_plugin,
    preflight::ProgramSource,
};
use crate::{
    ec2::Metadata,
    os::{self, Os},
    payload,
    update::RealHost,
};

/// Not in `/run`, from which many systems run no program.
const LAUNCHERS: &str = "/var/lib/hostel/bin";
const NFT: &str = "/var/lib/hostel/bin/nft";

#[derive(Debug, thiserror::Error)]
pub enum NodeError {
    #[error(transparent)]
    System(#[from] hostel_linux::Error),
    #[error(transparent)]
    Fetch(#[from] payload::FetchError),
    #[error(transparent)]
    Apply(#[from] payload::ApplyError),
    #[error(transparent)]
    Os(#[from] os::OsError),
    #[error("the cluster's {field} is {value:?}, but hostel's pod network needs an IPv4 CIDR")]
    Network { field: &'static str, value: String },
}

/// Whether this machine has been given a payload.
pub fn is_provisioned() -> bool {
    Path::new(NODE_SPEC_PATH).exists()
}

/// Whether a kubelet on this machine has credentials, from hostel or from another installer.
pub fn has_kubelet_credentials() -> bool {
    [kubelet::CERTIFICATE, "/etc/kubernetes/kubelet.conf"]
        .iter()
        .any(|path| Path::new(path).exists())
}

/// The first boot: fetches the payload that the user data points to, and writes it to `/`.
pub async fn provision(user_data: &[u8], os: Option<Os>) -> Result<(), NodeError> {
    let payload = payload::fetch(user_data).await?;
    let Some(os) = os else {
        return Ok(payload::apply(&payload, Path::new("/"))?);
    };
    os.check(None, &payload)?;
    os.install(&payload, true).await?;
    Ok(())
}

/// What the payload on this machine says about it.
pub fn spec() -> Result<NodeSpec, NodeError> {
    Ok(read_json(NODE_SPEC_PATH)?)
}

/// Tells the node's cluster why the agent gives up, as far as the cluster can be reached.
pub async fn report_failure(node_name: &str, error: &(dyn std::error::Error + Sync)) {
    let (Ok(spec), Ok(registration)) = (spec(), read_json(REGISTRATION_PATH)) else {
        return;
    };
    let reporter = Reporter {
        node_name,
        spec: &spec,
        registration: &registration,
    };
    let problem = format!("the agent stops: {}", describe(error));
    if let Err(error) = reporter.send(Some(&problem)).await {
        tracing::debug!("cannot report: {}", describe(&*error));
    }
}

/// Runs the node's programs until an update asks for a reboot, which is the caller's to do.
/// Dropping the future stops them; pods go on running.
pub async fn run_until_reboot(
    identity: MachineIdentity,
    programs: NodePrograms,
    program_source: ProgramSource,
    os: Option<Os>,
    ec2: Option<Metadata>,
) -> Result<(), NodeError> {
    let node = Node {
        spec: spec()?,
        registration: read_json(REGISTRATION_PATH)?,
        host: Host::detect(),
        identity,
        programs,
        program_source,
        ec2,
    };
    hostel_linux::log::keep_copy();
    let outcome = run(&node, os).await;
    if let Err(error) = &outcome {
        report_failure(&node.identity.node_name, error).await;
    }
    outcome
}

async fn run(node: &Node, os: Option<Os>) -> Result<(), NodeError> {
    tracing::info!(node = node.identity.node_name, version = %node.spec.kubernetes_version, revision = node.spec.revision, "booting");
    if let Some(os) = os
        && os.start(&node.spec, member::has_certificate()).await?
    {
        tracing::info!("rebooting into the pool's kernel");
        return Ok(());
    }
    node.write_nft_launcher()?;
    let mut runtime = containerd::configure(node)?;
    let mut kubelet = kubelet::configure(node)?;
    let restart = kubelet::Restart::default();
    let network = pod_network::PodNetwork::prepare(node).await?;
    let reboot = Arc::new(Notify::new());
    let updates = RealHost::new("/".into(), node.spec.clone(), {
        let reboot = Arc::clone(&reboot);
        move || reboot.notify_one()
    });
    let checker = node.clone();
    let updates = updates.with_os(os).with_boot_check(move |payload| {
        let node = checker.clone();
        Box::pin(async move { node.could_boot(&payload).await })
    });
    let problems = Problems::default();
    let has_images = images::Imported::new(false);

    let kubelets = async {
        loop {
            tokio::select! {
                never = daemon::keep_running("the kubelet", &mut kubelet, Some((Source::Kubelet, &problems))) => return never,
                () = restart.asked() => tracing::info!("restarting the kubelet"),
            }
        }
    };
    let with_runtime = async {
        containerd::wait_until_listening(node).await;
        tokio::select! {
            never = kubelets => never,
            never = images::keep_imported(node, &has_images, &problems) => never,
        }
    };
    tokio::select! {
        () = reboot.notified() => Ok(()),
        () = os::trial_expires() => Ok(()),
        never = daemon::keep_running("containerd", &mut runtime, Some((Source::Runtime, &problems))) => match never {},
        never = problems.keep_reporting(node.reporter()) => match never {},
        never = with_runtime => match never {},
        never = member::run(node, network.as_ref(), &has_images, &updates, &restart) => match never {},
    }
}

/// All that a boot is made from.
#[derive(Clone)]
struct Node {
    spec: NodeSpec,
    registration: Registration,
    identity: MachineIdentity,
    programs: NodePrograms,
    program_source: ProgramSource,
    host: Host,
    ec2: Option<Metadata>,
}

/// What differs between the machines that nodes run on.
#[derive(Clone, Copy, Debug, Default)]
struct Host {
    /// hostel made the machine, so nothing else is installed on it.
    is_sandbox: bool,
    /// Control groups must then be made through it.
    has_systemd: bool,
    /// Whether `/var/lib` is on a file system that cAdvisor can measure without seeing its device.
    has_plain_disk: bool,
}

impl Host {
    fn detect() -> Self {
        use nix::sys::statfs::{EXT4_SUPER_MAGIC, TMPFS_MAGIC, XFS_SUPER_MAGIC, statfs};
        let plain = [EXT4_SUPER_MAGIC, XFS_SUPER_MAGIC, TMPFS_MAGIC];
        Self {
            is_sandbox: Path::new(hostel_linux::boot::DRIVE).is_dir(),
            has_systemd: os::has_systemd(),
            has_plain_disk: statfs("/var/lib")
                .is_ok_and(|found| plain.contains(&found.filesystem_type())),
        }
    }
}

impl Node {
    fn reporter(&self) -> Reporter<'_> {
        Reporter {
            node_name: &self.identity.node_name,
            spec: &self.spec,
            registration: &self.registration,
        }
    }

    /// One of the node's programs, able to find the others, and with the cluster's proxy settings.
    fn command(&self, program: &Path) -> hostel_linux::Result<Command> {
        let system = Vec::from_iter(std::env::split_paths(SYSTEM_PATH));
        let mut command = Command::new(program);
        let launchers = [PathBuf::from(LAUNCHERS)];
        let own = self.programs.search_dirs();
        let path = join(launchers.iter().chain(&own).chain(&system))?;
        command
            .env_clear()
            .envs(&self.spec.environment)
            .env("PATH", path);
        Ok(command)
    }

    /// nft alone gets the libraries that came with it. In the environment of the kubelet or
    /// containerd they would reach the machine's own iptables, which then misses its extensions.
    fn write_nft_launcher(&self) -> hostel_linux::Result<()> {
        let quoted = |text: &OsStr| format!("'{}'", text.to_string_lossy().replace('\'', r"'\''"));
        let libraries = quoted(&join(&self.programs.library_dirs)?);
        let nft = quoted(self.programs.nft.as_os_str());
        let script = format!("#!/bin/sh\nLD_LIBRARY_PATH={libraries} exec {nft} \"$@\"\n");
        // A node that has booted before must boot on a full disk too.
        if std::fs::read_to_string(NFT).is_ok_and(|written| written == script) {
            return Ok(());
        }
        std::fs::create_dir_all(LAUNCHERS).on("make", LAUNCHERS)?;
        hostel_linux::file::replace(NFT.as_ref(), script.as_bytes(), 0o755).on("write", NFT)
    }
}

fn join<'a>(directories: impl IntoIterator<Item = &'a PathBuf>) -> hostel_linux::Result<OsString> {
    std::env::join_paths(directories)
        .map_err(std::io::Error::other)
        .to("put the programs' directories on a search path")
}

#[cfg(test)]
impl Node {
    fn example() -> Self {
        use serde_json::{from_value, json};
        let spec = json!({
            "version": 1, "pool": "clusters/demo", "revision": "0123abcd", "kubernetesVersion": "1.34.3",
            "apiServer": "https://192.0.2.1:6443", "clusterCa": "PEM", "clusterDns": "172.31.0.10", "clusterDomain": "cluster.local",
            "podCidr": "10.132.0.0/14", "serviceCidr": "172.31.0.0/16", "managePodNetwork": true,
        });
        let identity = json!({"version": 1, "nodeName": "one", "address": "192.0.2.2", "providerId": "local://demo/one", "sharesKernel": true});
        Self {
            spec: from_value(spec).unwrap(),
            registration: Registration::default(),
            identity: from_value(identity).unwrap(),
            programs: NodePrograms {
                runc: "/programs/runc".into(),
                cni_dir: "/programs/cni".into(),
                ..NodePrograms::default()
            },
            program_source: ProgramSource::Sandbox,
            ec2: None,
            host: Host {
                is_sandbox: true,
                has_systemd: false,
                has_plain_disk: true,
            },
        }
    }
}
