//! What hostel leaves to Ignition: disks, RAID, file systems, groups, and the rarer fields of users.
//! It reaches only machines that run Ignition, and only at their first boot.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::error::{Error, Result};

/// Each list's section and name, and the field that tells its entries apart.
const LISTS: [(&str, &str, &str); 5] = [
    ("storage", "disks", "device"),
    ("storage", "raid", "name"),
    ("storage", "filesystems", "device"),
    ("passwd", "groups", "name"),
    ("passwd", "users", "name"),
];
/// hostel applies a user's other fields itself.
const USER_FIELDS: [&str; 6] = [
    "gecos",
    "noCreateHome",
    "noLogInit",
    "noUserGroup",
    "primaryGroup",
    "system",
];
const FORMATS: [&str; 6] = ["btrfs", "ext4", "none", "swap", "vfat", "xfs"];

/// By list and key, as Ignition 3.3 writes them. A later document replaces an entry whole.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct FirstBoot(BTreeMap<String, BTreeMap<String, Value>>);

impl FirstBoot {
    /// Whether `field`, a path as messages give it, is one of these.
    pub fn has_field(field: &str) -> bool {
        let (parent, name) = field.rsplit_once('.').unwrap_or_default();
        match parent.contains("passwd.users[") {
            true => USER_FIELDS.contains(&name),
            false => LISTS
                .iter()
                .any(|(section, list, _)| parent.ends_with(section) && name == *list),
        }
    }

    /// `config` is valid for Ignition 3.3, has no empty values, and is found at `path`.
    pub fn read(config: &Value, path: &str) -> Result<Self> {
        let mut found = Self::default();
        for (section, list, key) in LISTS {
            for (index, entry) in config[section][list]
                .as_array()
                .into_iter()
                .flatten()
                .enumerate()
            {
                let refuse = |field, problem: &str| {
                    Error::at(format!("{path}.{section}.{list}[{index}].{field}"), problem)
                };
                let name = entry[key].as_str().unwrap_or_default();
                let mut entry = entry.clone();
                if key == "device" && !name.starts_with('/') {
                    return Err(refuse(key, "must be an absolute path, such as /dev/vdb"));
                }
                if entry["format"]
                    .as_str()
                    .is_some_and(|it| !FORMATS.contains(&it))
                {
                    return Err(refuse(
                        "format",
                        &format!("must be one of {}", FORMATS.join(", ")),
                    ));
                }
                if let ("users", Some(fields)) = (list, entry.as_object_mut()) {
                    fields.retain(|field, value| {
                        USER_FIELDS.contains(&field.as_str()) && *value != false
                    });
                    if fields.is_empty() {
                        continue;
                    }
                }
                let entries = found.0.entry(list.to_owned()).or_default();
                if entries.insert(name.to_owned(), entry).is_some() {
                    return Err(refuse(key, "is listed twice"));
                }
            }
        }
        Ok(found)
    }

    pub fn overlay(&mut self, later: Self) {
        for (list, entries) in later.0 {
            self.0.entry(list).or_default().extend(entries);
        }
    }

    /// Adds these to a configuration that has all their users.
    pub fn add_to(&self, config: &mut Value) {
        for (section, list, key) in LISTS {
            let Some(entries) = self.0.get(list) else {
                continue;
            };
            match config[section][list].as_array_mut() {
                None => config[section][list] = json!(Vec::from_iter(entries.values())),
                Some(written) => {
                    for entry in written {
                        let more = entry[key].as_str().and_then(|name| entries.get(name));
                        for (field, value) in more.and_then(Value::as_object).into_iter().flatten()
                        {
                            entry[field] = value.clone();
                        }
                    }
                }
            }
        }
    }

    /// By a name such as `filesystems entry /dev/vdb`.
    pub fn named(&self) -> BTreeMap<String, &Value> {
        let lists = self.0.iter();
        lists
            .flat_map(|(list, entries)| {
                entries
                    .iter()
                    .map(move |(key, it)| (format!("{list} entry {key}"), it))
            })
            .collect()
    }
}
