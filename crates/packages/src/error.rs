use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use hostel_api::version::KubeVersion;

use crate::DEFAULT_VERSION;

/// Each message is complete, with its cause and remedy, because it also ends up in conditions.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot tell where to keep downloads: set HOSTEL_CACHE")]
    NoCache,
    #[error(
        "hostel has no download of Kubernetes {version}; choose a released version, such as {DEFAULT_VERSION}, or add a directory with that version's programs to HOSTEL_PROGRAMS"
    )]
    UnknownVersion { version: KubeVersion },
    #[error(
        "hostel has no download of {package} for {platform}; add a directory with its programs to HOSTEL_PROGRAMS"
    )]
    UnknownPlatform {
        package: &'static str,
        platform: &'static str,
    },
    #[error(
        "cannot download {url}: {reason}; check the network, HTTPS_PROXY and SSL_CERT_FILE, or name a mirror in HOSTEL_CONDA_CHANNEL or HOSTEL_KUBERNETES_MIRROR"
    )]
    Download { url: String, reason: String },
    #[error(
        "{url} is not the file that hostel expects ({reason}) and was discarded; check the mirror or proxy that serves it"
    )]
    Checksum { url: String, reason: String },
    #[error("{origin}: {reason}")]
    Settings { origin: String, reason: String },
    #[error("cannot {action} {}: {cause}{}", path.display(), io_remedy(cause, "HOSTEL_CACHE"))]
    Io {
        action: &'static str,
        path: PathBuf,
        cause: io::Error,
    },
    #[error(
        "{program} was not found; install your distribution's {package} package, or add a directory with {program} to HOSTEL_PROGRAMS"
    )]
    NotInstalled { program: String, package: String },
    #[error(
        "cannot fetch the package {package} with apt: {reason}; install it yourself, or add a directory with its programs to HOSTEL_PROGRAMS"
    )]
    Apt { package: String, reason: String },
    #[error("cannot assemble the VM image; {} says why. It takes root, and a Debian mirror, which HOSTEL_DEBIAN_MIRROR can name", log.display())]
    VmImage { log: PathBuf },
    #[error("{program} is missing from {}; delete that directory to fetch it again", directory.display())]
    Incomplete { program: String, directory: PathBuf },
    #[error("{program} is missing from {}; scripts/arm64-programs fills that folder", folder.display())]
    IncompleteFolder { program: String, folder: PathBuf },
}

/// For `map_err`: says what was being done to which file.
pub(crate) fn failed_to(
    action: &'static str,
    path: &Path,
) -> impl FnOnce(io::Error) -> Error + use<> {
    let path = path.to_owned();
    move |cause| Error::Io {
        action,
        path,
        cause,
    }
}

/// What to append to a file error in the directory that `variable` chooses.
pub fn io_remedy(cause: &io::Error, variable: &str) -> String {
    match cause.kind() {
        ErrorKind::StorageFull | ErrorKind::QuotaExceeded => {
            format!(
                "; the disk is full: free some space, or set {variable} to a directory on another disk"
            )
        }
        ErrorKind::PermissionDenied | ErrorKind::ReadOnlyFilesystem => {
            format!("; set {variable} to a directory that this user can write")
        }
        _ => String::new(),
    }
}

/// The error at the bottom of the chain, which is the one that says what happened.
pub(crate) fn root_cause(error: &(dyn std::error::Error + 'static)) -> String {
    let chain = std::iter::successors(Some(error), |error| error.source());
    chain.last().unwrap_or(error).to_string()
}
