//! What the fuzz targets need of private parsers.

use std::{
    io,
    path::{Path, PathBuf},
};

use crate::{
    Error,
    channel::{Channel, printable},
    debian, image,
    pins::Pin,
    relocate,
};

/// Where `file` would be fetched from under this `.condarc`, and how messages would show that.
pub fn conda_url(condarc: &Path, file: &str) -> Result<(String, String), Error> {
    let url = Channel::resolve(|_| None, &[condarc.to_owned()])?.url_of("linux-64", file);
    Ok((url.to_string(), printable(&url)))
}

/// The file, and the name and version in it.
pub fn pin(line: &str) -> Option<[&str; 3]> {
    Pin::parse(line).map(|pin| [pin.file, pin.name, pin.version])
}

pub fn system_name(os_release: &str) -> String {
    debian::system_name(os_release)
}

pub fn to_fetch<'a>(plan: &'a str, package: &'a str) -> Vec<&'a str> {
    debian::to_fetch(plan, package)
}

pub fn elf_interpreter(program: &Path) -> io::Result<Option<PathBuf>> {
    image::elf_interpreter(program)
}

pub fn set_library_path(program: &mut [u8], path: &[u8]) -> io::Result<()> {
    relocate::set_library_path(program, path)
}
