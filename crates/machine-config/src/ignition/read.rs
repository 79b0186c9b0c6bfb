//! Reading an Ignition configuration.

use std::collections::BTreeMap;

use ignition_config::{Warning, v3_3 as spec};
use serde_json::Value;

use super::{
    FirstBoot,
    contents::{Budget, decode},
    version_2,
};
use crate::{
    error::{Error, Result},
    fields::{is_empty, prune, typed},
    kernel::split_arguments,
    paths,
    system::{Account, Contents, Entry, EntryKind, System, Unit, User},
};

const VERSIONS: [&str; 7] = [
    "3.0.0", "3.1.0", "3.2.0", "3.3.0", "3.4.0", "3.5.0", "3.6.0",
];
const UNIT_TYPES: [&str; 11] = [
    "automount",
    "device",
    "mount",
    "path",
    "scope",
    "service",
    "slice",
    "socket",
    "swap",
    "target",
    "timer",
];

#[derive(Default)]
pub(crate) struct Read {
    pub system: System,
    /// Bytes to add to files that an earlier configuration defines.
    pub appends: BTreeMap<String, Contents>,
    /// The fields that were not acted on.
    pub unused: Vec<String>,
    /// The first of them that no version of Ignition has.
    pub unknown: Option<String>,
}

/// Reads the configuration found at `path` of some document.
pub(crate) fn read(mut value: Value, path: &str, budget: &mut Budget) -> Result<Read> {
    prune(&mut value, is_empty);
    if is_empty(&value) {
        return Ok(Read::default());
    }
    match value.pointer_mut("/ignition/version") {
        // Within 3.x fields were only added, and those after 3.3 are reported as unused.
        Some(version) if VERSIONS.iter().any(|known| version == known) => *version = "3.3.0".into(),
        Some(version) if version_2::VERSIONS.iter().any(|known| version == known) => {
            *version = "3.3.0".into();
            version_2::convert(&mut value, path)?;
        }
        _ => {
            return Err(Error::at(
                format!("{path}.ignition.version"),
                "must be 2.0.0 to 2.4.0, or 3.0.0 to 3.6.0",
            ));
        }
    }
    let config: spec::Config = typed(value.clone(), path)?;
    let mut reader = Reader {
        path,
        budget,
        read: Read::default(),
    };
    let unread = unread_keys(&value, path)?;
    if !unread.is_empty() {
        unread.iter().for_each(|key| reader.unused(key, true));
        value["ignition"]["version"] = "3.6.0".into();
        let mut unknown = unread_keys(&value, path)?.into_iter();
        let unknown = unknown.find(|key| !is_from_ignition_2(key));
        reader.read.unknown = unknown.map(|key| reader.place(&format!("{key:.200}")));
    }
    let mut known = serde_json::to_value(&config).unwrap_or_default();
    prune(&mut known, is_empty);
    reader.read.system.first_boot = FirstBoot::read(&known, path)?;
    reader.config(config)?;
    Ok(reader.read)
}

/// The keys that the version named in `config` does not have.
fn unread_keys(config: &Value, path: &str) -> Result<Vec<String>> {
    let (_, warnings) = ignition_config::Config::parse_str(&config.to_string())
        .map_err(|error| Error::at(path, error))?;
    let keys = warnings.into_iter().filter_map(|warning| match warning {
        Warning::UnusedKey(key) => Some(key.trim_start_matches("$.").to_owned()),
        _ => None,
    });
    Ok(keys.collect())
}

/// Many MachineConfigs still carry these from the time before they were converted.
fn is_from_ignition_2(key: &str) -> bool {
    key == "networkd" || (key.starts_with("storage.") && key.ends_with(".filesystem"))
}

struct Reader<'a> {
    path: &'a str,
    budget: &'a mut Budget,
    read: Read,
}

/// What files, directories and links have in common.
struct Node {
    field: String,
    path: String,
    user: Option<spec::NodeUser>,
    group: Option<spec::NodeGroup>,
}

fn numbered<T>(field: &str, items: Option<Vec<T>>) -> impl Iterator<Item = (String, T)> {
    items
        .into_iter()
        .flatten()
        .enumerate()
        .map(move |(i, item)| (format!("{field}[{i}]"), item))
}

