//! Finds the programs that hostel runs: the user's own, else pinned conda-forge packages, else the
//! Kubernetes project's releases or the distribution's packages.
//!
//! Whatever is fetched or built lands in one cache. With a warm cache a lookup is a few `stat` calls.

mod bundle;
mod cache;
mod channel;
mod debian;
mod download;
mod error;
mod foreign;
#[doc(hidden)]
pub mod fuzzing;
mod image;
mod pins;
mod programs;
mod progress;
mod release;
mod relocate;
mod toolchain;
mod vm_image;

use std::path::PathBuf;

pub use bundle::{BUNDLE_DIR, Bundle, BundleFile, CNI_PLUGINS, Installed, sha256_of};
pub use error::{Error, io_remedy};
pub use image::{BUSYBOX_IMAGE, COREDNS_IMAGE, HostelImage, PAUSE_IMAGE, write_program_image};
pub use pins::{DEFAULT_VERSION, known_versions};
pub use programs::{NetworkPrograms, NodePrograms, ServerPrograms};
pub use toolchain::Toolchain;
pub use vm_image::VmPrograms;

/// The directory that `variable` names, else `hostel` in the XDG directory `xdg_variable`, whose default is `under_home`.
pub fn user_directory(variable: &str, xdg_variable: &str, under_home: &str) -> Option<PathBuf> {
    path_variable(variable).or_else(|| {
        let xdg = path_variable(xdg_variable).filter(|path| path.is_absolute());
        let base = xdg.or_else(|| Some(std::env::home_dir()?.join(under_home)))?;
        Some(base.join("hostel"))
    })
}

fn path_variable(name: &str) -> Option<PathBuf> {
    std::env::var_os(name)
        .filter(|value| !value.is_empty())
        .map(PathBuf::from)
}
