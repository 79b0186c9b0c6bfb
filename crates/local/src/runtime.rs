//! Control planes as supervised processes.

use std::{
    io::ErrorKind,
    net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener},
    path::{Path, PathBuf},
    sync::atomic::{AtomicBool, Ordering},
};

use async_trait::async_trait;
use hostel_api::version::KubeVersion;
use hostel_control_plane::{
    AddOnImages, Component, ComponentState, Files, Keys, Plane, Role, Runtime, RuntimeError, Site,
    StoredData, Verdict, store,
};
use hostel_packages::{COREDNS_IMAGE, Toolchain};
use ipnet::Ipv4Net;
use serde::{Deserialize, Serialize};

use crate::{
    etcd_data::{self, EtcdData},
    home::{self, Home},
    network::Network,
    supervisor::{self, Supervisor, Unit, UnitState},
    trial::Trials,
};

const PLANES: &str = "planes";
const ADDRESSES_FILE: &str = "addresses.json";
const ADDRESSES_VERSION: u32 = 1;
/// etcd sets aside two log segments of 64 MB before it starts.
const ETCD_ROOM: u64 = 128_000_000;
const LOOPBACK: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);

/// Remembered, because nodes and kubeconfigs hold the API server's and etcd's data holds its own.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Addresses {
    api_server: SocketAddr,
    tunnel: SocketAddr,
    etcd: SocketAddr,
    etcd_peer: SocketAddr,
}

pub struct ProcessRuntime {
    home: Home,
    toolchain: Toolchain,
    address: IpAddr,
    network: Option<Ipv4Net>,
    /// Read at the start: once the file is replaced, the kernel reports it as deleted.
    hostel: PathBuf,
    had_supervisor: AtomicBool,
    trials: Trials,
}

fn failed(error: impl std::fmt::Display) -> RuntimeError {
    RuntimeError::Failed(error.to_string())
}

pub fn unit_name(plane: &str, role: Role) -> String {
    format!("{role}.{plane}")
}

/// Why a unit is not running, without what differs from one crash to the next.
pub fn trouble(state: &UnitState) -> String {
    let exit = state.last_exit.as_ref().map_or_else(
        || "has not started".to_owned(),
        |exit| format!("stopped ({exit})"),
    );
    // A full disk is asked about directly, because it also keeps the error out of the log.
    let disk = state
        .log
        .parent()
        .and_then(|logs| nix::sys::statvfs::statvfs(logs).ok());
    let cause =
        if disk.is_some_and(|disk| disk.blocks_available() * disk.fragment_size() < ETCD_ROOM) {
            ": the disk is full; free some space"
        } else if state.log_tail.contains("address already in use") {
            ": another program has its port; stop that program"
        } else {
            ""
        };
    format!("{exit}{cause}; see {}", state.log.display())
}

/// Every address that the planes of `home` listen on, with the name of its unit.
pub(crate) fn listeners(home: &Home) -> Result<Vec<(String, SocketAddr)>, home::Error> {
    let mut listeners = Vec::new();
    for entry in std::fs::read_dir(home.path().join(PLANES))
        .into_iter()
        .flatten()
        .flatten()
    {
        if let Some(Addresses {
            api_server,
            tunnel,
            etcd,
            etcd_peer,
        }) = home::read_state(&entry.path().join(ADDRESSES_FILE), ADDRESSES_VERSION)?
        {
            let plane = entry.file_name().to_string_lossy().into_owned();
            listeners.push((unit_name(&plane, Role::ApiServer), api_server));
            listeners.push((unit_name(&plane, Role::Tunnel), tunnel));
            listeners
                .extend([etcd, etcd_peer].map(|address| (unit_name(&plane, Role::Etcd), address)));
        }
    }
    Ok(listeners)
}

/// Where the etcd of `plane` listens, if `home` runs that plane.
pub fn etcd_address(home: &Home, plane: &str) -> Result<Option<SocketAddr>, home::Error> {
    let path = home.path().join(PLANES).join(plane).join(ADDRESSES_FILE);
    let addresses: Option<Addresses> = home::read_state(&path, ADDRESSES_VERSION)?;
    Ok(addresses.map(|addresses| addresses.etcd))
}

pub(crate) fn etcd_data(home: &Home, plane: &str) -> EtcdData {
    EtcdData(home.path().join(PLANES).join(plane))
}

