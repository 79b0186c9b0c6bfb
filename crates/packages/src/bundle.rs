//! Every file that a node runs, laid out for a machine that has no other source of programs.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use hostel_api::node_spec::V1;
use hostel_api::platform::ForeignPrograms;
use hostel_api::version::KubeVersion;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::error::failed_to;
use crate::image::shared_libraries;
use crate::{Error, NodePrograms, Toolchain};

/// On a node, it holds one directory for each set of files, named after their contents. So an
/// update fetches only what differs, and replaces nothing that is running.
pub const BUNDLE_DIR: &str = "/opt/hostel/programs";

/// It stays readable when an upgrade has replaced the file.
const THIS_PROGRAM: &str = "/proc/self/exe";
pub(crate) const AGENT: &str = "hostel-node";
pub const CNI_PLUGINS: [&str; 3] = ["host-local", "loopback", "ptp"];
/// The C library must be the one that matches the node's loader.
const NODES_OWN_LIBRARIES: [&str; 7] = [
    "ld-linux",
    "libc.",
    "libdl.",
    "libm.",
    "libpthread.",
    "libresolv.",
    "librt.",
];

#[derive(Debug, PartialEq, Eq)]
pub struct Bundle {
    pub installed: Installed,
    pub files: Vec<BundleFile>,
}

/// Where a node finds its programs. `programs.roots` lists all of their directories.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Installed {
    pub version: V1,
    pub agent: PathBuf,
    pub programs: NodePrograms,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BundleFile {
    /// On the node.
    pub path: PathBuf,
    /// On this machine.
    pub source: PathBuf,
    pub sha256: String,
}

/// In hex digits. It blocks.
pub fn sha256_of(path: &Path) -> io::Result<String> {
    let (mut file, mut hasher) = (File::open(path)?, Sha256::new());
    let mut buffer = vec![0; 1 << 18];
    loop {
        match file.read(&mut buffer)? {
            0 => return Ok(hex::encode(hasher.finalize())),
            length => hasher.update(&buffer[..length]),
        }
    }
}

impl Toolchain {
    /// The programs of a node, with `hostel-node` as its agent.
    pub async fn bundle(
        &self,
        version: KubeVersion,
        foreign: Option<&ForeignPrograms>,
    ) -> Result<Bundle, Error> {
        let mut layout = Layout::default();
        let (here, runc, for_nft, agent);
        if let Some(foreign) = foreign {
            here = self.foreign_node_programs(version, foreign).await?;
            runc = here.runc.clone();
            let lib = foreign.folder.join("lib");
            let listed = lib.read_dir().map_err(failed_to("read", &lib))?;
            for_nft = named(listed.flatten().map(|it| it.path()));
            agent = foreign.folder.join(AGENT);
        } else {
            here = self.node_programs(version).await?;
            let for_runc = libraries(&here.runc, &[])?;
            let runc_libraries = layout.add("runc-libraries", "lib", for_runc).await?;
            runc = self.runc(Some(runc_libraries)).await?;
            for_nft = libraries(&here.nft, &here.library_dirs)?;
            agent = agent_program();
        }
        let library_dir = layout.add("libraries", "lib", for_nft).await?;

        let runtime = [&here.containerd, &here.ctr, &here.shim, &here.nft, &runc];
        let runtime = layout.add("runtime", "bin", named(runtime)).await?;
        let kubernetes = named([&here.kubelet, &here.kube_proxy]);
        let kubernetes = layout.add("kubernetes", "bin", kubernetes).await?;
        let plugins = named(CNI_PLUGINS.map(|name| here.cni_dir.join(name)));
        let cni_dir = layout.add("cni", "bin", plugins).await?;
        let agent = [("hostel".into(), agent)].into();
        let agent = layout.add("agent", "bin", agent).await?.join("hostel");
        let mut images = Vec::new();
        for archive in here.images {
            let name = PathBuf::from("image.tar");
            let directory = layout.add("image", "share", [(name.clone(), archive)].into());
            images.push(directory.await?.join(name));
        }

        let moved = |to: &Path, program: &Path| to.join(program.file_name().unwrap_or_default());
        let programs = NodePrograms {
            kubelet: moved(&kubernetes, &here.kubelet),
            kube_proxy: moved(&kubernetes, &here.kube_proxy),
            containerd: moved(&runtime, &here.containerd),
            ctr: moved(&runtime, &here.ctr),
            shim: moved(&runtime, &here.shim),
            runc: moved(&runtime, &runc),
            nft: moved(&runtime, &here.nft),
            cni_dir,
            library_dirs: vec![library_dir],
            images,
            roots: layout.roots,
        };
        Ok(Bundle {
            installed: Installed {
                version: V1,
                agent,
                programs,
            },
            files: layout.files,
        })
    }
}

/// Files of this machine, by the names that they get on the node.
type Sources = BTreeMap<PathBuf, PathBuf>;

fn named(paths: impl IntoIterator<Item = impl AsRef<Path>>) -> Sources {
    let pair = |path: &Path| Some((path.file_name()?.into(), path.to_owned()));
    paths
        .into_iter()
        .filter_map(|path| pair(path.as_ref()))
        .collect()
}

fn libraries(program: &Path, search: &[PathBuf]) -> Result<Sources, Error> {
    let mut found =
        named(shared_libraries(program, search).map_err(failed_to("inspect", program))?);
    found.retain(|name, _| {
        let name = name.to_string_lossy();
        !NODES_OWN_LIBRARIES.iter().any(|own| name.starts_with(own))
    });
    Ok(found)
}

#[derive(Default)]
struct Layout {
    roots: Vec<PathBuf>,
    files: Vec<BundleFile>,
}

impl Layout {
    /// Returns the directory of the files. SELinux lets systemd start only what is in a `bin`.
    async fn add(&mut self, set: &str, inner: &str, sources: Sources) -> Result<PathBuf, Error> {
        let mut files = Vec::new();
        let mut whole = Sha256::new();
        for (path, source) in sources {
            let read = source.clone();
            let hashed = tokio::task::spawn_blocking(move || sha256_of(&read)).await;
            let sha256 = (hashed.unwrap_or_else(|cause| Err(cause.into())))
                .map_err(failed_to("read", &source))?;
            whole.update(format!("{} {sha256}\n", path.display()));
            files.push(BundleFile {
                path,
                source,
                sha256,
            });
        }
        let root =
            Path::new(BUNDLE_DIR).join(format!("{set}-{:.12}", hex::encode(whole.finalize())));
        let directory = root.join(inner);
        self.roots.push(root);
        self.files.extend(files.into_iter().map(|file| BundleFile {
            path: directory.join(file.path),
            ..file
        }));
        Ok(directory)
    }
}

/// `hostel-node` from beside this program. Someone who has copied `hostel` alone gives nodes that, which is larger.
fn agent_program() -> PathBuf {
    let beside = std::env::current_exe().map(|this| this.with_file_name(AGENT));
    beside
        .ok()
        .filter(|path| path.is_file())
        .unwrap_or(THIS_PROGRAM.into())
}
