//! A node that is a QEMU virtual machine. Its serial console is this process's output.

use std::{fs, path::PathBuf, process::Stdio, time::Duration};

use hostel_api::node_pool::LocalVm;
use hostel_linux::{Attempt, Error, boot, netlink::Netlink, program};
use hostel_packages::{Toolchain, VmPrograms};
use tokio::{
    io::AsyncWriteExt,
    process::{Child, Command},
    signal::unix::Signal,
    time::{sleep, timeout},
};

use super::{
    Sandbox, State,
    power::{BRIDGE_POLL, DOWNLOAD_RETRY, log},
};
use crate::{network::mac_address, node_error::NodeError};

/// How long a guest has to shut down before its power is cut.
pub(super) const SHUTDOWN_TIME: Duration = Duration::from_secs(60);
const ACCELERATOR: &str = "HOSTEL_VM_ACCELERATOR";
/// In the node's directory.
const DISK: &str = "root/disk.raw";
/// The disk until it is complete. Without this file, a missing disk is a lost one, and no new one is made.
const BLANK_DISK: &str = "root/disk.new";

impl Sandbox {
    pub(super) fn order_disk(&self) -> Result<(), Error> {
        let (receipts, blank) = (
            self.on_disk(boot::IMAGE_RECEIPTS),
            self.directory().join(BLANK_DISK),
        );
        fs::create_dir_all(&receipts).on("make", &receipts)?;
        fs::write(&blank, "").on("write", &blank)
    }

    /// Returns 0 if it was told to stop, and 1 if the guest has powered itself off.
    pub(super) async fn run_vm(
        &self,
        state: &State,
        vm: &LocalVm,
        terminate: &mut Signal,
    ) -> Result<u8, NodeError> {
        let mut qemu = tokio::select! {
            started = self.start_qemu(state, vm) => started?,
            _ = terminate.recv() => return Ok(0),
        };
        // Taken first, since waiting for a child closes its input.
        let monitor = qemu.stdin.take();
        tokio::select! {
            status = qemu.wait() => {
                let status = status.to("wait for QEMU")?;
                log(format_args!("error: the virtual machine has powered off ({status})"));
                Ok(1)
            }
            _ = terminate.recv() => {
                if let Some(mut monitor) = monitor {
                    let _ = monitor.write_all(b"system_powerdown\n").await;
                    let _ = timeout(SHUTDOWN_TIME, qemu.wait()).await;
                }
                qemu.kill().await.to("end QEMU")?;
                Ok(0)
            }
        }
    }

    async fn start_qemu(&self, state: &State, vm: &LocalVm) -> Result<Child, NodeError> {
        // A node that gave up here would stay dead.
        let programs = loop {
            match self.prepare_disk(vm).await {
                Ok(programs) => break programs,
                Err(error) => log(format_args!("{}{error}", boot::STALLED)),
            }
            sleep(DOWNLOAD_RETRY).await;
        };
        let host = Netlink::open()?;
        let (_, bridge) = self.wait_for_bridge(&host).await?;
        let link = self.link_name(state.address);
        let mut command = Command::new(programs.qemu);
        command
            .args(hardware(vm, accelerator()?))
            .args(self.devices(state, &link)?);
        // In a group of its own, a signal for this process does not cut the guest's power.
        command
            .current_dir(self.directory())
            .process_group(0)
            .kill_on_drop(true);
        program::end_with_parent(command.stdin(Stdio::piped()).stdout(Stdio::null()));
        let mut qemu = command.spawn().to("start QEMU")?;
        while qemu.try_wait().to("wait for QEMU")?.is_none() {
            if let Some(tap) = host.link(&link).await? {
                host.plug_into(tap.index, bridge).await?;
                break;
            }
            sleep(BRIDGE_POLL).await;
        }
        Ok(qemu)
    }

    /// The disk is a sparse copy of the image, so that it outlasts the cache.
    async fn prepare_disk(&self, vm: &LocalVm) -> Result<VmPrograms, NodeError> {
        let toolchain = Toolchain::from_env()?;
        let programs = toolchain.vm_programs()?;
        let [blank, disk] = [BLANK_DISK, DISK].map(|name| self.directory().join(name));
        if blank.exists() {
            log(format_args!("{}preparing its disk image", boot::STALLED));
            let image = match &vm.image {
                Some(path) => PathBuf::from(path),
                None => toolchain.vm_image().await?,
            };
            let mut convert = Command::new(&programs.qemu_img);
            convert
                .args(["convert", "-O", "raw"])
                .args([&image, &blank]);
            program::run(convert, "")
                .await
                .on("copy the image", &image)?;
            let grow = |file: fs::File| {
                file.set_len(file.metadata()?.len().max(vm.disk_mib() << 20))?;
                file.sync_all()
            };
            fs::File::options()
                .write(true)
                .open(&blank)
                .and_then(grow)
                .on("grow", &blank)?;
            fs::rename(&blank, &disk).on("write", &disk)?;
            log("powering on");
        }
        Ok(programs)
    }

