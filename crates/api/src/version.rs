//! Kubernetes versions, and the `release.image` values that name them.

use std::{fmt, str::FromStr};

use jiff::civil::{Date, date};
use serde::{Deserialize, Serialize};

/// How many minor versions a kubelet may be behind its API server.
pub const MAX_SKEW: u32 = 3;

/// What new clusters get, where the pinned packages of the local mode do not decide.
pub const IN_SUPPORT: KubeVersion = KubeVersion::new(1, 36, 4);

/// A Kubernetes release. Written without the leading `v`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct KubeVersion {
    pub major: u32,
    pub minor: u32,
    pub patch: u32,
}

impl KubeVersion {
    pub const fn new(major: u32, minor: u32, patch: u32) -> Self {
        Self {
            major,
            minor,
            patch,
        }
    }

    /// The last day on which the Kubernetes project patches this minor version, for those still to end.
    pub fn end_of_life(self) -> Option<Date> {
        match self.minor {
            35 => Some(date(2027, 2, 28)),
            36 => Some(date(2027, 6, 28)),
            37 => Some(date(2027, 10, 28)),
            _ => None,
        }
    }

    pub fn has_ended(self, today: Date) -> bool {
        self.minor <= 34 || self.end_of_life().is_some_and(|end| today > end)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ReleaseError {
    #[error(
        "{0:?} is not a Kubernetes version; write one like 1.34.3, or an image repository tagged \
         with one, like mirror.example/k8s:v1.34.3"
    )]
    NotAVersion(String),
    #[error(
        "{0:?} looks like an OpenShift release, and hostel hosts upstream Kubernetes; write a \
         Kubernetes version like 1.34.3"
    )]
    OpenShift(String),
}

impl FromStr for KubeVersion {
    type Err = ReleaseError;

    fn from_str(text: &str) -> Result<Self, ReleaseError> {
        let number = |part: &str| part.parse::<u32>().ok().filter(|n| n.to_string() == part);
        let digits = text.strip_prefix('v').unwrap_or(text);
        match digits.split('.').map(number).collect::<Vec<_>>()[..] {
            [Some(1), Some(minor), Some(patch)] => Ok(Self::new(1, minor, patch)),
            [Some(4 | 5), Some(_), ..] => Err(ReleaseError::OpenShift(text.to_owned())),
            _ => Err(ReleaseError::NotAVersion(text.to_owned())),
        }
    }
}

impl fmt::Display for KubeVersion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}.{}", self.major, self.minor, self.patch)
    }
}

impl TryFrom<String> for KubeVersion {
    type Error = ReleaseError;

    fn try_from(text: String) -> Result<Self, ReleaseError> {
        text.parse()
    }
}

impl From<KubeVersion> for String {
    fn from(version: KubeVersion) -> Self {
        version.to_string()
    }
}

/// A parsed `release.image`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Release {
    pub version: KubeVersion,
    /// Where the images are, if not in the Kubernetes project's registry.
    pub repository: Option<String>,
}

impl FromStr for Release {
    type Err = ReleaseError;

    fn from_str(image: &str) -> Result<Self, ReleaseError> {
        let (repository, tag) = match image.rsplit_once(':') {
            Some((repository, tag)) if !repository.is_empty() => (Some(repository), tag),
            _ => (None, image),
        };
        match tag.parse() {
            Ok(version) => Ok(Self {
                version,
                repository: repository.map(str::to_owned),
            }),
            Err(ReleaseError::NotAVersion(_)) if !image.contains("ocp-release") => {
                Err(ReleaseError::NotAVersion(image.to_owned()))
            }
            Err(_) => Err(ReleaseError::OpenShift(image.to_owned())),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_promised_spelling_names_the_same_version() {
        for image in ["1.34.3", "v1.34.3", "mirror.example:5000/k8s:v1.34.3"] {
            assert_eq!(
                image.parse::<Release>().unwrap().version,
                KubeVersion::new(1, 34, 3)
            );
        }
    }

    #[test]
    fn other_text_is_refused_with_the_right_explanation() {
        for image in [
            "",
            "1.34",
            "1.34.03",
            "1.34.+3",
            "k8s:latest",
            ":1.34.3",
            "1.34.3.1",
        ] {
            assert_eq!(
                image.parse::<Release>(),
                Err(ReleaseError::NotAVersion(image.into()))
            );
        }
        for image in [
            "4.21.5",
            "r.example/x:4.21.5-multi",
            "r.example/ocp-release@sha256:ab",
        ] {
            assert_eq!(
                image.parse::<Release>(),
                Err(ReleaseError::OpenShift(image.into()))
            );
        }
    }
}
