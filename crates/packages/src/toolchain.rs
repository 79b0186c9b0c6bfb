//! Decides where each program comes from.

use std::collections::HashMap;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use hostel_api::{node_model::own_arch, version::KubeVersion};
use parking_lot::Mutex;
use tokio::try_join;

use crate::cache::Cache;
use crate::channel::Channel;
use crate::image::Image;
use crate::pins::{self, CLIENT, NODE, SERVER};
use crate::progress::Progress;
use crate::{
    Error, NetworkPrograms, NodePrograms, ServerPrograms, debian, download, release, relocate,
};

const SHIM: &str = "containerd-shim-runc-v2";

/// No `Debug`: a mirror's URL may hold a password.
#[derive(Clone)]
pub struct Toolchain {
    pub(crate) cache: Cache,
    /// Without one, only the pinned versions can be had.
    pub(crate) kubernetes_mirror: Option<String>,
    /// From `HOSTEL_PROGRAMS`.
    user_dirs: Vec<PathBuf>,
    /// What the user's Kubernetes programs said their versions are.
    reported_versions: Arc<Mutex<HashMap<PathBuf, KubeVersion>>>,
    pub(crate) progress: Progress,
}

impl Toolchain {
    /// Follows `HOSTEL_CACHE`, `HOSTEL_PROGRAMS` and `HOSTEL_KUBERNETES_MIRROR`.
    pub fn from_env() -> Result<Self, Error> {
        let cache = crate::user_directory("HOSTEL_CACHE", "XDG_CACHE_HOME", ".cache");
        let mut toolchain = Self::new(cache.ok_or(Error::NoCache)?);
        let mirror = std::env::var(release::MIRROR)
            .ok()
            .filter(|it| !it.is_empty());
        toolchain.kubernetes_mirror = mirror.or(Some(release::OFFICIAL.to_owned()));
        toolchain.user_dirs = directories_in("HOSTEL_PROGRAMS");
        match toolchain
            .user_dirs
            .iter()
            .find(|directory| !directory.is_absolute() || !directory.is_dir())
        {
            Some(wrong) => Err(Error::Settings {
                origin: "HOSTEL_PROGRAMS".to_owned(),
                reason: format!(
                    "{} is not the absolute path of a directory",
                    wrong.display()
                ),
            }),
            None => Ok(toolchain),
        }
    }

    pub fn new(cache: impl Into<PathBuf>) -> Self {
        let cache = cache.into();
        Self {
            cache: Cache {
                root: std::path::absolute(&cache).unwrap_or(cache),
            },
            kubernetes_mirror: None,
            user_dirs: Vec::new(),
            reported_versions: Arc::default(),
            progress: Progress::default(),
        }
    }

    /// Shows downloads on standard error, not in the log.
    pub fn with_progress(mut self, shown: bool) -> Self {
        self.progress = if shown {
            Progress::on_stderr()
        } else {
            Progress::default()
        };
        self
    }

    /// Looks for the user's programs in `directories` too, after those that it has.
    pub fn also_in(mut self, directories: Vec<PathBuf>) -> Self {
        self.user_dirs.extend(directories);
        self
    }

    /// Where the user's own programs are.
    pub fn program_dirs(&self) -> &[PathBuf] {
        &self.user_dirs
    }

    pub fn cache(&self) -> &Path {
        &self.cache.root
    }

    /// Fails for a version whose control plane cannot be had. At most, it asks the mirror for a checksum.
    pub async fn check_version(&self, version: KubeVersion) -> Result<(), Error> {
        const PROGRAM: &str = "kube-apiserver";
        if pins::has(SERVER, version)
            || self.downloaded(PROGRAM, version, own_arch()).is_some()
            || self.users(PROGRAM, version).await.is_some()
        {
            return Ok(());
        }
        self.published_checksum(PROGRAM, version, own_arch())
            .await
            .map(drop)
    }

    pub async fn server_programs(&self, version: KubeVersion) -> Result<ServerPrograms, Error> {
        let server = |name| self.kubernetes(SERVER, name, version);
        let (kube_apiserver, etcd) =
            try_join!(server("kube-apiserver"), self.pinned("etcd", "bin", "etcd"))?;
        Ok(ServerPrograms {
            etcd,
            kube_apiserver,
            kube_controller_manager: server("kube-controller-manager").await?,
            kube_scheduler: server("kube-scheduler").await?,
        })
    }

    pub async fn kubectl(&self, version: KubeVersion) -> Result<PathBuf, Error> {
        self.kubernetes(CLIENT, "kubectl", version).await
    }

