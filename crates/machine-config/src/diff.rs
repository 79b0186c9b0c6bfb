//! How two configurations differ, in words that never include a file's contents.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
};

use crate::{
    config::NodeConfig,
    system::{Entry, EntryKind},
};

/// One difference, such as `file /etc/motd changed (contents, mode)`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Change(String);

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl NodeConfig {
    /// What going from this to `new` changes. Empty exactly if the two are equal.
    pub fn diff(&self, new: &Self) -> Vec<Change> {
        // Destructured so that a new field does not compile until it is compared.
        let Self {
            version: _,
            system,
            kubelet,
            runtime_log_level,
            registries,
            proxy,
            pull_secret_name,
            trust_bundle_name,
            real_time_kernel,
            refresh,
        } = self;
        let mut changes = Vec::new();
        for (path, before, after) in differing(&system.entries, &new.system.entries) {
            changes.push(entry_change(path, before, after));
        }
        changes.extend(named("unit", &system.units, &new.system.units));
        changes.extend(named("user", &system.users, &new.system.users));
        changes.extend(argument_changes(
            &system.kernel_arguments,
            &new.system.kernel_arguments,
        ));
        if *real_time_kernel != new.real_time_kernel {
            let kind = if new.real_time_kernel {
                "realtime"
            } else {
                "default"
            };
            changes.push(format!("kernel type changed to {kind}"));
        }
        let first_boot = [system, &new.system].map(|it| it.first_boot.named());
        changes.extend(named("Ignition's", &first_boot[0], &first_boot[1]));
        changes.extend(named("kubelet setting", kubelet, &new.kubelet));
        changes.extend(named("mirrors of registry", registries, &new.registries));
        for (what, before, after) in [
            (
                "container runtime log level",
                runtime_log_level,
                &new.runtime_log_level,
            ),
            ("pull secret", pull_secret_name, &new.pull_secret_name),
            ("trust bundle", trust_bundle_name, &new.trust_bundle_name),
            ("annotation hostel.dev/refresh", refresh, &new.refresh),
        ] {
            if before != after {
                let [before, after] = [before, after].map(|v| v.as_deref().unwrap_or("none"));
                changes.push(format!("{what} changed from {before} to {after}"));
            }
        }
        if *proxy != new.proxy {
            changes.push("proxy changed".to_owned());
        }
        changes.into_iter().map(Change).collect()
    }
}

type Difference<'a, T> = (&'a String, Option<&'a T>, Option<&'a T>);

fn differing<'a, T: PartialEq + 'a, M>(old: M, new: M) -> Vec<Difference<'a, T>>
where
    M: IntoIterator<Item = (&'a String, &'a T)>,
{
    let [old, new] = [old, new].map(BTreeMap::from_iter);
    let names: BTreeSet<_> = old.keys().chain(new.keys()).copied().collect();
    let pairs = names
        .into_iter()
        .map(|name| (name, old.get(name).copied(), new.get(name).copied()));
    pairs.filter(|(_, before, after)| before != after).collect()
}

fn verb<T>(before: Option<T>, after: Option<T>) -> &'static str {
    match (before, after) {
        (None, _) => "added",
        (_, None) => "removed",
        _ => "changed",
    }
}

fn named<'a, T: PartialEq + 'a, M>(noun: &str, old: M, new: M) -> Vec<String>
where
    M: IntoIterator<Item = (&'a String, &'a T)>,
{
    let describe = |(name, before, after)| format!("{noun} {name} {}", verb(before, after));
    differing(old, new).into_iter().map(describe).collect()
}

fn entry_change(path: &str, before: Option<&Entry>, after: Option<&Entry>) -> String {
    let noun = |entry: &Entry| match entry.kind {
        EntryKind::File { .. } => "file",
        EntryKind::Directory { .. } => "directory",
        EntryKind::Link { .. } => "link",
    };
    let (Some(before), Some(after)) = (before, after) else {
        return format!(
            "{} {path} {}",
            before.or(after).map_or("file", noun),
            verb(before, after)
        );
    };
    if noun(before) != noun(after) {
        return format!("{} {path} becomes a {}", noun(before), noun(after));
    }
    let mode = |entry: &Entry| match entry.kind {
        EntryKind::File { mode, .. } | EntryKind::Directory { mode } => Some(mode),
        EntryKind::Link { .. } => None,
    };
    let aspects = [
        ("contents", before.contents() != after.contents()),
        (
            "target",
            mode(before).is_none() && before.kind != after.kind,
        ),
        ("mode", mode(before) != mode(after)),
        (
            "owner",
            (&before.user, &before.group) != (&after.user, &after.group),
        ),
    ];
    let aspects: Vec<_> = aspects
        .iter()
        .filter(|(_, differs)| *differs)
        .map(|a| a.0)
        .collect();
    format!("{} {path} changed ({})", noun(after), aspects.join(", "))
}

fn argument_changes(old: &[String], new: &[String]) -> Vec<String> {
    let mut added = new.to_vec();
    let mut changes = Vec::new();
    for argument in old {
        match added.iter().position(|other| other == argument) {
            Some(index) => drop(added.remove(index)),
            None => changes.push(format!("kernel argument {argument} removed")),
        }
    }
    changes.extend(
        added
            .iter()
            .map(|argument| format!("kernel argument {argument} added")),
    );
    if changes.is_empty() && old != new {
        changes.push("order of the kernel arguments changed".to_owned());
    }
    changes
}