/// The audit log of `plane`, if `home` runs it.
pub fn audit_log(home: &Home, plane: &str) -> PathBuf {
    Site::audit_log(&home.path().join(PLANES).join(plane))
}

/// The etcd data that `home` has for `plane`.
pub fn stored_data(home: &Home, plane: &str) -> Option<StoredData> {
    etcd_data(home, plane).stored()
}

/// Whether the etcd of `plane` has its data, or needs none.
pub fn can_start(home: &Home, plane: &str) -> bool {
    etcd_data(home, plane).can_start()
}

/// The control plane namespaces of the hosted clusters that `home` has a directory for.
pub fn hosted_planes(home: &Home) -> Vec<String> {
    let entries = std::fs::read_dir(home.path().join(PLANES));
    let names = (entries.into_iter().flatten().flatten()).map(|entry| entry.file_name());
    (names.filter_map(|name| name.into_string().ok()))
        .filter(|name| name != crate::management::PLANE)
        .collect()
}

fn without_data(data: &EtcdData, etcd: Option<&UnitState>) -> ComponentState {
    let (path, restore) = (data.path(), store::RESTORE_DATA);
    let loss = format!("has lost its data in {}", path.display());
    if etcd.is_some_and(etcd_data::is_serving) {
        let remedy = format!("take a backup now, while it runs, and {restore}");
        ComponentState::Down(format!("{loss}, and will not start again; {remedy}"))
    } else {
        ComponentState::DataLost(format!("{loss}; put that back, or {restore}"))
    }
}

/// Files that are no longer wanted go, since they may hold retired keys.
pub(crate) fn write_files(directory: &Path, files: &Files) -> Result<(), RuntimeError> {
    for (name, contents) in &files.0 {
        home::write_atomic(&directory.join(name), contents.as_bytes(), 0o600).map_err(failed)?;
    }
    for entry in std::fs::read_dir(directory).into_iter().flatten().flatten() {
        if !files.0.contains_key(&*entry.file_name().to_string_lossy()) {
            std::fs::remove_file(entry.path()).ok();
        }
    }
    Ok(())
}

/// What a component's process needs beside its own variables.
pub(crate) fn environment(component: &Component) -> std::collections::BTreeMap<String, String> {
    let mut env = component.env.clone();
    // A proxy that is set for downloads cannot reach nodes or etcd.
    env.insert("NO_PROXY".to_owned(), "*".to_owned());
    if component.role == Role::Etcd && cfg!(target_arch = "aarch64") {
        env.insert("ETCD_UNSUPPORTED_ARCH".to_owned(), "arm64".to_owned());
    }
    env
}

fn read_files(directory: &Path) -> Files {
    let read = |entry: std::fs::DirEntry| {
        let name = entry.file_name().into_string().ok()?;
        Some((name, std::fs::read_to_string(entry.path()).ok()?))
    };
    let entries = std::fs::read_dir(directory).into_iter().flatten().flatten();
    Files(entries.filter_map(read).collect())
}

impl ProcessRuntime {
    /// New API servers listen on `address`, which lies in `network` unless it is loopback.
    pub fn new(
        home: Home,
        toolchain: Toolchain,
        address: IpAddr,
        network: Option<Ipv4Net>,
    ) -> Self {
        Self {
            home,
            toolchain,
            address,
            network,
            hostel: std::env::current_exe().unwrap_or_else(|_| "hostel".into()),
            had_supervisor: AtomicBool::new(false),
            trials: Trials::default(),
        }
    }

    fn directory(&self, plane: &str) -> PathBuf {
        self.home.path().join(PLANES).join(plane)
    }

    async fn program(&self, component: &Component) -> Result<PathBuf, RuntimeError> {
        let programs = self
            .toolchain
            .server_programs(component.version)
            .await
            .map_err(failed)?;
        Ok(match component.role {
            Role::Etcd => programs.etcd,
            Role::ApiServer => programs.kube_apiserver,
            Role::ControllerManager => programs.kube_controller_manager,
            Role::Scheduler => programs.kube_scheduler,
            Role::Tunnel => self.hostel.clone(),
            role @ Role::CloudControllerManager => {
                return Err(failed(format!("{role} runs only as a pod")));
            }
        })
    }