    /// For the test that keeps the chart equal to `hostel install`.
    pub async fn helm(&self) -> Result<PathBuf, Error> {
        self.pinned("kubernetes-helm", "bin", "helm").await
    }

    pub async fn node_programs(&self, version: KubeVersion) -> Result<NodePrograms, Error> {
        // Boxed because the joined futures are too large for every caller's stack frame.
        Box::pin(self.gather_node_programs(version)).await
    }

    async fn gather_node_programs(&self, version: KubeVersion) -> Result<NodePrograms, Error> {
        let (kubelet, runc, host_local, containerd, network, images) = try_join!(
            self.kubernetes(NODE, "kubelet", version),
            self.runc(None),
            self.pinned("cni-plugins", "lib/cni", "host-local"),
            self.distributed("containerd", "containerd"),
            self.network_programs(),
            self.images(),
        )?;
        let mut programs = NodePrograms {
            kubelet,
            kube_proxy: self.kubernetes(NODE, "kube-proxy", version).await?,
            containerd: containerd.0,
            ctr: self.distributed("containerd", "ctr").await?.0,
            shim: self.distributed("containerd", SHIM).await?.0,
            runc,
            cni_dir: host_local.parent().unwrap_or(&host_local).to_owned(),
            nft: network.nft,
            library_dirs: network.library_dirs,
            images,
            roots: Vec::new(),
        };
        programs.roots = programs.find_roots(self.cache.entries());
        Ok(programs)
    }

    pub async fn network_programs(&self) -> Result<NetworkPrograms, Error> {
        let (nft, library_dirs) = self.distributed("nftables", "nft").await?;
        Ok(NetworkPrograms { nft, library_dirs })
    }

    /// On Debian and Ubuntu, a private root directory with the package and the dependencies that the system lacks.
    pub async fn debian_package(&self, name: &str) -> Result<PathBuf, Error> {
        debian::unpacked(&self.cache, name, &self.progress).await
    }

    /// conda-forge's runc needs a newer libseccomp than most systems have. It looks for it in
    /// `libraries`, or else in the cache.
    pub(crate) async fn runc(&self, libraries: Option<PathBuf>) -> Result<PathBuf, Error> {
        if let Some(program) = executables(&self.user_dirs, "runc").first() {
            return Ok(program.clone());
        }
        let (runc, libseccomp) = try_join!(
            self.conda_package("runc", None),
            self.conda_package("libseccomp", None)
        )?;
        relocate::with_libraries(
            &self.cache,
            "runc",
            program_in(runc, &["bin"], "runc")?,
            libraries.unwrap_or_else(|| libseccomp.join("lib")),
        )
        .await
    }

    async fn images(&self) -> Result<Vec<PathBuf>, Error> {
        let ((busybox, _), coredns) = try_join!(
            self.distributed("busybox-static", "busybox"),
            self.pinned("coredns", "bin", "coredns")
        )?;
        Ok(vec![
            Image::Pause.archive(&self.cache, &busybox, None).await?,
            Image::Busybox.archive(&self.cache, &busybox, None).await?,
            Image::CoreDns.archive(&self.cache, &coredns, None).await?,
        ])
    }

    /// The user's program counts only if it is of this version: a cluster must run what it says it runs.
    async fn users(&self, name: &str, version: KubeVersion) -> Option<PathBuf> {
        for program in executables(&self.user_dirs, name) {
            if self.version_of(&program).await == Some(version) {
                return Some(program);
            }
        }
        None
    }

    async fn kubernetes(
        &self,
        package: &'static str,
        name: &str,
        version: KubeVersion,
    ) -> Result<PathBuf, Error> {
        if let Some(program) = self.users(name, version).await {
            return Ok(program);
        }
        if !pins::has(package, version) {
            return Box::pin(self.released(name, version, own_arch())).await;
        }
        program_in(
            self.conda_package(package, Some(version)).await?,
            &["bin"],
            name,
        )
    }

    async fn pinned(
        &self,
        package: &'static str,
        directory: &str,
        name: &str,
    ) -> Result<PathBuf, Error> {
        match executables(&self.user_dirs, name).first() {
            Some(program) => Ok(program.clone()),
            None => program_in(self.conda_package(package, None).await?, &[directory], name),
        }
    }

    /// A program of the user's or of this machine's.
    pub(crate) fn installed(&self, package: &str, name: &str) -> Result<PathBuf, Error> {
        let on_path = directories_in("PATH")
            .into_iter()
            .filter(|directory| directory.is_absolute());
        let usual = ["/usr/sbin", "/usr/bin", "/sbin"].map(PathBuf::from);
        let directories =
            Vec::from_iter(self.user_dirs.iter().cloned().chain(on_path).chain(usual));
        executables(&directories, name)
            .into_iter()
            .next()
            .ok_or_else(|| Error::NotInstalled {
                program: name.to_owned(),
                package: package.to_owned(),
            })
    }

