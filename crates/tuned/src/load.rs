//! Follows includes and merges what they lead to, parents first.

use std::collections::{BTreeMap, BTreeSet};

use indexmap::IndexMap;

use crate::cmdline::is_cmdline_key;
use crate::expand::{Expander, Filling, Stop, is_hole};
use crate::facts::Fact;
use crate::ini::{self, Entry, Keys, Sections};
use crate::problem::{Location, Problem, quote};
use crate::{builtin, limits};

/// A user's profiles: name to text. They shadow hostel's own and the node's.
pub type Profiles = BTreeMap<String, String>;

/// Keys that say how and where a section applies. A child inherits those that it leaves out.
const INHERITED_CONTROLS: [&str; 6] = [
    "priority",
    "devices_udev_regex",
    "cpuinfo_regex",
    "uname_regex",
    "script_pre",
    "script_post",
];

/// A section after merging, before expansion.
#[derive(Default)]
pub(crate) struct Unit {
    pub plugin: String,
    pub enabled: bool,
    pub controls: Keys,
    pub keys: Keys,
    /// Scripts add up, where other keys replace one another.
    pub scripts: Vec<Entry>,
}

#[derive(Default)]
pub(crate) struct Merged {
    pub units: IndexMap<String, Unit>,
    /// A hole for each included profile whose text only the node has.
    pub unseen: String,
}

/// Checks a profile's name and syntax without following its includes.
pub fn check(name: &str, text: &str) -> Result<(), Problem> {
    if !is_profile_name(name) {
        return Err(
            Location::new(name, 0).problem("a name may have only letters, digits and `_.-`")
        );
    }
    let sections = ini::parse_profile(name, text)?;
    if sections.is_empty() {
        let message = "it is empty; put its text back, or remove the profile";
        return Err(Location::new(name, 0).problem(message));
    }
    // TuneD would pass over a misspelt `include`, and with it all that the parents set.
    let mut main = sections.get("main").into_iter().flatten();
    match main.find(|(key, _)| !["description", "include", "summary"].contains(&key.as_str())) {
        Some((_, entry)) => {
            Err((entry.at).problem("[main] may have only `include`, `summary` and `description`"))
        }
        None => Ok(()),
    }
}

/// The sections of a profile that may bear on its kernel arguments, in a form to compare.
pub fn boot_inputs(name: &str, text: &str) -> Result<Vec<String>, Problem> {
    let mut inputs = Vec::new();
    for (section, keys) in ini::parse_profile(name, text)? {
        if keys.contains_key("type") || !["sysctl", "sysfs", "vm", "modules"].contains(&&*section) {
            inputs.push(format!("[{section}]"));
            inputs.extend(keys.iter().map(|(key, it)| format!("{key}={}", it.text)));
        }
    }
    Ok(inputs)
}

/// The values of a profile's own `cmdline` keys, as they are written.
pub fn command_lines(name: &str, text: &str) -> Vec<String> {
    let keys = ini::parse_profile(name, text)
        .ok()
        .and_then(|mut it| it.shift_remove("bootloader"));
    let lines = keys
        .into_iter()
        .flatten()
        .filter(|(key, _)| is_cmdline_key(key));
    lines.map(|(_, entry)| entry.text).collect()
}

fn is_profile_name(name: &str) -> bool {
    let allowed = |c: char| c.is_ascii_alphanumeric() || "_.-".contains(c);
    name.len() <= 255 && name.chars().all(allowed) && !name.chars().all(|c| c == '.')
}

