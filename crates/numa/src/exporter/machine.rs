//! The NUMA nodes of a machine, as sysfs shows them.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs, io,
    path::{Path, PathBuf},
};

use hostel_tuned::CpuList;

#[derive(Debug, thiserror::Error)]
#[error("cannot read {}: {cause}", path.display())]
pub struct SysfsError {
    path: PathBuf,
    cause: io::Error,
}

/// By id. The ids may have gaps.
pub(super) type Machine = BTreeMap<i64, NumaNode>;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct NumaNode {
    pub cpus: BTreeSet<i64>,
    /// Bytes of `memory` and of each `hugepages-<size>`.
    pub memory: BTreeMap<String, u64>,
    /// To each node, in the order of their ids.
    pub distances: Vec<i64>,
}

/// The distance from a node to itself, by the kernel's convention.
const LOCAL_DISTANCE: i64 = 10;

pub(super) fn read(sysfs: &Path) -> Result<Machine, SysfsError> {
    let system = sysfs.join("devices/system");
    let mut machine = Machine::new();
    for (id, directory) in numbered(&system.join("node"), "node", "")? {
        machine.insert(id, node(&directory)?);
    }
    if machine.is_empty() {
        // The kernel was built without NUMA.
        let whole = NumaNode {
            cpus: parse(&system.join("cpu/online"), cpus)?,
            distances: vec![LOCAL_DISTANCE],
            ..NumaNode::default()
        };
        machine.insert(0, whole);
    }
    Ok(machine)
}

fn node(directory: &Path) -> Result<NumaNode, SysfsError> {
    let total = parse(&directory.join("meminfo"), |text| {
        let (_, rest) = text.split_once("MemTotal:")?;
        rest.split_whitespace().next()?.parse::<u64>().ok()
    })?;
    let mut memory = BTreeMap::from([("memory".to_owned(), total.saturating_mul(1024))]);
    for (kib, sized) in numbered::<u64>(&directory.join("hugepages"), "hugepages-", "kB")? {
        let pages: u64 = parse(&sized.join("nr_hugepages"), |text| text.parse().ok())?;
        let bytes = pages.saturating_mul(kib).saturating_mul(1024);
        memory.insert(huge_page_resource(kib), bytes);
    }
    Ok(NumaNode {
        cpus: parse(&directory.join("cpulist"), cpus)?,
        memory,
        distances: parse(&directory.join("distance"), |text| {
            text.split_whitespace().map(|it| it.parse().ok()).collect()
        })?,
    })
}

/// As the kubelet names it.
fn huge_page_resource(kib: u64) -> String {
    match kib.trailing_zeros() {
        20.. => format!("hugepages-{}Gi", kib >> 20),
        10.. => format!("hugepages-{}Mi", kib >> 10),
        _ => format!("hugepages-{kib}Ki"),
    }
}

fn cpus(text: &str) -> Option<BTreeSet<i64>> {
    Some(
        text.parse::<CpuList>()
            .ok()?
            .iter()
            .map(i64::from)
            .collect(),
    )
}

fn parse<T>(path: &Path, value: impl FnOnce(&str) -> Option<T>) -> Result<T, SysfsError> {
    let unexpected = || io::Error::other("it does not hold what the kernel writes there");
    fs::read_to_string(path)
        .and_then(|text| value(text.trim()).ok_or_else(unexpected))
        .map_err(|cause| SysfsError {
            path: path.to_owned(),
            cause,
        })
}

/// The entries named `<prefix><number><suffix>`. A missing directory has none.
fn numbered<N: std::str::FromStr>(
    directory: &Path,
    prefix: &str,
    suffix: &str,
) -> Result<Vec<(N, PathBuf)>, SysfsError> {
    let number = |entry: fs::DirEntry| {
        let name = entry.file_name().into_string().ok()?;
        let number = name.strip_prefix(prefix)?.strip_suffix(suffix)?;
        Some((number.parse().ok()?, entry.path()))
    };
    match fs::read_dir(directory) {
        Ok(entries) => Ok(entries.flatten().filter_map(number).collect()),
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
        Err(cause) => Err(SysfsError {
            path: directory.to_owned(),
            cause,
        }),
    }
}
