//! The conda-forge packages that hostel trusts.

use hostel_api::version::KubeVersion;

use crate::Error;

pub const DEFAULT_VERSION: KubeVersion = KubeVersion::new(1, 34, 3);

pub(crate) const SERVER: &str = "kubernetes-server";
pub(crate) const NODE: &str = "kubernetes-node";
pub(crate) const CLIENT: &str = "kubernetes-client";

const TABLE: &str = include_str!("pins.txt");

#[derive(Clone, Copy, Debug)]
pub(crate) struct Pin<'a> {
    pub platform: &'a str,
    pub file: &'a str,
    pub name: &'a str,
    pub version: &'a str,
    pub size: u64,
    pub sha256: &'a str,
}

impl<'a> Pin<'a> {
    pub fn parse(line: &'a str) -> Option<Self> {
        let mut words = line.split(' ');
        let (platform, file) = (words.next()?, words.next()?);
        let (name_and_version, _build) = file.rsplit_once('-')?;
        let (name, version) = name_and_version.rsplit_once('-')?;
        let size = words.next()?.parse().ok()?;
        Some(Self {
            platform,
            file,
            name,
            version,
            size,
            sha256: words.next()?,
        })
    }

    /// The package's directory in the cache.
    pub fn entry_name(&self) -> String {
        format!("{}-{}-{:.8}", self.name, self.version, self.sha256)
    }
}

fn this_platform() -> &'static str {
    match std::env::consts::ARCH {
        "x86_64" => "linux-64",
        "aarch64" => "linux-aarch64",
        other => other,
    }
}

fn pins_of(package: &str) -> impl Iterator<Item = Pin<'static>> {
    let pins = TABLE.lines().filter_map(Pin::parse);
    pins.filter(move |pin| pin.name == package && pin.platform == this_platform())
}

/// The Kubernetes versions whose control plane, node and client programs can all be downloaded, oldest first.
pub fn known_versions() -> Vec<KubeVersion> {
    let versions = pins_of(SERVER).filter_map(|pin| pin.version.parse().ok());
    let complete =
        |&version: &KubeVersion| [NODE, CLIENT].iter().all(|package| has(package, version));
    versions.filter(complete).collect()
}

pub(crate) fn has(package: &str, version: KubeVersion) -> bool {
    pins_of(package).any(|pin| pin.version.parse().ok() == Some(version))
}

/// `version` chooses among the Kubernetes packages; the others are pinned once.
pub(crate) fn find(
    package: &'static str,
    version: Option<KubeVersion>,
) -> Result<Pin<'static>, Error> {
    let platform = this_platform();
    let first = pins_of(package)
        .next()
        .ok_or(Error::UnknownPlatform { package, platform })?;
    let Some(version) = version else {
        return Ok(first);
    };
    let found = pins_of(package).find(|pin| pin.version.parse().ok() == Some(version));
    found.ok_or(Error::UnknownVersion { version })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_line_is_a_pin() {
        for line in TABLE.lines().filter(|line| !line.starts_with('#')) {
            let pin = Pin::parse(line).unwrap();
            assert_eq!(hex::decode(pin.sha256).unwrap().len(), 32, "{line}");
        }
    }

    #[cfg(target_arch = "x86_64")]
    #[test]
    fn the_default_version_is_pinned() {
        assert!(known_versions().is_sorted() && known_versions().contains(&DEFAULT_VERSION));
    }
}
