//! The file systems that a node sees.

use std::{
    fs::{self, Permissions},
    os::unix::fs::{PermissionsExt, symlink},
    path::{Path, PathBuf},
};

use hostel_linux::{Attempt, Result};
use nix::{
    mount::{MntFlags, MsFlags, mount, umount2},
    sys::stat::{Mode, SFlag, makedev, mknod},
    unistd::{chdir, pivot_root},
};

use super::{cgroups, disk, power::Boot};

const NONE: Option<&str> = None;
const INERT: MsFlags = MsFlags::MS_NOSUID
    .union(MsFlags::MS_NODEV)
    .union(MsFlags::MS_NOEXEC);
/// Holds the files that stand in for the kernel's.
const STAND_INS: &str = "/run/kernel";

/// Character devices, with their major and minor numbers. No disk of the host is among them.
const DEVICES: [(&str, u64, u64); 9] = [
    ("null", 1, 3),
    ("zero", 1, 5),
    ("full", 1, 7),
    ("random", 1, 8),
    ("urandom", 1, 9),
    ("kmsg", 1, 11),
    ("tty", 5, 0),
    ("net/tun", 10, 200),
    ("fuse", 10, 229),
];
/// The parts of `/proc` through which the whole host could be changed.
const HOST_WIDE: [&str; 7] = ["sys", "sysrq-trigger", "irq", "bus", "fs", "acpi", "scsi"];
/// The settings that belong to the node's network and IPC namespaces.
const NAMESPACED: [&str; 10] = [
    "net",
    "fs/mqueue",
    "kernel/msgmax",
    "kernel/msgmnb",
    "kernel/msgmni",
    "kernel/sem",
    "kernel/shm_rmid_forced",
    "kernel/shmall",
    "kernel/shmmax",
    "kernel/shmmni",
];
/// The kubelet sets these host-wide unless it finds them so.
const KUBELET_EXPECTS: [(&str, &str); 6] = [
    ("vm/overcommit_memory", "1"),
    ("vm/panic_on_oom", "0"),
    ("kernel/panic", "10"),
    ("kernel/panic_on_oops", "1"),
    ("kernel/keys/root_maxkeys", "1000000"),
    ("kernel/keys/root_maxbytes", "25000000"),
];

/// Makes `root` this mount namespace's `/`, with `home` nowhere in sight.
///
/// The pivot comes first, so that a link on the node's disk can never lead one of the later steps
/// to the host. For the same reason the host's tree waits under a name that cannot be guessed.
pub(super) fn enter(root: &Path, home: &Path, boot: &Boot) -> Result<()> {
    let shown = resolve_sources(boot)?;
    let volumes = boot
        .volumes
        .as_ref()
        .map(|it| fs::canonicalize(it).on("find", it))
        .transpose()?;
    let home = fs::canonicalize(home).on("find", home)?;
    let host = Path::new("/").join(format!(".host-{}", uuid::Uuid::new_v4().simple()));

    mount(NONE, "/", NONE, MsFlags::MS_REC | MsFlags::MS_PRIVATE, NONE)
        .to("detach from the host's mounts")?;
    mount(Some(root), root, NONE, MsFlags::MS_BIND, NONE).on("mount", root)?;
    let parking = under(root, &host);
    fs::create_dir(&parking).on("make", &parking)?;
    pivot_root(root, &parking).on("enter", root)?;
    chdir("/").to("enter the node's root")?;

    new(
        "tmpfs",
        "/run",
        MsFlags::MS_NOSUID | MsFlags::MS_NODEV,
        "mode=755",
    )?;
    for (source, target) in &shown {
        bind_read_only(&under(&host, source), target)?;
        if target == Path::new("/usr") && Path::new("/usr/local").is_dir() {
            bind(Path::new("/var/usrlocal"), Path::new("/usr/local"))?;
        }
        if let Some(exposed) = home
            .strip_prefix(source)
            .ok()
            .map(|below| target.join(below))
            .filter(|path| path.exists())
        {
            new("tmpfs", exposed, INERT | MsFlags::MS_RDONLY, "mode=0")?;
        }
    }
    if let Some(volumes) = &volumes {
        bind(
            &under(&host, volumes),
            Path::new(hostel_linux::boot::VOLUMES),
        )?;
    }
    mount_devices()?;
    mount_proc(&boot.kernel_arguments)?;
    new("sysfs", "/sys", INERT, "")?;
    make_read_only(Path::new("/sys"))?;
    mount_cgroups(&boot.groups)?;

    umount2(&host, MntFlags::MNT_DETACH).to("let go of the host's root")?;
    fs::remove_dir(&host).on("remove", &host)?;
    // Volumes with mount propagation need it. Nothing here has a peer on the host any more.
    mount(NONE, "/", NONE, MsFlags::MS_REC | MsFlags::MS_SHARED, NONE).to("share the node's mounts")
}

/// What to show, outer directories first. Links in the sources are followed now, while they still
/// mean what they mean on the host.
fn resolve_sources(boot: &Boot) -> Result<Vec<(PathBuf, PathBuf)>> {
    let system = ["/usr", "/etc/alternatives"]
        .into_iter()
        .chain(disk::SYSTEM_DIRECTORIES);
    let mut shown: Vec<(PathBuf, PathBuf)> = system
        .filter(|path| fs::symlink_metadata(path).is_ok_and(|metadata| metadata.is_dir()))
        .map(|path| (path.into(), path.into()))
        .collect();
    for (source, target) in &boot.read_only {
        shown.push((fs::canonicalize(source).on("find", source)?, target.clone()));
    }
    shown.sort_by(|(_, one), (_, other)| one.cmp(other));
    shown.dedup();
    Ok(shown)
}

