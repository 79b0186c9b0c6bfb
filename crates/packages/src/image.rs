//! Assembles the few images that hostel needs from programs on this machine, so that no registry is needed.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::process::Command;

use hostel_api::node_model::own_arch;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tar::{Builder, EntryType, Header};

use crate::cache::{Cache, Entry};
use crate::error::{Error, failed_to};

pub const PAUSE_IMAGE: &str = "hostel.local/pause:1";
pub const BUSYBOX_IMAGE: &str = "hostel.local/busybox:1";
pub const COREDNS_IMAGE: &str = "hostel.local/coredns:1";
const HOSTEL_REPOSITORY: &str = "hostel.local/hostel";

/// Raise this when the same program would give a different image.
const RECIPE_VERSION: u32 = 1;
const ARCHIVE: &str = "image.tar";
const MANIFEST_TYPE: &str = "application/vnd.oci.image.manifest.v1+json";

#[derive(Clone, Copy, Debug)]
pub(crate) enum Image {
    Pause,
    Busybox,
    CoreDns,
    Hostel,
    /// Any program, on the PATH under its own name.
    Program,
}

/// The image around a hostel binary. It is as large as the binary, so it is written only on demand.
#[derive(Clone, Debug)]
pub struct HostelImage {
    program: PathBuf,
    name: String,
}

impl HostelImage {
    pub fn of(program: &Path) -> Result<Self, Error> {
        // Not its path: a hard link, or /proc/self/exe, is the same build.
        let tag = hex::encode(Sha256::digest(edition(program)?));
        Ok(Self {
            program: program.to_owned(),
            name: format!("{HOSTEL_REPOSITORY}:{tag:.12}"),
        })
    }

    /// Differs from one build to the next, so that pods follow an upgrade.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Writes the OCI archive. It blocks.
    pub fn write(&self, archive: &Path) -> Result<(), Error> {
        Image::Hostel.assemble(&self.name, &self.program, archive, None)
    }
}

/// Writes the OCI archive of an image `name` that has `program` on its PATH. It blocks.
pub fn write_program_image(name: &str, program: &Path, archive: &Path) -> Result<(), Error> {
    Image::Program.assemble(name, program, archive, None)
}

/// What changes when `program` is replaced.
fn edition(program: &Path) -> Result<String, Error> {
    let found = program.metadata().map_err(failed_to("read", program))?;
    Ok(format!(
        "{RECIPE_VERSION} {} {}",
        found.len(),
        found.mtime()
    ))
}

/// For a program that this machine cannot run. It must be static.
#[derive(Clone)]
pub(crate) struct Foreign {
    pub arch: &'static str,
    /// This machine's BusyBox, which lists the applets in its place.
    pub busybox: PathBuf,
}

