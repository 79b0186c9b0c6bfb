//! The sets of programs that hostel's parts run, as absolute paths.

use std::path::{Path, PathBuf};
use std::process::Command;

use hostel_api::{node_model::own_arch, version::KubeVersion};
use serde::{Deserialize, Serialize};

use crate::{pins, release};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ServerPrograms {
    pub etcd: PathBuf,
    pub kube_apiserver: PathBuf,
    pub kube_controller_manager: PathBuf,
    pub kube_scheduler: PathBuf,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct NodePrograms {
    pub kubelet: PathBuf,
    pub kube_proxy: PathBuf,
    pub containerd: PathBuf,
    pub ctr: PathBuf,
    /// `containerd-shim-runc-v2`.
    pub shim: PathBuf,
    pub runc: PathBuf,
    pub cni_dir: PathBuf,
    pub nft: PathBuf,
    /// For nft's `LD_LIBRARY_PATH`.
    pub library_dirs: Vec<PathBuf>,
    /// OCI archives to import.
    pub images: Vec<PathBuf>,
    /// What must be visible at the same paths, beside the system's `/usr`, `/bin`, `/sbin` and `/lib*`.
    pub roots: Vec<PathBuf>,
}

impl NodePrograms {
    /// For the front of `PATH`: containerd looks for the shim, and the shim for runc.
    pub fn search_dirs(&self) -> Vec<PathBuf> {
        // runc is first because the directory of a distribution's shim may hold another.
        [&self.runc, &self.shim]
            .iter()
            .filter_map(|program| program.parent())
            .map(Path::to_owned)
            .collect()
    }

    /// Tells two bundles apart, whose directories are named after their contents.
    pub fn digest(&self) -> String {
        let names = self
            .roots
            .iter()
            .map(|it| it.as_os_str().as_encoded_bytes());
        hostel_api::names::digest(&Vec::from_iter(names).concat(), 12)
    }

    /// The kubelet of `version`, if the cache that these programs came from has it by now.
    pub fn cached_kubelet(&self, version: KubeVersion) -> Option<PathBuf> {
        let in_cache = match pins::find(pins::NODE, Some(version)) {
            Ok(pin) => pin.entry_name() + "/bin/kubelet",
            Err(_) => release::entry_name("kubelet", version, own_arch()) + "/kubelet",
        };
        Some(self.roots.first()?.join(in_cache)).filter(|path| path.is_file())
    }

    /// The cache is named whole, so that the programs of a later version appear in a node that is running.
    pub(crate) fn find_roots(&self, cache: PathBuf) -> Vec<PathBuf> {
        let programs = [
            &self.kubelet,
            &self.kube_proxy,
            &self.containerd,
            &self.ctr,
            &self.shim,
            &self.runc,
            &self.nft,
        ];
        let link_targets = programs
            .iter()
            .filter_map(|program| program.canonicalize().ok());
        let files = programs.iter().copied().cloned().chain(link_targets);
        let directories = files
            .filter_map(|file| Some(file.parent()?.to_owned()))
            .chain([self.cni_dir.clone()]);
        let mut roots = vec![cache];
        for directory in directories {
            let is_system = ["/usr", "/bin", "/sbin", "/lib"]
                .iter()
                .any(|system| directory.starts_with(system));
            if !is_system && !roots.iter().any(|root| directory.starts_with(root)) {
                roots.push(directory);
            }
        }
        roots
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct NetworkPrograms {
    pub nft: PathBuf,
    pub library_dirs: Vec<PathBuf>,
}

impl NetworkPrograms {
    /// `nft`, able to find its libraries.
    pub fn nft_command(&self) -> Command {
        let mut command = Command::new(&self.nft);
        if let Ok(libraries) = std::env::join_paths(&self.library_dirs) {
            command.env("LD_LIBRARY_PATH", libraries);
        }
        command
    }
}
