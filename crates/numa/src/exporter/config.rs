//! The file that the operator writes for a pool's exporters.

use std::{
    fs::File,
    io::Read,
    path::{Path, PathBuf},
};

use hostel_tuned::matches_wildcard;
use serde::{Deserialize, Serialize};

const VERSION: u32 = 1;
/// What a ConfigMap can hold.
const MAX_BYTES: u64 = 1 << 20;

#[derive(Debug, thiserror::Error)]
#[error("{}: {problem}", path.display())]
pub struct ConfigError {
    path: PathBuf,
    problem: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default, deny_unknown_fields)]
pub struct Config {
    pub(crate) version: u32,
    pub(crate) kubelet: TopologyManager,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(crate) pod_exclude: Vec<PodPattern>,
}

/// The part of a kubelet's configuration that a scheduler has to know.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct TopologyManager {
    #[serde(rename = "topologyManagerPolicy")]
    pub(crate) policy: String,
    #[serde(rename = "topologyManagerScope")]
    pub(crate) scope: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct PodPattern {
    pub namespace_pattern: String,
    pub name_pattern: String,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            version: VERSION,
            kubelet: TopologyManager::default(),
            pod_exclude: Vec::new(),
        }
    }
}

impl Default for TopologyManager {
    fn default() -> Self {
        Self {
            policy: "none".to_owned(),
            scope: "container".to_owned(),
        }
    }
}

impl TopologyManager {
    /// From the fields of a KubeletConfiguration.
    pub(crate) fn of(kubelet: &serde_json::Value) -> Self {
        let default = Self::default();
        let field = |name: &str| {
            kubelet[name]
                .as_str()
                .filter(|it| !it.is_empty())
                .map(str::to_owned)
        };
        Self {
            policy: field("topologyManagerPolicy").unwrap_or(default.policy),
            scope: field("topologyManagerScope").unwrap_or(default.scope),
        }
    }
}

impl Config {
    pub fn read(path: &Path) -> Result<Self, ConfigError> {
        let mut text = String::new();
        File::open(path)
            .and_then(|file| file.take(MAX_BYTES + 1).read_to_string(&mut text))
            .map_err(|error| error.to_string())
            .and_then(|_| Self::parse(&text))
            .map_err(|problem| ConfigError {
                path: path.to_owned(),
                problem,
            })
    }

    fn parse(text: &str) -> Result<Self, String> {
        if text.len() as u64 > MAX_BYTES {
            return Err("it is larger than 1 MiB".to_owned());
        }
        let documents: Vec<Option<Self>> =
            serde_saphyr::from_multiple(text).map_err(|error| error.to_string())?;
        let mut documents = documents.into_iter().flatten();
        match (documents.next().unwrap_or_default(), documents.next()) {
            (_, Some(_)) => Err("it has more than one document".to_owned()),
            (config, _) if config.version > VERSION => {
                Err("it is from a later release of hostel; use that release's image".to_owned())
            }
            (config, _) => Ok(config),
        }
    }

    pub(super) fn excludes(&self, namespace: &str, name: &str) -> bool {
        self.pod_exclude.iter().any(|it| {
            matches_wildcard(&it.namespace_pattern, namespace)
                && matches_wildcard(&it.name_pattern, name)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_is_read_however_it_was_saved() {
        let clean = "kubelet:\n  topologyManagerScope: pod\n";
        let expected = Config::parse(clean).unwrap();
        assert_eq!(
            (&*expected.kubelet.policy, &*expected.kubelet.scope),
            ("none", "pod")
        );
        for text in [
            format!("\u{feff}# a comment\n---\n{clean}---\n").replace('\n', "\r\n"),
            serde_json::to_string(&expected).unwrap(),
        ] {
            assert_eq!(Config::parse(&text).as_ref(), Ok(&expected));
        }
        assert_eq!(Config::parse(""), Ok(Config::default()));
    }

    #[test]
    fn what_would_be_ignored_is_refused() {
        for (text, problem) in [
            ("version: 2", "later release"),
            ("podExcludes: []", "podExcludes"),
            ("version: 1\n---\nversion: 1", "more than one"),
        ] {
            let message = Config::parse(text).unwrap_err();
            assert!(message.contains(problem), "{message}");
        }
    }
}

#[cfg(test)]
mod released {
    use hostel_testkit::released::{path, text};

    use super::*;

    #[test]
    fn the_configuration_opens_whole() {
        let config = Config::read(&path("numa-exporter.yaml")).unwrap();
        let frozen = serde_saphyr::from_str(&text("numa-exporter.yaml")).unwrap();
        hostel_testkit::released::assert_keeps(&serde_json::json!(config), &frozen);
    }
}
