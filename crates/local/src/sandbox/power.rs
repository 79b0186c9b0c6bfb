//! The part of a node that stays on the host: it wires up the namespaces and waits for them to end.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    net::Ipv4Addr,
    path::PathBuf,
    process::{ExitStatus, Stdio},
    time::Duration,
};

use hostel_api::node_spec::{NODE_SPEC_PATH, NodeSpec};
use hostel_linux::{
    Attempt, Error, boot,
    netlink::{Hop, Netlink},
    resolver::Resolver,
};
use hostel_packages::{NodePrograms, Toolchain};
use ipnet::Ipv4Net;
use nix::sched::{CloneFlags, setns, unshare};
use serde::{Deserialize, Serialize};
use tokio::{
    io::AsyncWriteExt,
    process::{Child, Command},
    signal::unix::{SignalKind, signal},
};

use super::{Sandbox, State, cgroups, disk};
use crate::{home, network::Network, node_error::NodeError};

const UPLINK: &str = "eth0";
pub(super) const BRIDGE_POLL: Duration = Duration::from_millis(200);
pub(super) const DOWNLOAD_RETRY: Duration = Duration::from_secs(15);

/// What init is told on its standard input, once its network is ready.
#[derive(Serialize, Deserialize)]
pub(super) struct Boot {
    pub hostname: String,
    pub command: Vec<String>,
    pub environment: BTreeMap<String, String>,
    pub kernel_arguments: Vec<String>,
    pub groups: Vec<cgroups::Group>,
    /// Host paths, each with the place at which the node sees it.
    pub read_only: Vec<(PathBuf, PathBuf)>,
    /// The host directory that the node sees, and may write to, as [`boot::VOLUMES`].
    pub volumes: Option<PathBuf>,
}

impl Sandbox {
    /// Boots the node and returns the exit code of its init, or 0 if it was told to stop.
    pub fn run(&self) -> Result<u8, NodeError> {
        // Namespaces belong to a thread, so all of this stays on one.
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()
            .to("start a runtime")?;
        let outcome = runtime.block_on(async {
            let mut terminate = signal(SignalKind::terminate()).to("listen for signals")?;
            let state = self.state()?;
            let outcome = match &state.spec.vm {
                Some(vm) => self.run_vm(&state, vm, &mut terminate).await,
                None => tokio::select! {
                    outcome = self.run_until_halt(&state) => outcome,
                    _ = terminate.recv() => Ok(0),
                },
            };
            // The next boot and the deletion try again, and a reboot must not be lost to this.
            if let Err(error) = self.power_off().await {
                log(error);
            }
            outcome
        });
        runtime.shutdown_background();
        outcome
    }

    async fn run_until_halt(&self, state: &State) -> Result<u8, NodeError> {
        loop {
            self.power_off().await?;
            let status = self.boot(state).await?;
            match status.code().and_then(|code| u8::try_from(code).ok()) {
                Some(boot::PROVISIONED) => {}
                Some(code) => return Ok(code),
                None => {
                    log(format_args!("the node's init ended: {status}"));
                    return Ok(1);
                }
            }
        }
    }

    async fn boot(&self, state: &State) -> Result<ExitStatus, NodeError> {
        let State { address, spec } = state;
        let host = Netlink::open()?;
        let (network, bridge) = self.wait_for_bridge(&host).await?;
        let resolver = Resolver::of_this_machine()
            .filter(|_| !network.is_isolated())
            .unwrap_or_default();
        home::write_atomic(
            &self.drive().join(disk::RESOLVER),
            resolver.render().as_bytes(),
            0o644,
        )?;

        let mut visible = spec.read_only.clone();
        let mut kernel_arguments = Vec::new();
        if let Some(node) = self.node_spec()? {
            let programs = self.programs_for(&node).await?;
            let json = serde_json::to_vec(&programs).to("encode the list of programs")?;
            home::write_atomic(&self.drive().join(boot::PROGRAMS), &json, 0o644)?;
            visible.extend(paths_to_show(programs));
            kernel_arguments = node.kernel_arguments;
        }
        let mut read_only: Vec<_> = visible
            .into_iter()
            .map(|path| (path.clone(), path))
            .collect();
        read_only.push((self.drive(), boot::DRIVE.into()));
        if let Some(images) = &spec.images {
            fs::create_dir_all(images).on("make", images)?;
            read_only.push((images.clone(), boot::IMAGES.into()));
        }

        let link = self.link_name(*address);
        let groups = cgroups::create(&format!("hostel-{link}"), &self.cgroup_record())?;
        let (mut init, inside) = self.spawn_init()?;
        let pid = init
            .id()
            .ok_or(std::io::ErrorKind::NotFound)
            .to("find the node's init")?;
        host.add_veth(&link, bridge, UPLINK, pid, *address).await?;
        configure(inside, &network, *address).await?;

        let boot = Boot {
            hostname: spec.hostname.clone(),
            command: spec.command.clone(),
            environment: spec.environment.clone(),
            kernel_arguments,
            groups,
            read_only,
            volumes: self.volumes(spec)?,
        };
        if let Some(mut stdin) = init.stdin.take() {
            let json = serde_json::to_vec(&boot).to("encode the boot plan")?;
            stdin.write_all(&json).await.to("start the node's init")?;
        }
        Ok(init.wait().await.to("wait for the node's init")?)
    }