/// What is at a path of the image.
enum Item {
    Directory(u32),
    Program(PathBuf),
    Text(&'static str),
    Link(&'static str),
}

impl Image {
    /// The OCI archive of this image around `program`.
    pub async fn archive(
        self,
        cache: &Cache,
        program: &Path,
        foreign: Option<Foreign>,
    ) -> Result<PathBuf, Error> {
        let inputs = format!("{program:?} {}", edition(program)?);
        let name =
            format!("image-{self:?}-{:.8}", hex::encode(Sha256::digest(inputs))).to_lowercase();
        let program = program.to_owned();
        let directory = match cache.entry(&name).await? {
            Entry::Ready(directory) => directory,
            Entry::Missing(claim) => {
                let build = move |directory: &Path| {
                    self.assemble(
                        self.name_and_config().0,
                        &program,
                        &directory.join(ARCHIVE),
                        foreign,
                    )
                };
                claim.fill(build).await?
            }
        };
        Ok(directory.join(ARCHIVE))
    }

    fn assemble(
        self,
        name: &str,
        program: &Path,
        archive: &Path,
        foreign: Option<Foreign>,
    ) -> Result<(), Error> {
        let (arch, busybox) = foreign
            .as_ref()
            .map_or((own_arch(), program), |it| (it.arch, &it.busybox));
        let items = self
            .contents(program, busybox)
            .map_err(failed_to("inspect", program))?;
        File::create(archive)
            .and_then(|file| self.write(name, arch, &layer(&items)?, file))
            .map_err(failed_to("write", archive))
    }

    fn name_and_config(self) -> (&'static str, Value) {
        let path = ["PATH=/usr/local/bin:/usr/bin:/bin"];
        match self {
            Self::Pause => {
                let idle = "trap 'exit 0' TERM INT; while :; do sleep 2147483647 & wait; done";
                (
                    PAUSE_IMAGE,
                    json!({"Entrypoint": ["/bin/sh", "-c", idle], "Env": path, "User": "65535:65535"}),
                )
            }
            Self::Busybox => (BUSYBOX_IMAGE, json!({"Cmd": ["/bin/sh"], "Env": path})),
            Self::Program => ("", json!({"Env": path})),
            Self::CoreDns => (
                COREDNS_IMAGE,
                json!({"Entrypoint": ["/coredns"], "Env": path}),
            ),
            Self::Hostel => (
                HOSTEL_REPOSITORY,
                json!({"Entrypoint": ["/usr/local/bin/hostel"], "Env": path, "User": "65532:65532"}),
            ),
        }
    }

    fn contents(self, program: &Path, busybox: &Path) -> io::Result<BTreeMap<PathBuf, Item>> {
        let mut items = BTreeMap::from([
            ("tmp".into(), Item::Directory(0o1777)),
            (
                "etc/passwd".into(),
                Item::Text("root:x:0:0::/:/bin/sh\nnobody:x:65534:65534::/:/bin/false\n"),
            ),
            (
                "etc/group".into(),
                Item::Text("root:x:0:\nnogroup:x:65534:\n"),
            ),
        ]);
        let on_path = format!(
            "usr/local/bin/{}",
            program.file_name().unwrap_or_default().display()
        );
        let installed_as = match self {
            Self::Program => &on_path,
            Self::CoreDns => "coredns",
            Self::Hostel => "usr/local/bin/hostel",
            Self::Pause | Self::Busybox => {
                let applets = Command::new(busybox).arg("--list").output()?.stdout;
                let applets = String::from_utf8_lossy(&applets);
                if !applets.lines().any(|applet| applet == "sh") {
                    return Err(io::Error::other("it is not a BusyBox with a shell"));
                }
                items.extend(
                    applets
                        .lines()
                        .map(|applet| (Path::new("bin").join(applet), Item::Link("busybox"))),
                );
                "bin/busybox"
            }
        };
        items.insert(installed_as.into(), Item::Program(program.to_owned()));
        for library in shared_libraries(program, &[])? {
            items.insert(
                library.components().skip(1).collect(),
                Item::Program(library),
            );
        }
        let parents = items.keys().flat_map(|path| path.ancestors().skip(1));
        let parents: Vec<PathBuf> = parents
            .filter(|path| *path != Path::new(""))
            .map(Path::to_owned)
            .collect();
        for parent in parents {
            items.entry(parent).or_insert(Item::Directory(0o755));
        }
        Ok(items)
    }

    fn write(
        self,
        name: &str,
        architecture: &str,
        layer: &[u8],
        output: impl Write,
    ) -> io::Result<()> {
        let mut archive = Builder::new(output);
        let (_, config) = self.name_and_config();

        let layer = add_blob(
            &mut archive,
            "application/vnd.oci.image.layer.v1.tar",
            layer,
        )?;
        let rootfs = json!({"type": "layers", "diff_ids": [layer["digest"]]});
        let config = json!({"architecture": architecture, "os": "linux", "config": config, "rootfs": rootfs});
        let config = add_blob(
            &mut archive,
            "application/vnd.oci.image.config.v1+json",
            config.to_string().as_bytes(),
        )?;
        let manifest = json!({"schemaVersion": 2, "mediaType": MANIFEST_TYPE, "config": config, "layers": [layer]});
        let mut manifest = add_blob(&mut archive, MANIFEST_TYPE, manifest.to_string().as_bytes())?;
        manifest["annotations"] = json!({"io.containerd.image.name": name});
        let index = json!({"schemaVersion": 2, "manifests": [manifest]});
        add_file(
            &mut archive,
            "index.json",
            0o644,
            index.to_string().as_bytes(),
        )?;
        add_file(
            &mut archive,
            "oci-layout",
            0o644,
            br#"{"imageLayoutVersion":"1.0.0"}"#,
        )?;
        archive.finish()
    }
}

fn layer(items: &BTreeMap<PathBuf, Item>) -> io::Result<Vec<u8>> {
    let mut layer = Builder::new(Vec::new());
    for (path, item) in items {
        match item {
            Item::Directory(mode) => layer.append_data(
                &mut header(EntryType::Directory, *mode, 0),
                path,
                io::empty(),
            ),
            Item::Program(source) => {
                let file = File::open(source)?;
                let size = usize::try_from(file.metadata()?.len()).map_err(io::Error::other)?;
                layer.append_data(&mut header(EntryType::Regular, 0o755, size), path, file)
            }
            Item::Text(text) => add_file(&mut layer, path, 0o644, text.as_bytes()),
            Item::Link(target) => {
                layer.append_link(&mut header(EntryType::Symlink, 0o777, 0), path, target)
            }
        }?;
    }
    layer.into_inner()
}

/// No owner or time of this machine, so the same program always gives the same digest.
fn header(kind: EntryType, mode: u32, size: usize) -> Header {
    let mut header = Header::new_gnu();
    header.set_entry_type(kind);
    header.set_mode(mode);
    header.set_size(size as u64);
    header.set_uid(0);
    header.set_gid(0);
    header.set_mtime(0);
    header
}

fn add_file(
    archive: &mut Builder<impl Write>,
    path: impl AsRef<Path>,
    mode: u32,
    bytes: &[u8],
) -> io::Result<()> {
    archive.append_data(
        &mut header(EntryType::Regular, mode, bytes.len()),
        path,
        bytes,
    )
}

/// Returns the blob's OCI descriptor.
fn add_blob(
    archive: &mut Builder<impl Write>,
    media_type: &str,
    bytes: &[u8],
) -> io::Result<Value> {
    let digest = hex::encode(Sha256::digest(bytes));
    add_file(archive, format!("blobs/sha256/{digest}"), 0o644, bytes)?;
    Ok(json!({"mediaType": media_type, "digest": format!("sha256:{digest}"), "size": bytes.len()}))
}

/// The loader and libraries without which `program` cannot start.
pub(crate) fn shared_libraries(program: &Path, search: &[PathBuf]) -> io::Result<Vec<PathBuf>> {
    // ldd alone is not enough: it calls a position-independent Go program static although that needs the loader.
    let Some(loader) = elf_interpreter(program)? else {
        return Ok(Vec::new());
    };
    let listing = Command::new(&loader)
        .env(
            "LD_LIBRARY_PATH",
            std::env::join_paths(search).map_err(io::Error::other)?,
        )
        .arg("--list")
        .arg(program)
        .output()?
        .stdout;
    let listing = String::from_utf8_lossy(&listing);
    let libraries = listing
        .split_whitespace()
        .filter(|word| word.starts_with('/'));
    Ok(libraries.map(PathBuf::from).chain([loader]).collect())
}

pub(crate) fn elf_interpreter(program: &Path) -> io::Result<Option<PathBuf>> {
    const PT_INTERP: u64 = 3;
    let mut file = File::open(program)?;
    let mut magic = [0; 6];
    file.read_exact(&mut magic)?;
    if &magic != b"\x7fELF\x02\x01" {
        return Err(io::Error::other(
            "it is not a 64-bit little-endian ELF program",
        ));
    }
    let bytes = |at: u64, length: u64| {
        let mut bytes = vec![0; length.min(4096) as usize];
        file.read_exact_at(&mut bytes, at).map(|()| bytes)
    };
    let number = |at, length| {
        bytes(at, length).map(|bytes| {
            bytes
                .iter()
                .rfold(0, |sum, &byte| sum << 8 | u64::from(byte))
        })
    };
    let (table, entry_size, entries) = (number(0x20, 8)?, number(0x36, 2)?, number(0x38, 2)?);
    for segment in (0..entries).map(|index| table.saturating_add(index * entry_size)) {
        if number(segment, 4)? == PT_INTERP {
            let path = bytes(number(segment + 0x08, 8)?, number(segment + 0x20, 8)?)?;
            return Ok(Some(
                String::from_utf8_lossy(&path).trim_end_matches('\0').into(),
            ));
        }
    }
    Ok(None)
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    fn files_of(archive: &[u8]) -> BTreeMap<String, Vec<u8>> {
        let mut archive = tar::Archive::new(archive);
        let read = |entry: io::Result<tar::Entry<'_, &[u8]>>| {
            let (mut entry, mut bytes) = (entry.unwrap(), Vec::new());
            entry.read_to_end(&mut bytes).unwrap();
            (entry.path().unwrap().display().to_string(), bytes)
        };
        archive.entries().unwrap().map(read).collect()
    }

    async fn build(image: Image) -> Result<Vec<u8>, Error> {
        let directory = tempfile::tempdir().unwrap();
        let cache = Cache {
            root: directory.path().to_owned(),
        };
        Ok(fs::read(image.archive(&cache, Path::new("/bin/true"), None).await?).unwrap())
    }

    #[tokio::test]
    async fn an_image_is_reproducible_and_holds_the_loader_of_its_program() {
        let archive = build(Image::CoreDns).await.unwrap();
        assert!(archive == build(Image::CoreDns).await.unwrap());

        let files = files_of(&archive);
        let blob = |descriptor: &Value| {
            let digest = descriptor["digest"]
                .as_str()
                .unwrap()
                .strip_prefix("sha256:")
                .unwrap();
            let bytes = &files[&format!("blobs/sha256/{digest}")];
            assert_eq!(hex::encode(Sha256::digest(bytes)), digest);
            bytes
        };
        let index: Value = serde_json::from_slice(&files["index.json"]).unwrap();
        assert_eq!(
            index["manifests"][0]["annotations"]["io.containerd.image.name"],
            COREDNS_IMAGE
        );
        let manifest: Value = serde_json::from_slice(blob(&index["manifests"][0])).unwrap();
        let layer = files_of(blob(&manifest["layers"][0]));
        assert!(layer["coredns"] == fs::read("/bin/true").unwrap());
        assert!(
            layer.keys().any(|path| path.contains("/ld-")),
            "{:?}",
            layer.keys()
        );
    }

    #[tokio::test]
    async fn a_program_that_is_not_busybox_is_refused() {
        assert!(
            build(Image::Pause)
                .await
                .unwrap_err()
                .to_string()
                .contains("not a BusyBox")
        );
    }
}