    /// Paths are relative to the node's directory.
    fn devices(&self, state: &State, link: &str) -> Result<Vec<String>, Error> {
        let mac = mac_address(state.address);
        let [images, receipts, volumes] = boot::VM_SHARES;
        let share = |tag, path: &str| {
            format!(
                "local,path={},mount_tag={tag},security_model=mapped-file",
                path.replace(',', ",,")
            )
        };
        let mut devices = vec![
            (
                "-drive",
                format!("file={DISK},if=virtio,format=raw,discard=unmap"),
            ),
            (
                "-netdev",
                format!("tap,id=uplink,ifname={link},script=no,downscript=no"),
            ),
            (
                "-device",
                format!("virtio-net-pci,netdev=uplink,mac={mac},romfile="),
            ),
            ("-device", "virtio-rng-pci".to_owned()),
            (
                "-chardev",
                "file,id=console,path=/dev/stderr,append=on".to_owned(),
            ),
            ("-serial", "chardev:console".to_owned()),
            ("-monitor", "stdio".to_owned()),
            (
                "-virtfs",
                share(receipts, &format!("root{}", boot::IMAGE_RECEIPTS)),
            ),
        ];
        for (name, file) in [
            ("opt/com.coreos/config", boot::USER_DATA),
            (boot::VM_IDENTITY, boot::IDENTITY),
        ] {
            let is_given = self.drive().join(file).exists();
            devices.extend(is_given.then(|| ("-fw_cfg", format!("name={name},file=drive/{file}"))));
        }
        if let Some(directory) = &state.spec.images {
            fs::create_dir_all(directory).on("make", directory)?;
            devices.push((
                "-virtfs",
                share(images, &directory.to_string_lossy()) + ",readonly=on",
            ));
        }
        if let Some(directory) = self.volumes(&state.spec)? {
            // Owners and modes must be the host's, since nodes in namespaces see the same files.
            devices.push((
                "-virtfs",
                share(volumes, &directory.to_string_lossy())
                    .replace("=mapped-file", "=passthrough"),
            ));
        }
        Ok(devices
            .into_iter()
            .flat_map(|(flag, value)| [flag.to_owned(), value])
            .collect())
    }
}

/// QEMU's accelerator and processor model. Five-level paging and the instructions for strings, vectors and
/// ciphers are slower to emulate than what programs do without them.
fn accelerator() -> Result<&'static str, NodeError> {
    let has_kvm = || {
        fs::File::options()
            .read(true)
            .write(true)
            .open("/dev/kvm")
            .is_ok()
    };
    match std::env::var(ACCELERATOR).unwrap_or_default().as_str() {
        "kvm" => Ok("-accel kvm -cpu host"),
        // If KVM does not work after all, QEMU goes on to the next.
        "" if has_kvm() => Ok("-accel kvm -accel tcg -cpu max"),
        "" | "tcg" => Ok(
            "-accel tcg -cpu max,la57=off,erms=off,fsrm=off,aes=off,pclmulqdq=off,avx=off,avx2=off",
        ),
        _ => Err(NodeError::UnknownAccelerator),
    }
}

fn hardware(vm: &LocalVm, accelerator: &str) -> Vec<String> {
    let zones = vm.numa_nodes.max(1);
    let (cores, each) = (
        vm.cpus / zones,
        vm.memory_mib() / u64::from(zones.unsigned_abs()),
    );
    let mut line = format!(
        "-nodefaults -no-user-config -display none -machine q35 {accelerator} -smp sockets={zones},cores={cores},threads=1 -m {}M",
        each * u64::from(zones.unsigned_abs())
    );
    for zone in 0..zones {
        let (first, last) = (zone * cores, (zone + 1) * cores - 1);
        line += &format!(
            " -object memory-backend-ram,id=zone{zone},size={each}M -numa node,memdev=zone{zone},cpus={first}-{last}"
        );
    }
    line.split(' ').map(str::to_owned).collect()
}
