//! What a payload adds for a machine that boots from a plain image: programs, and a unit to run them.

use ignition_config::v3_3 as spec;
use serde_json::Value;

use crate::{
    error::{Error, Result},
    fields::typed,
    paths,
    system::{Contents, Entry, System, Unit},
};

pub const AGENT_SERVICE: &str = "hostel-node.service";
/// Says where the node's programs are.
pub const PROGRAMS_PATH: &str = "/etc/hostel/programs.json";
/// The path at which the Ignition server has a program, less the program's SHA-256.
pub const PROGRAMS_URL_PATH: &str = "/programs/";

/// With these, Flatcar and Fedora CoreOS would update and reboot a node without draining it.
const UPDATERS: [&str; 3] = [
    "locksmithd.service",
    "update-engine.service",
    "zincati.service",
];

/// The programs of a node. They are outside its revision.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Software {
    pub downloads: Vec<Download>,
    /// The contents of [`PROGRAMS_PATH`].
    pub index: Vec<u8>,
    /// The agent and its arguments.
    pub command: Vec<String>,
}

/// An executable file that is too large for the payload, which the Ignition server has.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Download {
    pub path: String,
    /// In hex digits.
    pub sha256: String,
}

/// Downloads, and how to ask for them.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Downloads {
    pub files: Vec<Download>,
    pub endpoint: String,
    pub authorization: Contents,
}

impl Software {
    pub(crate) fn add_to(&self, system: &mut System) {
        let index = Entry::file(self.index.clone(), 0o644);
        system.entries.insert(PROGRAMS_PATH.to_owned(), index);
        // The pool's drop-ins for it stay.
        let agent = system.units.entry(AGENT_SERVICE.to_owned()).or_default();
        agent.contents = Some(agent_unit(&self.command, &[]).into_bytes().into());
        agent.enabled = Some(true);
        for name in UPDATERS {
            let masked = Unit {
                mask: Some(true),
                ..Unit::default()
            };
            system.units.entry(name.to_owned()).or_insert(masked);
        }
    }
}

impl Download {
    pub fn url(&self, endpoint: &str) -> String {
        format!("https://{endpoint}{PROGRAMS_URL_PATH}{}", self.sha256)
    }
}

impl Downloads {
    pub fn to_files(&self) -> impl Iterator<Item = spec::File> {
        self.files.iter().map(|download| spec::File {
            contents: Some(spec::Resource {
                source: Some(download.url(&self.endpoint)),
                http_headers: Some(vec![spec::HttpHeadersItem {
                    name: "Authorization".to_owned(),
                    value: Some(self.authorization.text()),
                }]),
                verification: Some(spec::Verification {
                    hash: Some(format!("sha256-{}", download.sha256)),
                }),
                compression: None,
            }),
            mode: Some(0o755),
            overwrite: Some(true),
            ..spec::File::new(download.path.clone())
        })
    }

    /// Removes from an Ignition configuration what [`Self::to_files`] put there.
    pub fn take_from(config: &mut Value) -> Result<Self> {
        let mut taken = Self::default();
        let Some(Value::Array(files)) = config.pointer_mut("/storage/files") else {
            return Ok(taken);
        };
        let is_remote = |file: &mut Value| {
            file["contents"]["source"]
                .as_str()
                .is_some_and(|url| url.starts_with("https://"))
        };
        for file in files.extract_if(.., is_remote) {
            let spec::File { path, contents, .. } = typed(file, "payload")?;
            let path = paths::normalise(&path).map_err(|problem| Error::at(&path, problem))?;
            let (sha256, endpoint, authorization) = contents.and_then(parts).ok_or_else(|| {
                Error::at(
                    &path,
                    "is neither in the payload nor a checksummed program of the Ignition server",
                )
            })?;
            (taken.endpoint, taken.authorization) = (endpoint, authorization.into_bytes().into());
            taken.files.push(Download { path, sha256 });
        }
        Ok(taken)
    }
}

fn parts(contents: spec::Resource) -> Option<(String, String, String)> {
    let sha256 = contents
        .verification?
        .hash?
        .strip_prefix("sha256-")?
        .to_owned();
    let endpoint = (contents.source?.strip_prefix("https://")?)
        .strip_suffix(&format!("{PROGRAMS_URL_PATH}{sha256}"))?
        .to_owned();
    let authorization = contents.http_headers?.pop()?.value?;
    (hex::decode(&sha256).ok()?.len() == 32).then_some((sha256, endpoint, authorization))
}

/// The systemd unit that keeps `command` running, with `NAME=value` in its `environment`.
pub fn agent_unit(command: &[String], environment: &[String]) -> String {
    let words = |words: &[String]| Vec::from_iter(words.iter().map(|word| quoted(word))).join(" ");
    // KillMode leaves the containers' shims running when the agent restarts.
    format!(
        "[Unit]\nDescription=hostel node\nWants=network-online.target\nAfter=network-online.target\n\n\
         [Service]\nExecStartPre=-/sbin/modprobe -a overlay br_netfilter\nExecStart={}\nEnvironment={}\n\
         Restart=always\nRestartSec=5\nKillMode=process\nDelegate=yes\nTasksMax=infinity\nLimitNOFILE=1048576\n\n\
         [Install]\nWantedBy=multi-user.target\n",
        words(command),
        words(environment),
    )
}

/// One word of a unit file, in which systemd expands nothing.
fn quoted(word: &str) -> String {
    let escaped = word.replace('\\', r"\\").replace('"', "\\\"");
    format!("\"{}\"", escaped.replace('\n', r"\n").replace('%', "%%"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn paths_stay_single_words_in_the_service() {
        let command = ["/opt/my tools/hostel", "node"].map(str::to_owned);
        let unit = agent_unit(&command, &["HOSTEL_CACHE=/a\"b%h\nUser=x".to_owned()]);
        assert!(
            unit.contains("\nExecStart=\"/opt/my tools/hostel\" \"node\"\n"),
            "{unit}"
        );
        assert!(
            unit.contains(r#"Environment="HOSTEL_CACHE=/a\"b%%h\nUser=x""#),
            "{unit}"
        );
    }
}
