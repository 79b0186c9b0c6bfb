//! A machine made of namespaces, or by QEMU: its disk in the home, its place on the bridge, its life.
//!
//! The supervisor runs [`Sandbox::run`], which stays on the host and plays the hardware. Its child
//! runs [`Sandbox::init`], which is process 1 of the node.

pub(crate) mod cgroups;
mod disk;
mod init;
mod mounts;
mod power;
mod vm;

use std::{
    collections::BTreeMap,
    fs,
    net::Ipv4Addr,
    path::{Path, PathBuf},
};

use hostel_api::node_pool::LocalVm;
use hostel_linux::{Attempt, Error, boot, netlink::Netlink};
use hostel_packages::Toolchain;
use serde::{Deserialize, Serialize};

pub(crate) use self::cgroups::check as check_cgroups;
use crate::{
    add_ons,
    home::{self, Home},
    network::Network,
    node_error::NodeError,
    supervisor::{Restart, Unit},
};

const STATE_VERSION: u32 = 1;
const PROGRAM_DIRS: &str = "program-dirs.json";
const TOOLCHAIN_SETTINGS: [&str; 8] = [
    "HOSTEL_DEBIAN_MIRROR",
    "HOSTEL_KUBERNETES_MIRROR",
    "HOSTEL_VM_ACCELERATOR",
    "HOSTEL_PROGRAMS",
    "HOSTEL_CONDA_CHANNEL",
    "CONDARC",
    "CONDA_CHANNEL_ALIAS",
    "CONDA_SSL_VERIFY",
];

/// What a sandbox runs, and what it may see of the host.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Spec {
    pub hostname: String,
    /// The arguments of the hostel command that it runs.
    pub command: Vec<String>,
    pub environment: BTreeMap<String, String>,
    /// Host paths to show at the same place, besides `/usr` and the node's programs.
    pub read_only: Vec<PathBuf>,
    /// The host directory of archives to import.
    pub images: Option<PathBuf>,
    /// Makes it a virtual machine, which runs what its disk and its user data say, and sees only `images` and the cluster's volumes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub vm: Option<LocalVm>,
}

#[derive(Serialize, Deserialize)]
struct State {
    address: Ipv4Addr,
    spec: Spec,
}

#[derive(Default, Serialize, Deserialize)]
struct ProgramDirs {
    directories: Vec<PathBuf>,
}

/// A handle on a sandbox, which need not exist.
#[derive(Clone)]
pub struct Sandbox {
    home: Home,
    name: String,
}

impl Sandbox {
    /// `name` is made of lower-case letters, digits, dashes and dots.
    pub fn named(home: &Home, name: &str) -> Self {
        Self {
            home: home.clone(),
            name: name.to_owned(),
        }
    }

    pub(crate) fn all(home: &Home) -> Result<Vec<Self>, NodeError> {
        let parent = home.path().join("nodes");
        let entries = Error::unless_missing(fs::read_dir(&parent).on("list", &parent))?;
        let directories = entries
            .into_iter()
            .flatten()
            .flatten()
            .filter(|entry| entry.path().is_dir());
        Ok(directories
            .map(|entry| Self::named(home, &entry.file_name().to_string_lossy()))
            .collect())
    }

    pub(crate) fn addresses(home: &Home) -> Result<Vec<Ipv4Addr>, NodeError> {
        Ok(Self::all(home)?
            .iter()
            .filter_map(|it| it.address().ok().flatten())
            .collect())
    }

    /// The volumes of the cluster whose images it sees, if any.
    fn volumes(&self, spec: &Spec) -> Result<Option<PathBuf>, Error> {
        let Some(plane) = spec.images.as_ref().and_then(|it| it.file_name()) else {
            return Ok(None);
        };
        let directory = add_ons::volumes(&self.home, &plane.to_string_lossy());
        fs::create_dir_all(&directory).on("make", &directory)?;
        Ok(Some(directory))
    }

    /// Gives the sandbox a disk and an address unless it has them, and returns the address.
    pub async fn create(&self, spec: Spec) -> Result<Ipv4Addr, NodeError> {
        let _lock = self.home.lock("addresses").await?;
        if let Some(address) = self.address()? {
            return Ok(address);
        }
        let network = Network::load(&self.home)?.ok_or(NodeError::NoNetwork)?;
        let used = [
            Self::addresses(&self.home)?,
            add_ons::Addresses::taken(&self.home)?,
        ]
        .concat();
        let address = network.free_address(&self.name, &used)?;
        match spec.vm {
            Some(_) => self.order_disk()?,
            None => disk::format(&self.root(), &spec.hostname, address)?,
        }
        home::write_state(&self.state_path(), STATE_VERSION, &State { address, spec })?;
        Ok(address)
    }