/// Merges the profiles in `names`, which spaces separate.
pub(crate) fn load(names: &str, custom: &Profiles, on: &mut Expander) -> Result<Merged, Problem> {
    let mut loader = Loader {
        custom,
        on,
        merged: Merged::default(),
        loaded: BTreeSet::new(),
        includes: 0,
        keys: 0,
    };
    if names.trim().is_empty() {
        return Err(Location::new(names, 0).problem("no profile is named"));
    }
    for name in names.split_whitespace() {
        loader.include(name, &Location::new(name, 0), 0)?;
    }
    Ok(loader.merged)
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Shelf {
    Custom,
    Stock,
}

struct Loader<'a, 'node> {
    custom: &'a Profiles,
    on: &'a mut Expander<'node>,
    merged: Merged,
    loaded: BTreeSet<(Shelf, String)>,
    includes: usize,
    keys: usize,
}

impl Loader<'_, '_> {
    fn include(&mut self, name: &str, from: &Location, depth: usize) -> Result<(), Problem> {
        self.includes += 1;
        if depth > limits::INCLUDE_DEPTH || self.includes > limits::INCLUDES {
            let (most, deepest) = (limits::INCLUDES, limits::INCLUDE_DEPTH);
            return Err(from.problem(format!("the limit is {most} includes, {deepest} deep")));
        }
        if name.contains(is_hole) {
            let hole = self.on.hole(self.on.needs(name), Filling::Anything, name);
            self.merge_unseen(hole);
            return Ok(());
        }
        let (name, optional) = name
            .strip_prefix('-')
            .map_or((name, false), |name| (name, true));
        // Each text is loaded once. That ends cycles, and lets a profile extend the stock
        // profile of its own name.
        let mut exists = false;
        for shelf in [Shelf::Custom, Shelf::Stock] {
            match self.text(shelf, name) {
                Ok(None) => {}
                Ok(Some(text)) if self.loaded.insert((shelf, name.to_owned())) => {
                    return self.load_text(name, shelf, &text, depth);
                }
                Ok(Some(_)) => exists = true,
                Err(_) => {
                    let hole = self.on.hole_for(Fact::Profile(name.to_owned()));
                    self.merge_unseen(hole);
                    return Ok(());
                }
            }
        }
        if exists || optional {
            return Ok(());
        }
        Err(from.problem(if builtin::ships_with_tuned(name) {
            format!(
                "{} is one of TuneD's stock profiles, and is not installed here",
                quote(name)
            )
        } else {
            format!("there is no profile named {}", quote(name))
        }))
    }

    fn text(&self, shelf: Shelf, name: &str) -> Result<Option<String>, Stop> {
        match (shelf, builtin::text(name)) {
            (Shelf::Custom, _) => Ok(self.custom.get(name).cloned()),
            (Shelf::Stock, Some(text)) => {
                let provider = self
                    .on
                    .ask(Fact::Provider)
                    .ok()
                    .flatten()
                    .filter(|name| is_profile_name(name));
                Ok(Some(text.replace(
                    "${i:PROVIDER}",
                    provider.as_deref().unwrap_or("none"),
                )))
            }
            (Shelf::Stock, None) if is_profile_name(name) => {
                self.on.ask(Fact::Profile(name.to_owned()))
            }
            (Shelf::Stock, None) => Ok(None),
        }
    }

    fn load_text(
        &mut self,
        name: &str,
        shelf: Shelf,
        text: &str,
        depth: usize,
    ) -> Result<(), Problem> {
        let mut sections = ini::parse_profile(name, text)?;
        self.keys += sections.values().map(|keys| keys.len() + 1).sum::<usize>();
        if self.keys > limits::KEYS {
            let message = format!("it and its parents have more than {} keys", limits::KEYS);
            return Err(Location::new(name, 0).problem(message));
        }
        let root = if shelf == Shelf::Custom {
            "/etc/tuned"
        } else {
            "/usr/lib/tuned"
        };
        place_in_directory(&mut sections, &format!("{root}/{name}"));
        if let Some(include) = sections
            .shift_remove("main")
            .and_then(|mut main| main.shift_remove("include"))
        {
            for parent in self
                .on
                .expand(&include.text, &include.at)?
                .split([',', ';'])
            {
                self.include(parent.trim(), &include.at, depth + 1)?;
            }
        }
        for (section, keys) in sections {
            let inherited = self.merged.units.entry(section.clone()).or_default();
            merge(inherited, &section, keys);
        }
        Ok(())
    }

    /// A profile that cannot be seen may override anything that came before it.
    fn merge_unseen(&mut self, hole: char) {
        self.merged.unseen.push(hole);
        self.on.unseen = Some(hole);
        for entry in self
            .merged
            .units
            .values_mut()
            .flat_map(|unit| unit.keys.values_mut())
        {
            entry.text = hole.into();
        }
    }
}

fn place_in_directory(sections: &mut Sections, directory: &str) {
    const MARK: &str = "${i:PROFILE_DIR}";
    for (key, entry) in sections.values_mut().flatten() {
        let escaped = format!("\\{MARK}");
        let pieces: Vec<_> = entry
            .text
            .split(&escaped)
            .map(|piece| piece.replace(MARK, directory))
            .collect();
        entry.text = pieces.join(&escaped);
        if key == "script" && !entry.text.starts_with('/') {
            entry.text = format!("{directory}/{}", entry.text);
        }
    }
}

fn merge(unit: &mut Unit, section: &str, mut keys: Keys) {
    let mut flag = |name: &str| {
        keys.shift_remove(name)
            .map(|entry| ["true", "True", "1"].contains(&&*entry.text))
    };
    let (replace, enabled) = (flag("replace"), flag("enabled"));
    let prepend = section == "variables" && flag("prepend") == Some(true);
    if replace == Some(true) {
        *unit = Unit::default();
    }
    unit.enabled = enabled.unwrap_or(true);
    unit.plugin = keys
        .shift_remove("type")
        .map_or_else(|| section.to_owned(), |entry| entry.text);
    unit.controls.shift_remove("devices");
    for control in INHERITED_CONTROLS.into_iter().chain(["devices"]) {
        unit.controls.extend(keys.shift_remove_entry(control));
    }
    if let Some(dropped) = keys.shift_remove("drop") {
        let dropped: BTreeSet<&str> = dropped.text.split([',', ';']).map(str::trim).collect();
        unit.keys.retain(|key, _| !dropped.contains(key.as_str()));
        unit.scripts.retain(|_| !dropped.contains("script"));
    }
    if section == "script" {
        unit.scripts.extend(keys.shift_remove("script"));
    }
    let inherited = unit.keys.len();
    unit.keys.extend(keys);
    if prepend {
        let mut new = unit.keys.split_off(inherited);
        new.append(&mut unit.keys);
        unit.keys = new;
    }
}
