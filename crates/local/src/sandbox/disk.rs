//! What is on a node's disk before its first boot.

use std::{
    fs::{self, Permissions},
    net::Ipv4Addr,
    os::unix::fs::{PermissionsExt, symlink},
    path::Path,
};

use hostel_linux::{Attempt, Error, Result, boot};

/// In the drive, and rewritten at each boot, since the host's may have changed.
pub(super) const RESOLVER: &str = "resolv.conf";
/// Directories of the host that its programs need, or links into `/usr`.
pub(super) const SYSTEM_DIRECTORIES: [&str; 6] =
    ["/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32"];

const DIRECTORIES: [(&str, u32); 14] = [
    ("", 0o755),
    ("etc", 0o755),
    ("etc/ssl", 0o755),
    ("etc/ssl/certs", 0o755),
    ("home", 0o755),
    ("mnt", 0o755),
    ("opt", 0o755),
    ("root", 0o700),
    ("tmp", 0o1777),
    ("var", 0o755),
    ("var/lib", 0o755),
    ("var/log", 0o755),
    ("var/tmp", 0o1777),
    ("var/usrlocal", 0o755),
];
const COPIED_FROM_HOST: [&str; 5] = [
    "debian_version",
    "ld.so.cache",
    "os-release",
    "protocols",
    "services",
];
/// Debian's, Fedora's and SUSE's.
const CA_BUNDLES: [&str; 3] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
];

/// Makes a new root directory. It has none of the host's accounts or keys.
pub(super) fn format(root: &Path, hostname: &str, address: Ipv4Addr) -> Result<()> {
    Error::unless_missing(fs::remove_dir_all(root).on("clear", root))?;
    for (name, mode) in DIRECTORIES {
        let path = root.join(name);
        fs::create_dir_all(&path).on("make", &path)?;
        fs::set_permissions(&path, Permissions::from_mode(mode)).on("set the mode of", &path)?;
    }

    let write = |name: &str, contents: &[u8]| {
        let path = root.join("etc").join(name);
        fs::write(&path, contents).on("write", &path)?;
        fs::set_permissions(&path, Permissions::from_mode(0o644)).on("set the mode of", &path)
    };
    write("hostname", format!("{hostname}\n").as_bytes())?;
    write(
        "hosts",
        format!("127.0.0.1 localhost\n::1 localhost\n{address} {hostname}\n").as_bytes(),
    )?;
    write(
        "machine-id",
        format!("{}\n", uuid::Uuid::new_v4().simple()).as_bytes(),
    )?;
    write(
        "passwd",
        b"root:x:0:0:root:/root:/bin/sh\nnobody:x:65534:65534:nobody:/:/bin/false\n",
    )?;
    write("group", b"root:x:0:\nnobody:x:65534:\n")?;
    write(
        "nsswitch.conf",
        b"passwd: files\ngroup: files\nhosts: files dns\n",
    )?;
    for name in COPIED_FROM_HOST {
        if let Ok(contents) = fs::read(Path::new("/etc").join(name)) {
            write(name, &contents)?;
        }
    }
    let chosen = std::env::var("SSL_CERT_FILE").ok();
    if let Some(bundle) = chosen
        .as_deref()
        .into_iter()
        .chain(CA_BUNDLES)
        .find_map(|path| fs::read(path).ok())
    {
        write("ssl/certs/ca-certificates.crt", &bundle)?;
    }

    let link = |name: &str, target: &Path| {
        let path = root.join(name.trim_start_matches('/'));
        symlink(target, &path).on("make the link", &path)
    };
    link("/var/run", Path::new("../run"))?;
    link("/etc/mtab", Path::new("../proc/self/mounts"))?;
    link("/etc/resolv.conf", &Path::new(boot::DRIVE).join(RESOLVER))?;
    for name in SYSTEM_DIRECTORIES {
        if let Ok(target) = fs::read_link(name) {
            link(name, &target)?;
        }
    }
    Ok(())
}
