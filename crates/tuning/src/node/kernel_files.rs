//! The `sysctl`, `sysfs` and `vm` plug-ins, which all write to the kernel's files.

use std::collections::{BTreeMap, BTreeSet};
use std::io;

use hostel_api::tuned::SettingState;

use super::apply::{SHARED, Wanted};
use super::report::SettingOutcome;
use super::system::{Kernel, System};
use super::undo::Undo;

const HUGE_PAGES: &str = "/sys/kernel/mm/transparent_hugepage";

fn vm_file(name: &str) -> Option<&'static str> {
    match name {
        "transparent_hugepages" | "transparent_hugepage" => Some("enabled"),
        "transparent_hugepage.defrag" => Some("defrag"),
        _ => None,
    }
}

pub(super) fn is_vm_setting(name: &str) -> bool {
    vm_file(name).is_some()
}

/// Applies `settings`, and restores whatever an earlier profile changed and this one does not.
/// With `system_wins`, a sysctl that the machine's own configuration sets otherwise is left alone.
pub(super) fn apply(
    system: &dyn System,
    settings: &[Wanted],
    system_wins: bool,
) -> io::Result<Vec<SettingOutcome>> {
    let configured = if system_wins {
        configured_sysctls(system)
    } else {
        BTreeMap::new()
    };
    let targets: Vec<_> = settings
        .iter()
        .map(|wanted| paths(system, wanted, &configured))
        .collect();
    let kept: BTreeSet<&String> = targets.iter().flatten().flatten().collect();

    let mut undo = Undo::load(system)?;
    let (stay, go): (Vec<_>, Vec<_>) = undo
        .originals
        .drain(..)
        .partition(|(path, _)| kept.contains(path));
    undo.originals.extend(stay);
    for (path, original) in go.iter().rev() {
        let is_back = system
            .read(path)
            .is_ok_and(|text| chosen(&text) == original);
        if !is_back && let Err(error) = system.set(path, original) {
            tracing::warn!("cannot restore {path} to {original}: {error}");
        }
    }
    if !go.is_empty() {
        undo.save(system)?;
    }

    let mut fates = Vec::new();
    for (wanted, paths) in settings.iter().zip(&targets) {
        let mut outcome = SettingOutcome::refused(
            paths
                .as_ref()
                .err()
                .map_or("no file matches", String::as_str),
        );
        for (index, path) in paths.iter().flatten().enumerate() {
            let next = write(system, &mut undo, path, wanted.value)?;
            if index == 0 || outcome.0 == SettingState::Applied {
                outcome = next;
            }
        }
        fates.push(outcome);
    }
    Ok(fates)
}

fn paths(
    system: &dyn System,
    wanted: &Wanted,
    configured: &BTreeMap<String, (String, String)>,
) -> Result<Vec<String>, String> {
    let (path, root) = match (wanted.plugin(), vm_file(wanted.name())) {
        ("vm", Some(file)) => (format!("{HUGE_PAGES}/{file}"), "/sys/"),
        ("sysctl", _) => (sysctl_path(wanted.name()), "/proc/sys/"),
        _ => (wanted.name().to_owned(), "/sys/"),
    };
    if !path.starts_with(root)
        || path
            .split('/')
            .skip(1)
            .any(|part| ["", ".", ".."].contains(&part))
    {
        return Err(format!("it is not a plain path below {root}"));
    }
    let paths = system.find(&path);
    if system.kernel() == Kernel::Shared
        && !(is_namespaced(&path) && paths.iter().all(|path| is_namespaced(path)))
    {
        return Err(SHARED.to_owned());
    }
    match configured.get(&path) {
        Some((value, file)) if !same(value, wanted.value.trim_start_matches(['<', '>'])) => {
            Err(format!(
                "{file} sets it to {value}; set operand.tunedConfig.reapply_sysctl to false to override that"
            ))
        }
        _ => Ok(paths),
    }
}

/// Dots and slashes change places, so that `net.ipv4.conf.eth0/100.rp_filter` names a VLAN.
fn sysctl_path(name: &str) -> String {
    let is_a_path_already = name
        .find(['.', '/'])
        .is_some_and(|index| name[index..].starts_with('/'));
    let swap = |c| match c {
        '.' if !is_a_path_already => '/',
        '/' if !is_a_path_already => '.',
        other => other,
    };
    format!("/proc/sys/{}", name.chars().map(swap).collect::<String>())
}

