//! The files and links that stand for systemd units, for nodes where Ignition does not run.

use std::collections::{BTreeMap, BTreeSet};

use crate::{
    ignition::is_unit_name,
    paths::UNITS_DIR,
    system::{Entry, Unit},
};

pub(crate) fn entries(units: &BTreeMap<String, Unit>) -> BTreeMap<String, Entry> {
    let mut entries = BTreeMap::new();
    for (name, unit) in units {
        let path = format!("{UNITS_DIR}/{name}");
        for (dropin, text) in &unit.dropins {
            entries.insert(
                format!("{path}.d/{dropin}"),
                Entry::file(text.as_ref(), 0o644),
            );
        }
        if unit.mask == Some(true) {
            entries.insert(path, Entry::link("/dev/null"));
        } else if let Some(text) = &unit.contents {
            for directory in enabled_in(unit) {
                entries.insert(
                    format!("{UNITS_DIR}/{directory}/{name}"),
                    Entry::link(&path),
                );
            }
            entries.insert(path, Entry::file(text.as_ref(), 0o644));
        }
    }
    entries
}

/// The links among [`entries`] that enable units. One line can ask for very many.
pub(crate) fn count_links(units: &BTreeMap<String, Unit>) -> usize {
    units.values().map(|unit| enabled_in(unit).len()).sum()
}

fn enabled_in(unit: &Unit) -> BTreeSet<String> {
    let is_enabled = unit.enabled == Some(true) && unit.mask != Some(true);
    let text = unit.contents.as_ref().filter(|_| is_enabled);
    text.map_or_else(BTreeSet::new, |text| install_directories(&text.text()))
}

/// Where `systemctl enable` would link the unit.
fn install_directories(text: &str) -> BTreeSet<String> {
    let lines = text
        .lines()
        .map(str::trim)
        .skip_while(|line| *line != "[Install]")
        .skip(1);
    let mut directories = BTreeSet::new();
    for (key, value) in lines
        .take_while(|l| !l.starts_with('['))
        .filter_map(|l| l.split_once('='))
    {
        let suffix = match key.trim() {
            "WantedBy" => "wants",
            "RequiredBy" => "requires",
            _ => continue,
        };
        let units = value.split_whitespace().filter(|unit| is_unit_name(unit));
        directories.extend(units.map(|unit| format!("{unit}.{suffix}")));
    }
    directories
}