    /// Once chosen, they stay.
    async fn addresses(&self, plane: &Plane) -> Result<Addresses, RuntimeError> {
        let path = self.directory(&plane.name).join(ADDRESSES_FILE);
        if let Some(addresses) = home::read_state(&path, ADDRESSES_VERSION).map_err(failed)? {
            return Ok(addresses);
        }
        if plane.earlier_port.is_some() {
            // If only the file was lost, the cluster's own API server still holds the port.
            self.stop(&plane.name, Role::ApiServer).await?;
        }
        // Nothing listens on the ports of a sleeping cluster, and they are still its own.
        let taken = listeners(&self.home).unwrap_or_default();
        let is_unclaimed =
            |address: &SocketAddr| taken.iter().all(|it| it.1.port() != address.port());
        let free = |address| loop {
            let found = SocketAddr::new(address, home::free_port(address).map_err(failed)?);
            if is_unclaimed(&found) {
                return Ok::<_, RuntimeError>(found);
            }
        };
        let earlier = (plane.earlier_port).map(|port| SocketAddr::new(self.address, port));
        let addresses = Addresses {
            api_server: match earlier
                .filter(|address| is_unclaimed(address) && TcpListener::bind(address).is_ok())
            {
                Some(address) => address,
                None => free(self.address)?,
            },
            tunnel: free(self.address)?,
            etcd: free(LOOPBACK)?,
            etcd_peer: free(LOOPBACK)?,
        };
        home::write_state(&path, ADDRESSES_VERSION, &addresses).map_err(failed)?;
        Ok(addresses)
    }

    /// Replaces data from before a restore.
    async fn seed(&self, plane: &str, data: &Path, revision: i64) -> Result<(), RuntimeError> {
        if !store::is_seeded(data, revision) {
            self.stop(plane, Role::Etcd).await?;
            store::seed(data, revision)
                .map_err(|error| failed(home::failed_to("write", data)(error)))?;
        }
        Ok(())
    }

    /// An operator in the foreground outlives `hostel down`, and must not undo it.
    async fn supervisor(&self) -> Result<Supervisor, RuntimeError> {
        if self.had_supervisor.load(Ordering::Relaxed) {
            return Supervisor::revive(&self.home).await.map_err(failed);
        }
        let supervisor = Supervisor::ensure_running(&self.home)
            .await
            .map_err(failed)?;
        self.had_supervisor.store(true, Ordering::Relaxed);
        Ok(supervisor)
    }
}

#[async_trait]
impl Runtime for ProcessRuntime {
    async fn supports(&self, version: KubeVersion) -> Result<(), RuntimeError> {
        self.toolchain.check_version(version).await.map_err(failed)
    }

    fn is_orchestrated(&self) -> bool {
        false
    }

    fn own_network(&self) -> Option<Ipv4Net> {
        self.network
    }

    fn add_on_images(&self, plane: &Plane) -> AddOnImages {
        AddOnImages {
            dns: COREDNS_IMAGE.to_owned(),
            can_be_pulled: matches!(Network::load(&self.home), Ok(Some(network)) if !network.is_isolated()),
            ..AddOnImages::official(plane.repository.as_deref())
        }
    }

    async fn try_out(&self, plane: &Plane, component: &Component) -> Result<Verdict, RuntimeError> {
        let (program, site) = (
            self.program(component).await?,
            self.site(plane).await?.for_trial(component.role),
        );
        self.trials
            .run(&plane.name, &program, component, &site)
            .await
            .map_err(failed)
    }

    async fn site(&self, plane: &Plane) -> Result<Site, RuntimeError> {
        // Files written into a purged home would make the next `up` take it for somebody else's.
        if !self.home.exists() {
            return Err(failed(supervisor::Error::Stopped));
        }
        let Addresses {
            api_server,
            tunnel,
            etcd,
            etcd_peer,
        } = self.addresses(plane).await?;
        let addresses = [api_server, tunnel, etcd, etcd_peer];
        Ok(Site::on_one_machine(addresses, self.directory(&plane.name)))
    }