fn mount_devices() -> Result<()> {
    new("tmpfs", "/dev", MsFlags::MS_NOSUID, "mode=755")?;
    fs::create_dir("/dev/net").on("make", "/dev/net")?;
    for (name, major, minor) in DEVICES {
        let path = Path::new("/dev").join(name);
        mknod(&path, SFlag::S_IFCHR, Mode::empty(), makedev(major, minor)).on("make", &path)?;
        fs::set_permissions(&path, Permissions::from_mode(0o666)).on("set the mode of", &path)?;
    }
    new(
        "devpts",
        "/dev/pts",
        MsFlags::MS_NOSUID | MsFlags::MS_NOEXEC,
        "newinstance,ptmxmode=0666,mode=0620",
    )?;
    new(
        "tmpfs",
        "/dev/shm",
        MsFlags::MS_NOSUID | MsFlags::MS_NODEV,
        "mode=1777",
    )?;
    let links = [
        ("/dev/ptmx", "pts/ptmx"),
        ("/dev/fd", "/proc/self/fd"),
        ("/dev/stdin", "fd/0"),
        ("/dev/stdout", "fd/1"),
        ("/dev/stderr", "fd/2"),
    ];
    links
        .into_iter()
        .try_for_each(|(path, target)| symlink(target, path).on("make the link", path))
}

fn mount_proc(kernel_arguments: &[String]) -> Result<()> {
    new("proc", "/proc", INERT, "")?;
    let existing = |parent: &str, names: &[&str]| -> Vec<PathBuf> {
        names
            .iter()
            .map(|name| Path::new(parent).join(name))
            .filter(|path| path.exists())
            .collect()
    };
    for path in existing("/proc", &HOST_WIDE) {
        bind_read_only(&path, &path)?;
    }
    for path in existing("/proc/sys", &NAMESPACED) {
        bind(&path, &path)?;
        mount(
            NONE,
            &path,
            NONE,
            MsFlags::MS_REMOUNT | MsFlags::MS_BIND | INERT,
            NONE,
        )
        .on("allow writes to", &path)?;
    }

    fs::create_dir(STAND_INS).on("make", STAND_INS)?;
    for (name, value) in KUBELET_EXPECTS {
        stand_in(&format!("sys/{name}"), value)?;
    }
    stand_in(
        "sys/kernel/random/boot_id",
        &uuid::Uuid::new_v4().to_string(),
    )?;
    stand_in("cmdline", &kernel_arguments.join(" "))
}

/// Makes a file of `/proc` read as `line`.
fn stand_in(name: &str, line: &str) -> Result<()> {
    let (file, original) = (
        Path::new(STAND_INS).join(name.replace('/', ".")),
        Path::new("/proc").join(name),
    );
    if !original.exists() {
        return Ok(());
    }
    fs::write(&file, format!("{line}\n")).on("write", &file)?;
    bind_read_only(&file, &original)
}

/// In a control group namespace, a new mount of a hierarchy starts at the node's own group.
fn mount_cgroups(groups: &[cgroups::Group]) -> Result<()> {
    if groups.iter().any(cgroups::Group::is_unified) {
        new("cgroup2", cgroups::ROOT, INERT, "")?;
        return cgroups::vacate_root();
    }
    new("tmpfs", cgroups::ROOT, INERT, "mode=755")?;
    for group in groups {
        let kind = if group.controllers.is_empty() {
            "cgroup2"
        } else {
            "cgroup"
        };
        new(kind, &group.mount_point, INERT, &group.controllers)?;
        if group.controllers.contains(',') {
            let aliases = group
                .controllers
                .split(',')
                .map(|name| Path::new(cgroups::ROOT).join(name));
            for alias in aliases.filter(|alias| !alias.exists()) {
                symlink(&group.mount_point, &alias).on("make the link", &alias)?;
            }
        }
    }
    Ok(())
}

fn new(kind: &str, target: impl AsRef<Path>, flags: MsFlags, options: &str) -> Result<()> {
    let target = target.as_ref();
    fs::create_dir_all(target).on("make", target)?;
    mount(Some(kind), target, Some(kind), flags, Some(options))
        .on(&format!("mount {kind} on"), target)
}

/// Not recursive: a mount beneath the source would keep its own, perhaps writable, flags.
fn bind(source: &Path, target: &Path) -> Result<()> {
    if source.is_dir() {
        fs::create_dir_all(target).on("make", target)?;
    } else if !target.exists() {
        fs::create_dir_all(target.parent().unwrap_or(target))
            .on("make the directory of", target)?;
        fs::write(target, "").on("make", target)?;
    }
    mount(Some(source), target, NONE, MsFlags::MS_BIND, NONE).on("mount", target)
}

fn bind_read_only(source: &Path, target: &Path) -> Result<()> {
    bind(source, target)?;
    make_read_only(target)
}

fn make_read_only(target: &Path) -> Result<()> {
    let flags = MsFlags::MS_REMOUNT
        | MsFlags::MS_BIND
        | MsFlags::MS_RDONLY
        | MsFlags::MS_NOSUID
        | MsFlags::MS_NODEV;
    mount(NONE, target, NONE, flags, NONE).on("forbid writes to", target)
}

fn under(root: &Path, path: &Path) -> PathBuf {
    root.join(path.strip_prefix("/").unwrap_or(path))
}
