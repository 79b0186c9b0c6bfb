//! The hardware of the machine that this process runs on.

use std::fs;

use super::{CPU, MEMORY, NodeSettings, Resources};

/// From the files that the kubelet reads. Limits on this process do not matter to it.
pub(super) fn this_machine() -> Option<Resources> {
    let processors = fs::read_to_string("/proc/cpuinfo").ok()?;
    let cpus = processors.lines().filter(|it| it.starts_with("processor"));
    let memory = fs::read_to_string("/proc/meminfo").ok()?;
    let total = memory.lines().find_map(|it| it.strip_prefix("MemTotal:"))?;
    let kib = |text: &str| Some(text.trim().strip_suffix("kB")?.trim().parse::<u64>().ok()? << 10);
    let mut hardware = Resources::from_iter([
        (CPU, cpus.count() as u64 * 1000),
        (MEMORY, kib(total)?),
        // The nodes' disk is the home's, which is not known here. Assume that it is enough.
        ("ephemeral-storage", u64::MAX),
    ]);
    let sizes = fs::read_dir("/sys/kernel/mm/hugepages");
    for size in sizes.into_iter().flatten().flatten() {
        let name = size.file_name();
        let bytes = (name.to_str()).and_then(|name| kib(name.strip_prefix("hugepages-")?));
        let count = fs::read_to_string(size.path().join("nr_hugepages")).unwrap_or_default();
        if let (Some(bytes), Ok(count)) = (bytes, count.trim().parse::<u64>()) {
            hardware.set(&NodeSettings::huge_page_resource(bytes), bytes * count);
        }
    }
    Some(hardware)
}
