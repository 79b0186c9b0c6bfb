//! The agreement between a local node's sandbox and the agent inside it.

/// The read-only directory through which the host tells a node about itself.
pub const DRIVE: &str = "/run/machine";
/// In [`DRIVE`]: what the node boots from.
pub const USER_DATA: &str = "user-data";
/// In [`DRIVE`]: the node's `MachineIdentity`.
pub const IDENTITY: &str = "machine.json";
/// In [`DRIVE`]: the `NodePrograms` for this boot. Absent until the node has its payload.
pub const PROGRAMS: &str = "programs.json";

/// Read-only: archives that the user loaded, to be imported in the order of their names.
pub const IMAGES: &str = "/run/images";
/// For each archive in [`IMAGES`] that the node has dealt with, a file of the same name. It is
/// empty, or holds the reason why the import failed.
pub const IMAGE_RECEIPTS: &str = "/var/lib/hostel/imported";

/// The cluster's PersistentVolumes, which are on the host and so outlast any node.
pub const VOLUMES: &str = "/run/volumes";

/// Where QEMU's firmware configuration has a virtual machine's `MachineIdentity`.
pub const VM_IDENTITY: &str = "opt/dev.hostel/machine";
/// The tags of the 9p shares that a virtual machine mounts at [`IMAGES`], [`IMAGE_RECEIPTS`] and [`VOLUMES`].
pub const VM_SHARES: [&str; 3] = ["images", "receipts", "volumes"];

/// While a node's last line of output has these words, the rest of that line is what its boot waits for.
pub const STALLED: &str = "cannot boot yet: ";

/// The exit code with which a node asks to be started again (`EX_TEMPFAIL`).
pub const REBOOT: u8 = 75;
/// The exit code with which a first boot hands over, as an initramfs does: the payload is on the
/// disk, so the kernel arguments and the Kubernetes version are now known.
pub const PROVISIONED: u8 = 76;
