//! What the fuzz targets need of private parsers.

use std::{collections::BTreeSet, path::Path};

use super::{Config, machine};

/// The CPUs of each NUMA node.
pub fn cpus(sysfs: &Path) -> Option<Vec<BTreeSet<i64>>> {
    let nodes = machine::read(sysfs).ok()?.into_values();
    Some(nodes.map(|node| node.cpus).collect())
}

pub fn excludes(config: &Config, namespace: &str, name: &str) -> bool {
    config.excludes(namespace, name)
}