    /// The supervisor may start a node before `up` has made the bridge again.
    pub(super) async fn wait_for_bridge(
        &self,
        host: &Netlink,
    ) -> Result<(Network, u32), NodeError> {
        loop {
            let network = Network::load(&self.home)?.ok_or(NodeError::NoNetwork)?;
            if let Some(bridge) = host.link(network.bridge()).await? {
                return Ok((network, bridge.index));
            }
            tokio::time::sleep(BRIDGE_POLL).await;
        }
    }

    /// Programs that cannot be had are waited for: a node that gave up here would stay dead.
    async fn programs_for(&self, node: &NodeSpec) -> Result<NodePrograms, NodeError> {
        let version = node.kubernetes_version;
        loop {
            let toolchain = Toolchain::from_env()?.also_in(self.program_dirs()?.directories);
            match toolchain.node_programs(version).await {
                Ok(programs) => return Ok(programs),
                Err(error) => log(format_args!("{}{error}", boot::STALLED)),
            }
            tokio::time::sleep(DOWNLOAD_RETRY).await;
        }
    }

    fn node_spec(&self) -> Result<Option<NodeSpec>, Error> {
        let path = self.on_disk(NODE_SPEC_PATH);
        let json = Error::unless_missing(fs::read(&path).on("read", &path))?;
        json.map(|json| serde_json::from_slice(&json).on("parse", &path))
            .transpose()
    }

    /// Starts init in new network and process namespaces, and returns a socket into the former.
    fn spawn_init(&self) -> Result<(Child, Netlink), Error> {
        let own = |kind: &str| {
            File::open(format!("/proc/thread-self/ns/{kind}")).to("open this process's namespaces")
        };
        let (network, processes) = (own("net")?, own("pid")?);
        unshare(CloneFlags::CLONE_NEWNET | CloneFlags::CLONE_NEWPID)
            .to("make the node's namespaces")?;
        let inside = Netlink::open();
        // Through /proc, because the file may have been replaced by another release since.
        let init = Command::new("/proc/self/exe")
            .arg0("hostel")
            .args(self.arguments("init"))
            .env_clear()
            .stdin(Stdio::piped())
            .kill_on_drop(true)
            .spawn();
        setns(network, CloneFlags::CLONE_NEWNET).to("return to the host's network")?;
        setns(processes, CloneFlags::CLONE_NEWPID).to("return to the host's processes")?;
        Ok((init.to("start the node's init")?, inside?))
    }
}

/// `eprintln!` would panic when the log's disk is full.
pub(super) fn log(line: impl std::fmt::Display) {
    let _ = std::io::Write::write_fmt(&mut std::io::stderr(), format_args!("{line}\n"));
}

async fn configure(inside: Netlink, network: &Network, address: Ipv4Addr) -> Result<(), Error> {
    inside.set_up("lo").await?;
    let uplink = inside.set_up(UPLINK).await?;
    inside
        .set_address(uplink, network.on_subnet(address))
        .await?;
    if !network.is_isolated() {
        inside
            .add_route(Ipv4Net::default(), Hop::Gateway(network.gateway()))
            .await?;
    }
    Ok(())
}

/// The node has a `/usr/local` of its own, so programs from the host's are shown one by one.
fn paths_to_show(programs: NodePrograms) -> Vec<PathBuf> {
    let NodePrograms {
        kubelet,
        kube_proxy,
        containerd,
        ctr,
        shim,
        runc,
        cni_dir,
        nft,
        roots,
        ..
    } = programs;
    let singles = [
        kubelet, kube_proxy, containerd, ctr, shim, runc, cni_dir, nft,
    ];
    roots
        .into_iter()
        .chain(
            singles
                .into_iter()
                .filter(|path| path.starts_with("/usr/local")),
        )
        .collect()
}