    /// A program that conda-forge lacks, and the directories of the libraries that came with it.
    pub(crate) async fn distributed(
        &self,
        package: &str,
        name: &str,
    ) -> Result<(PathBuf, Vec<PathBuf>), Error> {
        if let Ok(program) = self.installed(package, name) {
            return Ok((program, Vec::new()));
        }
        if !debian::is_this_system() {
            let package = package.trim_end_matches("-static").to_owned();
            return Err(Error::NotInstalled {
                program: name.to_owned(),
                package,
            });
        }
        let root = self.debian_package(package).await?;
        let libraries = debian::library_dirs(&root);
        Ok((
            program_in(root, &["usr/bin", "usr/sbin", "bin", "sbin"], name)?,
            libraries,
        ))
    }

    async fn conda_package(
        &self,
        package: &'static str,
        version: Option<KubeVersion>,
    ) -> Result<PathBuf, Error> {
        let pin = pins::find(package, version)?;
        Box::pin(download::package(
            &self.cache,
            pin,
            Channel::from_env,
            &self.progress,
        ))
        .await
    }

    async fn version_of(&self, program: &Path) -> Option<KubeVersion> {
        if let Some(known) = self.reported_versions.lock().get(program) {
            return Some(*known);
        }
        let arguments: &[&str] = if program.ends_with("kubectl") {
            &["version", "--client"]
        } else {
            &["--version"]
        };
        let asked = tokio::process::Command::new(program)
            .args(arguments)
            .kill_on_drop(true)
            .output();
        let output = tokio::time::timeout(Duration::from_secs(30), asked)
            .await
            .ok()?
            .ok()?;
        let text = String::from_utf8_lossy(&output.stdout);
        let version = text
            .split_whitespace()
            .find_map(|word| word.split(['-', '+']).next()?.parse().ok())?;
        self.reported_versions
            .lock()
            .insert(program.to_owned(), version);
        Some(version)
    }
}

fn directories_in(variable: &str) -> Vec<PathBuf> {
    let list = std::env::var_os(variable).unwrap_or_default();
    std::env::split_paths(&list)
        .filter(|directory| *directory != Path::new(""))
        .collect()
}

fn executables(directories: &[PathBuf], name: &str) -> Vec<PathBuf> {
    let is_executable = |path: &PathBuf| {
        path.metadata()
            .is_ok_and(|found| found.is_file() && found.permissions().mode() & 0o111 != 0)
    };
    directories
        .iter()
        .map(|directory| directory.join(name))
        .filter(is_executable)
        .collect()
}

fn program_in(directory: PathBuf, subdirectories: &[&str], name: &str) -> Result<PathBuf, Error> {
    let candidates: Vec<PathBuf> = subdirectories
        .iter()
        .map(|sub| directory.join(sub))
        .collect();
    let found = executables(&candidates, name).into_iter().next();
    found.ok_or_else(|| Error::Incomplete {
        program: name.to_owned(),
        directory,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn the_users_programs_serve_the_version_that_they_report_and_no_other() {
        let directory = tempfile::tempdir().unwrap();
        let mut toolchain = Toolchain::new(directory.path().join("cache"));
        for minor in [98, 99] {
            let programs = directory.path().join(minor.to_string());
            std::fs::create_dir(&programs).unwrap();
            // Written by a child: a file that this process had open for writing could be busy when it is run.
            let script = format!(
                "for p in etcd kube-apiserver kube-controller-manager kube-scheduler; do printf '#!/bin/sh\\necho Kubernetes v1.{minor}.0+own\\n' >$p; chmod +x $p; done"
            );
            assert!(
                std::process::Command::new("sh")
                    .args(["-c", &script])
                    .current_dir(&programs)
                    .status()
                    .unwrap()
                    .success()
            );
            toolchain.user_dirs.push(programs);
        }

        let found = toolchain
            .server_programs(KubeVersion::new(1, 99, 0))
            .await
            .unwrap();
        assert_eq!(
            found.kube_scheduler,
            directory.path().join("99/kube-scheduler")
        );
        assert_eq!(found.etcd, directory.path().join("98/etcd"));
        let error = toolchain
            .server_programs(KubeVersion::new(1, 97, 0))
            .await
            .unwrap_err();
        assert!(error.to_string().contains("HOSTEL_PROGRAMS"), "{error}");
        assert!(!toolchain.cache().exists());
    }
}