/// Whether a sysctl belongs to the network namespace. Most of `net` does, but some kernels let a
/// namespace write these few, which are everyone's.
fn is_namespaced(path: &str) -> bool {
    const GLOBAL: &str = "netfilter/nf_conntrack_max netfilter/nf_conntrack_buckets netfilter/nf_conntrack_expect_max \
        netfilter/nf_hooks_lwtunnel netfilter/nf_log_all_netns nf_conntrack_max ipv4/tcp_allowed_congestion_control \
        ipv4/tcp_mem ipv4/udp_mem";
    const OWN_IN_CORE: [&str; 3] = ["somaxconn", "txrehash", "xfrm_"];
    let Some(name) = path.strip_prefix("/proc/sys/net/") else {
        return false;
    };
    match name.strip_prefix("core/") {
        Some(name) => OWN_IN_CORE.iter().any(|own| name.starts_with(own)),
        None => !GLOBAL.split(' ').any(|global| global == name),
    }
}

/// Path to value and the file that sets it, in the order that `sysctl --system` reads them.
fn configured_sysctls(system: &dyn System) -> BTreeMap<String, (String, String)> {
    let by_name = ["/run/sysctl.d", "/etc/sysctl.d"]
        .into_iter()
        .flat_map(|directory| {
            let names = system
                .list(directory)
                .into_iter()
                .filter(|name| name.ends_with(".conf"));
            names.map(move |name| (name.clone(), format!("{directory}/{name}")))
        });
    let mut configured = BTreeMap::new();
    for file in by_name
        .collect::<BTreeMap<_, _>>()
        .into_values()
        .chain(["/etc/sysctl.conf".to_owned()])
    {
        let text = system.read(&file).unwrap_or_default();
        let lines = text
            .lines()
            .map(str::trim)
            .filter(|line| !line.starts_with(['#', ';']));
        for (name, value) in lines.filter_map(|line| line.split_once('=')) {
            configured.insert(
                sysctl_path(name.trim().trim_start_matches('-')),
                (value.trim().to_owned(), file.clone()),
            );
        }
    }
    configured
}

/// Fails only if the original value cannot be put on record.
fn write(
    system: &dyn System,
    undo: &mut Undo,
    path: &str,
    value: &str,
) -> io::Result<SettingOutcome> {
    let current = match system.read(path) {
        Ok(text) => chosen(&text).to_owned(),
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            return Ok(SettingOutcome::refused(
                "this node's kernel has no such setting",
            ));
        }
        Err(error) => {
            return Ok(SettingOutcome::refused(format!(
                "it cannot be read, so it could not be restored: {error}"
            )));
        }
    };
    let original = undo.originals.get(path).unwrap_or(&current).clone();
    let target = bounded(value, &original);
    if !same(&current, target) {
        if undo
            .originals
            .insert(path.to_owned(), original.clone())
            .is_none()
        {
            undo.save(system)?;
        }
        if let Err(error) = system.set(path, target) {
            return Ok(SettingOutcome::refused(format!(
                "the kernel does not take it: {error}"
            )));
        }
        let now = system.read(path).unwrap_or_default();
        if !same(chosen(&now), target) {
            return Ok(SettingOutcome::refused(format!(
                "the kernel made it {}",
                chosen(&now)
            )));
        }
    }
    Ok(if system.kernel() == Kernel::Simulated {
        SettingOutcome::applied("simulated")
    } else {
        SettingOutcome::APPLIED
    })
}

/// `>n` means at least n, and `<n` at most.
fn bounded<'a>(value: &'a str, original: &'a str) -> &'a str {
    let Some(bound) = value.strip_prefix(['<', '>']) else {
        return value;
    };
    match (bound.trim().parse::<i128>(), original.parse::<i128>()) {
        (Ok(limit), Ok(found)) if (found > limit) == value.starts_with('>') => original,
        _ => bound.trim(),
    }
}

/// The value of a file, which may show it among the alternatives: `always [never]`.
fn chosen(text: &str) -> &str {
    let marked = text
        .split_once('[')
        .and_then(|(_, rest)| rest.split_once(']'));
    marked.map_or(text.trim(), |(choice, _)| choice)
}

/// The kernel prints masks, flags and lists in its own way.
pub(super) fn same(a: &str, b: &str) -> bool {
    let plain = |text: &str| match text.trim() {
        "Y" | "y" => "1".to_owned(),
        "N" | "n" => "0".to_owned(),
        mask if is_mask(mask) => {
            let digits = mask.replace(',', "").to_ascii_lowercase();
            format!("{:0>1}", digits.trim_start_matches('0'))
        }
        other => other.split_whitespace().collect::<Vec<_>>().join(" "),
    };
    plain(a) == plain(b)
}

/// Hex digits, in groups of eight after the first: `ff,00000001`, but not the list `1,2`.
fn is_mask(text: &str) -> bool {
    let is_hex = |group: &str| !group.is_empty() && group.chars().all(|c| c.is_ascii_hexdigit());
    text.split(',')
        .enumerate()
        .all(|(index, group)| is_hex(group) && (index == 0 || group.len() == 8))
}
