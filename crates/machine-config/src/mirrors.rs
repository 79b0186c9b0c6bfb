//! Image mirrors: from policies about repositories to containerd's settings for registries.

use std::collections::BTreeMap;

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};

use crate::{
    error::{Error, Result},
    fields::Fields,
    paths::MIRRORS_DIR,
    system::is_default,
};

/// Repositories that hold copies of the images under `source`, best first.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Mirror {
    pub source: String,
    pub mirrors: Vec<String>,
}

/// Where the images of one registry are pulled from.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub(crate) struct Registry {
    /// `host[/prefix]`, to which the repository's whole path is appended.
    mirrors: Vec<String>,
    #[serde(skip_serializing_if = "is_default")]
    never_contact_source: bool,
}

/// By the registry's host.
pub(crate) type Registries = BTreeMap<String, Registry>;

pub(crate) fn overlay(registries: &mut Registries, later: Registries) {
    for (host, added) in later {
        let registry = registries.entry(host).or_default();
        registry.never_contact_source |= added.never_contact_source;
        for mirror in added.mirrors {
            if !registry.mirrors.contains(&mirror) {
                registry.mirrors.push(mirror);
            }
        }
    }
}

/// One item of a list of mirrors.
pub(crate) struct Rule {
    pub place: String,
    pub mirror: Mirror,
    pub never_contact_source: bool,
}

pub(crate) fn read(spec: &mut Fields, list: &str, unused: &mut Vec<String>) -> Result<Registries> {
    let mut rules = Vec::new();
    for mut item in spec.objects(list)? {
        let place = item.path_of("mirrorSourcePolicy");
        let never_contact_source = match item.take::<String>("mirrorSourcePolicy")?.as_str() {
            "" | "AllowContactingSource" => false,
            "NeverContactSource" => true,
            _ => {
                return Err(Error::at(
                    place,
                    "must be AllowContactingSource or NeverContactSource",
                ));
            }
        };
        let mirror = Mirror {
            source: item.take("source")?,
            mirrors: item.take("mirrors")?,
        };
        rules.push(Rule {
            place: item.path_of("source"),
            mirror,
            never_contact_source,
        });
        unused.extend(item.unused("")?);
    }
    registries(rules, unused)
}

pub(crate) fn registries(mut rules: Vec<Rule>, unused: &mut Vec<String>) -> Result<Registries> {
    // The order of the rules means nothing, unlike that of the mirrors within one.
    rules.sort_by_key(|rule| (rule.mirror.source.clone(), rule.mirror.mirrors.clone()));
    let mut registries = Registries::new();
    for Rule {
        place,
        mirror: Mirror { source, mirrors },
        never_contact_source,
    } in rules
    {
        let is_wildcard = source.starts_with("*.");
        if !is_repository(source.trim_start_matches("*."))
            || !mirrors.iter().all(|m| is_repository(m))
        {
            return Err(Error::at(
                place,
                "a source and its mirrors must each be host[:port][/path]",
            ));
        }
        let (host, path) = split_host(&source);
        let mut usable = Vec::new();
        for mirror in &mirrors {
            match mirror.strip_suffix(path).filter(|_| !is_wildcard) {
                Some(prefix) => usable.push(prefix.to_owned()),
                None => unused.push(format!(
                    "{place} (mirror {mirror} of {source}: containerd needs one registry as the \
                     source, and a mirror that ends in the source's path)"
                )),
            }
        }
        if never_contact_source && (usable.is_empty() || !path.is_empty()) {
            let problem = "NeverContactSource needs a whole registry as its source, and a mirror";
            return Err(Error::at(place, problem));
        }
        if !usable.is_empty() {
            let registry = Registry {
                mirrors: usable,
                never_contact_source,
            };
            overlay(&mut registries, [(host.to_owned(), registry)].into());
        }
    }
    Ok(registries)
}

/// The host, and the path with its leading slash.
fn split_host(repository: &str) -> (&str, &str) {
    repository.split_at(repository.find('/').unwrap_or(repository.len()))
}

fn is_repository(text: &str) -> bool {
    let is_part = |part: &str, extra: &str| {
        part.starts_with(|c: char| c.is_ascii_alphanumeric())
            && part
                .chars()
                .all(|c| c.is_ascii_alphanumeric() || extra.contains(c))
    };
    let mut parts = text.split('/');
    text.len() <= 255
        && parts.next().is_some_and(|host| is_part(host, ".-:"))
        && parts.all(|part| is_part(part, ".-_"))
}

pub(crate) fn hosts_path(host: &str) -> String {
    format!("{MIRRORS_DIR}/{host}/hosts.toml")
}

#[derive(Serialize)]
struct HostsFile {
    #[serde(skip_serializing_if = "Option::is_none")]
    server: Option<String>,
    #[serde(flatten)]
    server_settings: Option<Host>,
    #[serde(skip_serializing_if = "IndexMap::is_empty")]
    host: IndexMap<String, Host>,
}

#[derive(Clone, Copy, Serialize)]
struct Host {
    capabilities: [&'static str; 1],
    override_path: bool,
}

impl Registry {
    pub(crate) fn hosts_file(&self) -> Result<String> {
        // Without `resolve`, a mirror serves pulls by digest only, as these policies promise.
        let settings = Host {
            capabilities: ["pull"],
            override_path: true,
        };
        let endpoint = |(host, prefix)| format!("https://{host}/v2{prefix}");
        let mut endpoints: Vec<_> = self
            .mirrors
            .iter()
            .map(|m| endpoint(split_host(m)))
            .collect();
        // containerd turns to `server` last, and to the registry itself only if there is none.
        let server = if self.never_contact_source {
            endpoints.pop()
        } else {
            None
        };
        let file = HostsFile {
            server_settings: server.as_ref().map(|_| settings),
            server,
            host: endpoints
                .into_iter()
                .map(|endpoint| (endpoint, settings))
                .collect(),
        };
        toml::to_string(&file).map_err(|error| Error::at("image mirrors", error))
    }
}