impl Reader<'_> {
    fn place(&self, field: &str) -> String {
        format!("{}.{field}", self.path)
    }

    fn refuse(&self, field: &str, problem: impl ToString) -> Error {
        Error::at(self.place(field), problem)
    }

    fn unused(&mut self, field: &str, is_set: bool) {
        if is_set {
            self.read.unused.push(self.place(field));
        }
    }

    fn config(&mut self, config: spec::Config) -> Result<()> {
        let spec::Config {
            ignition,
            kernel_arguments,
            passwd,
            storage,
            systemd,
        } = config;
        self.unused("ignition.config", ignition.config.is_some());
        self.unused("ignition.proxy", ignition.proxy.is_some());
        self.unused("ignition.security", ignition.security.is_some());
        self.unused("ignition.timeouts", ignition.timeouts.is_some());
        if let Some(arguments) = kernel_arguments {
            self.unused(
                "kernelArguments.shouldNotExist",
                arguments.should_not_exist.is_some(),
            );
            for (field, text) in numbered("kernelArguments.shouldExist", arguments.should_exist) {
                let split = split_arguments(&text).map_err(|p| self.refuse(&field, p))?;
                self.read.system.kernel_arguments.extend(split);
            }
        }
        if let Some(passwd) = passwd {
            self.unused("passwd.groups", passwd.groups.is_some());
            numbered("passwd.users", passwd.users).try_for_each(|(f, user)| self.user(&f, user))?;
        }
        if let Some(storage) = storage {
            self.storage(storage)?;
        }
        numbered("systemd.units", systemd.and_then(|systemd| systemd.units))
            .try_for_each(|(field, unit)| self.unit(&field, unit))
    }

    fn storage(&mut self, storage: spec::Storage) -> Result<()> {
        if storage.luks.is_some() {
            let problem = "hostel does not encrypt disks, and will not leave them unencrypted \
                           unasked; encrypt them on the platform and remove this";
            return Err(self.refuse("storage.luks", problem));
        }
        self.unused("storage.disks", storage.disks.is_some());
        self.unused("storage.filesystems", storage.filesystems.is_some());
        self.unused("storage.raid", storage.raid.is_some());
        for (field, file) in numbered("storage.files", storage.files) {
            self.file(field, file)?;
        }
        for (field, directory) in numbered("storage.directories", storage.directories) {
            let spec::Directory {
                path,
                user,
                group,
                mode,
                overwrite,
            } = directory;
            self.unused(&format!("{field}.overwrite"), overwrite == Some(true));
            let mode = self.mode(&field, mode.unwrap_or(0o755))?;
            self.insert(
                Node {
                    field,
                    path,
                    user,
                    group,
                },
                EntryKind::Directory { mode },
            )?;
        }
        for (field, link) in numbered("storage.links", storage.links) {
            let spec::Link {
                path,
                user,
                group,
                target,
                hard,
                overwrite,
            } = link;
            self.unused(&format!("{field}.overwrite"), overwrite == Some(false));
            if hard == Some(true) {
                return Err(self.refuse(&format!("{field}.hard"), "use a symbolic link"));
            }
            let usable = |t: &String| (1..=1024).contains(&t.len()) && !t.contains('\0');
            let target = target.filter(usable).ok_or_else(|| {
                self.refuse(
                    &format!("{field}.target"),
                    "must be a path of at most 1024 bytes",
                )
            })?;
            self.insert(
                Node {
                    field,
                    path,
                    user,
                    group,
                },
                EntryKind::Link { target },
            )?;
        }
        Ok(())
    }

    fn file(&mut self, field: String, file: spec::File) -> Result<()> {
        let spec::File {
            path,
            user,
            group,
            mode,
            overwrite,
            contents,
            append,
        } = file;
        let contents = contents.filter(|contents| contents.source.is_some());
        let only_appends = contents.is_none() && append.is_some();
        let first = contents.map(|contents| (format!("{field}.contents"), contents));
        let mut bytes = Vec::new();
        for (field, part) in first
            .into_iter()
            .chain(numbered(&format!("{field}.append"), append))
        {
            bytes.extend(decode(&part, &self.place(&field), self.budget)?);
        }
        if only_appends {
            self.unused(&format!("{field}.mode"), mode.is_some());
            self.unused(&format!("{field}.user"), user.is_some());
            self.unused(&format!("{field}.group"), group.is_some());
            let path = self.new_path(&field, &path)?;
            self.read.appends.insert(path, bytes.into());
            return Ok(());
        }
        self.unused(&format!("{field}.overwrite"), overwrite == Some(false));
        let mode = self.mode(&field, mode.unwrap_or(0o644))?;
        let kind = EntryKind::File {
            contents: bytes.into(),
            mode,
        };
        self.insert(
            Node {
                field,
                path,
                user,
                group,
            },
            kind,
        )
    }

    fn mode(&self, field: &str, mode: i64) -> Result<u32> {
        u32::try_from(mode)
            .ok()
            .filter(|mode| *mode <= 0o777)
            .ok_or_else(|| {
                let problem = "must be permission bits up to 0777; write 0644 or, in decimal, 420";
                self.refuse(&format!("{field}.mode"), problem)
            })
    }

    fn new_path(&self, field: &str, path: &str) -> Result<String> {
        let field = format!("{field}.path");
        let path = paths::normalise(path).map_err(|problem| self.refuse(&field, problem))?;
        if self.read.system.entries.contains_key(&path) || self.read.appends.contains_key(&path) {
            return Err(self.refuse(&field, format!("{path} is listed twice")));
        }
        Ok(path)
    }

    fn insert(&mut self, node: Node, kind: EntryKind) -> Result<()> {
        let Node {
            field,
            path,
            user,
            group,
        } = node;
        let path = self.new_path(&field, &path)?;
        let user = self.account(&format!("{field}.user"), user.map(|u| (u.id, u.name)))?;
        let group = self.account(&format!("{field}.group"), group.map(|g| (g.id, g.name)))?;
        self.read
            .system
            .entries
            .insert(path, Entry { kind, user, group });
        Ok(())
    }

    fn account(
        &self,
        field: &str,
        given: Option<(Option<i64>, Option<String>)>,
    ) -> Result<Option<Account>> {
        let (id, name) = given.unwrap_or_default();
        match (id.map(u32::try_from), name.as_deref()) {
            (None | Some(Ok(0)), None | Some("" | "root")) => Ok(None),
            (Some(Ok(id)), None | Some("")) if id < u32::MAX => Ok(Some(Account::Id(id))),
            (None, Some(name)) if is_account_name(name) => Ok(Some(Account::Name(name.into()))),
            _ => Err(self.refuse(field, "must have either a valid id or a valid name")),
        }
    }

    fn unit(&mut self, field: &str, unit: spec::Unit) -> Result<()> {
        let spec::Unit {
            name,
            contents,
            dropins,
            enabled,
            mask,
        } = unit;
        if !is_unit_name(&name) {
            let problem = "must be a unit's name, such as example.service";
            return Err(self.refuse(&format!("{field}.name"), problem));
        }
        let contents = contents.filter(|text| !text.is_empty());
        let contents = contents.map(|text| self.text(field, text)).transpose()?;
        let mut unit = Unit {
            contents,
            enabled,
            mask,
            dropins: BTreeMap::new(),
        };
        for (field, dropin) in numbered(&format!("{field}.dropins"), dropins) {
            let text = self.text(&field, dropin.contents.unwrap_or_default())?;
            let well_named = is_file_name(&dropin.name) && dropin.name.ends_with(".conf");
            if !well_named || unit.dropins.insert(dropin.name, text).is_some() {
                let problem = "must be a file name that ends in .conf, and be listed once";
                return Err(self.refuse(&format!("{field}.name"), problem));
            }
        }
        match self.read.system.units.insert(name, unit) {
            Some(_) => Err(self.refuse(&format!("{field}.name"), "is listed twice")),
            None => Ok(()),
        }
    }

    fn text(&mut self, field: &str, text: String) -> Result<Contents> {
        self.budget.spend(text.len(), &self.place(field))?;
        Ok(text.into_bytes().into())
    }

    fn user(&mut self, field: &str, given: spec::User) -> Result<()> {
        if !is_account_name(&given.name) || self.read.system.users.contains_key(&given.name) {
            let problem = "must be a valid user name, and be listed once";
            return Err(self.refuse(&format!("{field}.name"), problem));
        }
        if given.should_exist == Some(false) {
            let problem = "hostel does not delete users; leave the user out of the machine's image";
            return Err(self.refuse(&format!("{field}.shouldExist"), problem));
        }
        for (name, is_set) in [
            ("gecos", given.gecos.is_some()),
            ("noCreateHome", given.no_create_home == Some(true)),
            ("noLogInit", given.no_log_init == Some(true)),
            ("noUserGroup", given.no_user_group == Some(true)),
            ("primaryGroup", given.primary_group.is_some()),
            ("system", given.system == Some(true)),
        ] {
            self.unused(&format!("{field}.{name}"), is_set);
        }
        let mut user = User {
            groups: given.groups.into_iter().flatten().collect(),
            password_hash: given.password_hash.map(|hash| hash.into_bytes().into()),
            uid: given.uid,
            home: given.home_dir,
            shell: given.shell,
            ..User::default()
        };
        given
            .ssh_authorized_keys
            .iter()
            .flatten()
            .for_each(|keys| user.authorize(keys));
        self.read.system.users.insert(given.name, user);
        Ok(())
    }
}

fn is_account_name(name: &str) -> bool {
    name.len() <= 32
        && name.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_')
        && name
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || "_-.".contains(c))
}

fn is_file_name(name: &str) -> bool {
    name.len() <= 200
        && name
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || ":-_.@\\".contains(c))
}

pub(crate) fn is_unit_name(name: &str) -> bool {
    let typed = |(stem, suffix): (&str, &str)| !stem.is_empty() && UNIT_TYPES.contains(&suffix);
    is_file_name(name) && name.rsplit_once('.').is_some_and(typed)
}
