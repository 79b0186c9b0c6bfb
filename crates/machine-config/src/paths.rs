//! Which paths a configuration may write.

use std::{collections::BTreeMap, path::Path};

use crate::{
    error::{Error, Result},
    system::Entry,
};

/// Where containerd looks for a registry's mirrors. It rereads them for every pull.
pub const MIRRORS_DIR: &str = "/etc/containerd/certs.d";
/// Where the kubelet looks for registry credentials.
pub const PULL_SECRET_PATH: &str = "/var/lib/kubelet/config.json";
pub(crate) const TRUST_DIR: &str = "/etc/hostel/trust";
pub(crate) const UNITS_DIR: &str = "/etc/systemd/system";

/// What the agent, the kubelet and the kernel own, with what to do instead.
const RESERVED: &[(&str, &str)] = &[
    ("/etc/hostel", "choose another path"),
    ("/var/lib/hostel", "choose another path"),
    ("/run/hostel", "choose another path"),
    (PULL_SECRET_PATH, "set the HostedCluster's pullSecret"),
    ("/var/lib/kubelet/pki", "choose another path"),
    ("/var/lib/containerd", "choose another path"),
    (
        "/etc/containerd/config.toml",
        "use a ContainerRuntimeConfig",
    ),
    ("/proc", "use a Tuned for sysctls"),
    ("/sys", "use a Tuned for sysfs settings"),
    ("/dev", "choose another path"),
];

/// Whether `path` is in `/usr`, or in one of the directories that link there.
pub(crate) fn is_under_usr(path: &str) -> bool {
    let merged = [
        "/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32",
    ];
    merged
        .iter()
        .any(|directory| Path::new(path).starts_with(directory))
}

/// Whether a local node sees `path` of its host, which it cannot write.
pub(crate) fn is_the_hosts(path: &str) -> bool {
    is_under_usr(path) && !Path::new(path).starts_with("/usr/local")
}

/// `path` without repeated slashes and `.` components.
pub(crate) fn normalise(path: &str) -> std::result::Result<String, &'static str> {
    let parts: Vec<_> = path
        .split('/')
        .filter(|part| !matches!(*part, "" | "."))
        .collect();
    if !path.starts_with('/') || parts.is_empty() {
        Err("must be an absolute path below /")
    } else if parts.contains(&"..") {
        Err("must not contain \"..\"")
    } else if path.chars().any(char::is_control) {
        Err("must not contain control characters")
    } else if path.len() > 1024 || parts.iter().any(|part| part.len() > 255) {
        Err("must be at most 1024 bytes, and 255 between slashes")
    } else {
        Ok(format!("/{}", parts.join("/")))
    }
}

/// Refuses an entry that would replace or hide something that is not the user's.
pub(crate) fn check_not_reserved(path: &str, entry: &Entry) -> Result<()> {
    for (reserved, remedy) in RESERVED {
        let inside = Path::new(path).starts_with(reserved);
        let hides = !entry.is_directory() && Path::new(reserved).starts_with(path);
        if inside || hides {
            let problem = format!("{reserved} is managed by hostel or the system; {remedy}");
            return Err(Error::at(format!("path {path}"), problem));
        }
    }
    Ok(())
}

/// Refuses entries below a file or a link. Through a link they could land anywhere.
pub(crate) fn check_nesting(entries: &BTreeMap<String, Entry>) -> Result<()> {
    for path in entries.keys() {
        for parent in Path::new(path).ancestors().skip(1).filter_map(Path::to_str) {
            if entries
                .get(parent)
                .is_some_and(|entry| !entry.is_directory())
            {
                let problem = format!("lies below {parent}, which is a file or a link");
                return Err(Error::at(format!("path {path}"), problem));
            }
        }
    }
    Ok(())
}
