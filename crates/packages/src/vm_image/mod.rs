//! What local virtual machines need: QEMU and its helpers, and a disk image assembled from Debian's packages.

use std::{
    fs,
    path::PathBuf,
    process::{Command, Stdio},
};

use sha2::{Digest, Sha256};

use crate::{Error, Toolchain, cache::Entry, error::failed_to};

const SCRIPT: &str = include_str!("assemble.sh");

/// They come with firmware and modules at fixed paths, so they must be installed.
#[derive(Clone, Debug)]
pub struct VmPrograms {
    pub qemu: PathBuf,
    pub qemu_img: PathBuf,
    pub dnsmasq: PathBuf,
}

impl Toolchain {
    pub fn vm_programs(&self) -> Result<VmPrograms, Error> {
        if std::env::consts::ARCH != "x86_64" {
            return Err(Error::Settings {
                origin: "platform.local.vm".to_owned(),
                reason: "virtual machines need an x86-64 management machine".to_owned(),
            });
        }
        Ok(VmPrograms {
            qemu: self.installed("qemu-system-x86", "qemu-system-x86_64")?,
            qemu_img: self.installed("qemu-utils", "qemu-img")?,
            dnsmasq: self.installed("dnsmasq-base", "dnsmasq")?,
        })
    }

    /// The default disk image. Assembling it takes root and some minutes.
    pub async fn vm_image(&self) -> Result<PathBuf, Error> {
        let name = format!("vm-image-{:.8}", hex::encode(Sha256::digest(SCRIPT)));
        let claim = match self.cache.entry(&name).await? {
            Entry::Ready(directory) => return Ok(directory.join("disk.raw")),
            Entry::Missing(claim) => claim,
        };
        self.installed("mmdebstrap", "mmdebstrap")?;
        self.installed("e2fsprogs", "mke2fs")?;
        let bar = self
            .progress
            .step("Assembling the VM image from Debian".to_owned(), None);
        let log = claim.scratch().join("assemble.log");
        let filled = claim.fill(move |directory| {
            let _shown_until_done = bar;
            let output = fs::File::create(&log).and_then(|file| Ok((file.try_clone()?, file)));
            let (output, errors) = output.map_err(failed_to("write", &log))?;
            // In namespaces of its own, no mount or process of the script outlasts it. The cache is
            // then cleared safely, whenever it fails.
            let status = Command::new("unshare")
                .args([
                    "--mount",
                    "--pid",
                    "--kill-child",
                    "--mount-proc",
                    "bash",
                    "-c",
                    SCRIPT,
                    "assemble",
                ])
                .args(std::env::var_os("HOSTEL_DEBIAN_MIRROR"))
                .env("PATH", hostel_api::node_spec::SYSTEM_PATH)
                .current_dir(directory)
                .stdin(Stdio::null())
                .stdout(output)
                .stderr(errors)
                .status();
            match status
                .map_err(failed_to("assemble an image in", directory))?
                .success()
            {
                true => Ok(()),
                false => Err(Error::VmImage { log }),
            }
        });
        Ok(filled.await?.join("disk.raw"))
    }
}