    async fn run(
        &self,
        plane: &Plane,
        component: &Component,
    ) -> Result<ComponentState, RuntimeError> {
        let mut unit = Unit::new(
            unit_name(&plane.name, component.role),
            self.program(component).await?,
        );
        let site = self.site(plane).await?;
        // Only a restore that is loading replaces data, whatever the data's own mark says.
        let seed = component.membership.as_ref().and_then(|it| it.seed);
        if let Some(revision) = seed.filter(|_| plane.may_start_empty) {
            self.seed(&plane.name, &site.etcd_data(), revision).await?;
        }
        write_files(&site.files_of(component.role), &component.files)?;
        unit.args.clone_from(&component.args);
        unit.env = environment(component);
        unit.revision = component.files.revision() + plane.restart_mark(component.role);
        // Clients stop before what they depend on.
        unit.stop_order = match component.role {
            Role::ApiServer | Role::Tunnel => 20,
            Role::Etcd => 30,
            _ => 10,
        };
        let supervisor = self.supervisor().await?;
        if component.role == Role::Etcd {
            let data = etcd_data(&self.home, &plane.name);
            (data.permit_empty_start(plane.may_start_empty)).map_err(failed)?;
            if !data.can_start() {
                // The unit is left as it is: an etcd that still runs has the last copy.
                let state = supervisor.state(&unit.name).await.map_err(failed)?;
                return Ok(without_data(&data, state.as_ref()));
            }
            data.guard(&mut unit);
        }
        let state = supervisor.ensure(&unit).await.map_err(failed)?;
        if state.running {
            return Ok(ComponentState::Running);
        }
        let with_log = supervisor.state(&unit.name).await.map_err(failed)?;
        Ok(ComponentState::Down(trouble(&with_log.unwrap_or(state))))
    }

    async fn renew(&self, plane: &Plane, keys: &Keys) -> Result<(), RuntimeError> {
        for role in Role::ALL {
            let name = unit_name(&plane.name, role);
            let Some(mut unit) = Unit::load(&self.home, &name).map_err(failed)? else {
                continue;
            };
            let directory = self.directory(&plane.name).join(role.to_string());
            let files = read_files(&directory).renewed(&role.to_string(), keys);
            write_files(&directory, &files)?;
            if let Some(revision) = files.revision_after_renewal(&unit.revision) {
                unit.revision = revision;
                (self.supervisor().await?.ensure(&unit).await).map_err(failed)?;
            }
        }
        Ok(())
    }

    async fn stored_data(&self, plane: &str) -> Result<Option<StoredData>, RuntimeError> {
        Ok(stored_data(&self.home, plane))
    }

    async fn stop(&self, plane: &str, role: Role) -> Result<bool, RuntimeError> {
        let supervisor = self.supervisor().await?;
        (supervisor.remove(&unit_name(plane, role)).await).map_err(failed)?;
        Ok(true)
    }

    async fn listen_in_place(
        &self,
        plane: &Plane,
    ) -> Result<tokio::net::TcpListener, RuntimeError> {
        let address = self.addresses(plane).await?.api_server;
        crate::shared_port::listen(address).map_err(|error| {
            failed(format!(
                "cannot listen on {address} in place of the API server: {error}"
            ))
        })
    }

    /// The waker has the API server's own port.
    async fn divert(&self, _: &Plane, _: Option<u16>) -> Result<(), RuntimeError> {
        Ok(())
    }

    fn api_servers(&self, plane: &str) -> Vec<SocketAddr> {
        let addresses = home::read_state(
            &self.directory(plane).join(ADDRESSES_FILE),
            ADDRESSES_VERSION,
        );
        Vec::from_iter(addresses.ok().flatten().map(|it: Addresses| it.api_server))
    }

    async fn remove(&self, plane: &str) -> Result<(), RuntimeError> {
        let directory = self.directory(plane);
        let has_unit =
            |role| matches!(Unit::load(&self.home, &unit_name(plane, role)), Ok(Some(_)));
        if !directory.exists() && !Role::ALL.into_iter().any(has_unit) {
            return Ok(());
        }
        for role in Role::ALL.into_iter().rev() {
            self.stop(plane, role).await?;
        }
        crate::forget_images(&self.home, plane).map_err(failed)?;
        crate::add_ons::remove(&self.home, plane)
            .await
            .map_err(failed)?;
        match std::fs::remove_dir_all(&directory) {
            Err(error) if error.kind() != ErrorKind::NotFound => {
                Err(failed(home::failed_to("delete", &directory)(error)))
            }
            _ => Ok(()),
        }
    }
}

#[cfg(test)]
mod released {
    use super::*;
    use crate::released::{assert_opens, home};

    #[test]
    fn addresses_open_whole() {
        let plane = home().path().join(PLANES).join("clusters-demo");
        assert_opens::<Addresses>(&plane.join(ADDRESSES_FILE), ADDRESSES_VERSION);
        assert_eq!(listeners(&home()).unwrap().len(), 8);
    }
}