    /// How to run the sandbox with the hostel binary at `hostel`. It looks for the node's programs
    /// itself, at each boot, since an update in place may have changed their version.
    pub fn unit(&self, hostel: &Path, toolchain: &Toolchain) -> Unit {
        let mut unit = Unit::new(self.unit_name(), hostel);
        unit.args = self.arguments("sandbox");
        unit.env.insert(
            "HOSTEL_CACHE".to_owned(),
            toolchain.cache().to_string_lossy().into_owned(),
        );
        unit.env.extend(
            TOOLCHAIN_SETTINGS
                .iter()
                .filter_map(|name| Some(((*name).to_owned(), std::env::var(name).ok()?))),
        );
        unit.restart = Restart::OnExitCode(boot::REBOOT.into());
        // Before the API servers, which would wait for the nodes' watches to end.
        unit.stop_order = -10;
        if self.state().is_ok_and(|state| state.spec.vm.is_some()) {
            unit.stop_timeout_seconds += vm::SHUTDOWN_TIME.as_secs();
        }
        unit
    }

    /// A unit keeps the environment that it was made with. This lets the node's next boot find
    /// programs in the directories that the operator has been given since, and has checked.
    pub(crate) fn share_program_dirs(&self, toolchain: &Toolchain) -> Result<(), NodeError> {
        let mut shared = self.program_dirs()?;
        let known = shared.directories.len();
        for directory in toolchain.program_dirs() {
            if !shared.directories.contains(directory) {
                shared.directories.push(directory.clone());
            }
        }
        if shared.directories.len() > known {
            home::write_state(&self.directory().join(PROGRAM_DIRS), STATE_VERSION, &shared)?;
        }
        Ok(())
    }

    fn program_dirs(&self) -> Result<ProgramDirs, NodeError> {
        let shared = home::read_state(&self.directory().join(PROGRAM_DIRS), STATE_VERSION)?;
        Ok(shared.unwrap_or_default())
    }

    pub fn unit_name(&self) -> String {
        format!("node.{}", self.name)
    }

    /// The host directory that is the node's `/`.
    pub fn root(&self) -> PathBuf {
        self.directory().join("root")
    }

    pub(crate) fn directory(&self) -> PathBuf {
        self.home.path().join("nodes").join(&self.name)
    }

    /// The host directory that the node sees as [`boot::DRIVE`].
    pub fn drive(&self) -> PathBuf {
        self.directory().join("drive")
    }

    /// Where a path of the node is on the host. It is for reading: the node controls every link on
    /// the way, so a write could land anywhere.
    pub(crate) fn on_disk(&self, path: &str) -> PathBuf {
        self.root().join(path.trim_start_matches('/'))
    }

    pub(crate) fn address(&self) -> Result<Option<Ipv4Addr>, NodeError> {
        let state: Option<State> = home::read_state(&self.state_path(), STATE_VERSION)?;
        Ok(state.map(|state| state.address))
    }

    /// Ends the node's processes, and removes its control groups and its link. Its mounts and
    /// namespaces go with its last process.
    pub(crate) async fn power_off(&self) -> Result<(), NodeError> {
        let groups = cgroups::remove(&self.cgroup_record()).await;
        if let Some(address) = self.address()? {
            Netlink::open()?
                .delete_link(&self.link_name(address))
                .await?;
        }
        groups
    }

    fn state(&self) -> Result<State, NodeError> {
        home::read_state(&self.state_path(), STATE_VERSION)?
            .ok_or_else(|| NodeError::NoSuchNode(self.directory()))
    }

    fn state_path(&self) -> PathBuf {
        self.directory().join("sandbox.json")
    }

    fn cgroup_record(&self) -> PathBuf {
        self.directory().join("cgroups.json")
    }

    /// At most 15 characters, which is all that a link's name may have.
    fn link_name(&self, address: Ipv4Addr) -> String {
        let [.., host] = address.octets();
        format!("hn{}-{host}", self.home.id())
    }

    fn arguments(&self, stage: &str) -> Vec<String> {
        [
            "node",
            stage,
            &self.home.path().to_string_lossy(),
            &self.name,
        ]
        .map(str::to_owned)
        .into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_node_keeps_every_directory_of_programs_that_an_operator_has_had() {
        let scratch = tempfile::tempdir().unwrap();
        let sandbox = Sandbox::named(&Home::at(scratch.path()).unwrap(), "node");
        fs::create_dir_all(sandbox.directory()).unwrap();
        for directories in [&["/a"][..], &[], &["/b", "/a"]] {
            let directories = directories.iter().map(PathBuf::from).collect();
            let toolchain = Toolchain::new("/cache").also_in(directories);
            sandbox.share_program_dirs(&toolchain).unwrap();
        }
        let shared = sandbox.program_dirs().unwrap().directories;
        assert_eq!(shared, ["/a", "/b"].map(PathBuf::from));
    }
}

#[cfg(test)]
mod released {
    use super::*;
    use crate::released::{assert_opens, home};

    #[test]
    fn a_sandbox_opens_whole() {
        let [sandbox] = &Sandbox::all(&home()).unwrap()[..] else {
            panic!("expected one sandbox")
        };
        assert_opens::<State>(&sandbox.state_path(), STATE_VERSION);
        let programs = fs::read_to_string(sandbox.drive().join(boot::PROGRAMS)).unwrap();
        hostel_testkit::released::opens_whole::<hostel_packages::NodePrograms>(&programs);
    }
}
