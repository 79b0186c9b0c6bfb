//! The TuneD profile of a PerformanceProfile.
//!
//! It asks nothing about the hardware, so its kernel arguments are known before the first boot.
//! The `cmdline_` keys have upstream's names, because users' profiles override them by name.

use hostel_api::node_pool::Arch;
use hostel_api::performance::{HugePage, HugePages, PerformanceProfileSpec};
use indexmap::IndexMap;

use super::check::Cpus;

/// Writes are flushed early, so that none stalls for long, and timers may leave idle CPUs.
const SYSCTLS: [(&str, u8); 3] = [
    ("vm.dirty_ratio", 10),
    ("vm.dirty_background_ratio", 3),
    ("kernel.timer_migration", 1),
];

/// Section to key to value.
#[derive(Default)]
struct Profile(IndexMap<String, IndexMap<String, String>>);

impl Profile {
    fn set(&mut self, section: &str, key: impl ToString, value: impl ToString) {
        self.0
            .entry(section.to_owned())
            .or_default()
            .insert(key.to_string(), value.to_string());
    }

    fn boot_with(&mut self, purpose: &str, arguments: impl AsRef<str>) {
        if !arguments.as_ref().is_empty() {
            self.set(
                "bootloader",
                format!("cmdline_{purpose}"),
                format!("+{}", arguments.as_ref()),
            );
        }
    }

    fn text(&self) -> String {
        let section = |(name, keys): (&String, &IndexMap<String, String>)| {
            let lines: String = keys
                .iter()
                .map(|(key, value)| format!("{key}={value}\n"))
                .collect();
            format!("[{name}]\n{lines}")
        };
        self.0.iter().map(section).collect::<Vec<_>>().join("\n")
    }
}

pub(super) fn text(spec: &PerformanceProfileSpec, cpus: &Cpus, arch: Arch) -> String {
    let mut profile = Profile::default();
    profile.set("main", "summary", "Generated from a PerformanceProfile");
    profile.set("main", "include", "openshift-node,-hostel-low-latency");
    variables(&mut profile, cpus);
    for (name, value) in SYSCTLS {
        profile.set("sysctl", name, value);
    }
    partition(&mut profile, spec, cpus);
    follow_hints(&mut profile, spec, arch);
    if let Some(pages) = &spec.hugepages {
        huge_pages(&mut profile, pages);
    }
    profile.boot_with("additionalArg", spec.additional_kernel_args.join(" "));
    network_queues(&mut profile, spec, cpus);
    profile.text()
}

/// Those of TuneD's `cpu-partitioning`, which users' profiles refer to.
fn variables(profile: &mut Profile, cpus: &Cpus) {
    for (name, list) in [
        ("isolated", &cpus.isolated),
        ("not_isolated", &cpus.reserved),
    ] {
        let of_list = |function| format!("${{f:{function}:${{{name}_cores}}}}");
        for (suffix, value) in [
            ("cores", list.to_string()),
            ("cores_expanded", of_list("cpulist_unpack")),
            ("cores_online_expanded", of_list("cpulist_unpack")),
            ("cpumask", of_list("cpulist2hex")),
        ] {
            profile.set("variables", format!("{name}_{suffix}"), value);
        }
    }
}

/// Keeps the kernel's and the system's own work on the reserved CPUs.
fn partition(profile: &mut Profile, spec: &PerformanceProfileSpec, cpus: &Cpus) {
    let Cpus {
        reserved,
        isolated,
        offlined,
    } = cpus;
    profile.boot_with(
        "cpu_part",
        format!("nohz=on rcu_nocbs={isolated} systemd.cpu_affinity={reserved}"),
    );
    profile.boot_with("cpu_part_nohzfull", format!("nohz_full={isolated}"));
    profile.boot_with("cpu_tuning", "skew_tick=1");
    let domain = if spec.cpu.balance_isolated == Some(false) {
        "domain,"
    } else {
        ""
    };
    profile.boot_with(
        "isolation",
        format!("isolcpus={domain}managed_irq,{isolated}"),
    );
    profile.set(
        "sysfs",
        "/sys/devices/virtual/workqueue/cpumask",
        reserved.mask(),
    );
    for cpu in offlined.iter() {
        profile.set(
            "sysfs",
            format!("/sys/devices/system/cpu/cpu{cpu}/online"),
            0,
        );
    }
    if spec.globally_disable_irq_load_balancing == Some(true) {
        profile.boot_with("irqaffinity", format!("irqaffinity={reserved}"));
        profile.set("irqbalance", "banned_cpus", isolated);
    }
    let frequencies = spec.hardware_tuning.clone().unwrap_or_default();
    for (cpus, limit) in [
        (reserved, frequencies.reserved_cpu_freq),
        (isolated, frequencies.isolated_cpu_freq),
    ] {
        for (cpu, limit) in cpus.iter().filter_map(|cpu| Some((cpu, limit?))) {
            profile.set(
                "sysfs",
                format!("/sys/devices/system/cpu/cpufreq/policy{cpu}/scaling_max_freq"),
                limit,
            );
        }
    }
}

fn follow_hints(profile: &mut Profile, spec: &PerformanceProfileSpec, arch: Arch) {
    let hints = spec.workload_hints.clone().unwrap_or_default();
    let real_time = hints.real_time != Some(false);
    if real_time {
        // Real-time throttling stays on: without stalld, a busy pod would starve kernel threads.
        profile.boot_with("realtime_nosoftlookup", "nosoftlockup");
        profile.boot_with("realtime_common", "rcutree.kthread_prio=11");
        profile.set("sysctl", "kernel.hung_task_timeout_secs", 600);
        profile.set("sysctl", "kernel.nmi_watchdog", 0);
        profile.set("sysctl", "vm.stat_interval", 10);
    }
    if arch != Arch::Amd64 {
        return;
    }
    // A kernel ignores the arguments of drivers that it does not use, so Intel's are safe on AMD.
    profile.boot_with("iommu_intel", "intel_iommu=on iommu=pt");
    if real_time {
        profile.boot_with("realtime_intel", "tsc=reliable");
        profile.boot_with("realtime_intel_nmi", "nmi_watchdog=0 mce=off");
    }
    if hints.high_power_consumption == Some(true) {
        profile.boot_with(
            "power_performance_intel",
            "processor.max_cstate=1 intel_idle.max_cstate=0",
        );
        if real_time {
            profile.boot_with("idle_poll_intel", "idle=poll");
        }
    }
    if hints.per_pod_power_management == Some(true) {
        profile.boot_with("pstate", "intel_pstate=passive amd_pstate=passive");
        profile.set("cpu", "enabled", false);
    } else if spec.hardware_tuning.is_some() {
        profile.boot_with("pstate", "intel_pstate=active amd_pstate=active");
    }
}

fn huge_pages(profile: &mut Profile, huge: &HugePages) {
    let mut by_size = IndexMap::<&str, Vec<&HugePage>>::new();
    for page in &huge.pages {
        by_size.entry(&page.size).or_default().push(page);
    }
    let mut arguments: Vec<_> = huge
        .default_hugepages_size
        .iter()
        .map(|size| format!("default_hugepagesz={size}"))
        .collect();
    for (size, pages) in by_size {
        let placed = pages
            .iter()
            .filter_map(|page| Some((page.node?, page.count)));
        let count = match pages.iter().find(|page| page.node.is_none()) {
            None => placed
                .map(|(node, count)| format!("{node}:{count}"))
                .collect::<Vec<_>>()
                .join(","),
            // The kernel takes a total or a count for each node, not both.
            Some(spread) => {
                for (node, count) in placed {
                    let path = format!(
                        "/sys/devices/system/node/node{node}/hugepages/hugepages-{}kB/nr_hugepages",
                        kibibytes(size)
                    );
                    profile.set("sysfs", path, count);
                }
                spread.count.to_string()
            }
        };
        arguments.push(format!("hugepagesz={size} hugepages={count}"));
    }
    profile.boot_with("hugepages", arguments.join(" "));
}

fn kibibytes(size: &str) -> u64 {
    let scaled = |(unit, shift)| Some(size.strip_suffix(unit)?.parse::<u64>().ok()? << shift);
    [('k', 0), ('M', 10), ('G', 20)]
        .into_iter()
        .find_map(scaled)
        .unwrap_or_default()
}

/// One queue for each reserved CPU, so that none interrupts an isolated one.
fn network_queues(profile: &mut Profile, spec: &PerformanceProfileSpec, cpus: &Cpus) {
    let Some(net) = spec
        .net
        .as_ref()
        .filter(|net| net.user_level_networking == Some(true))
    else {
        return;
    };
    let channels = format!("combined {}", cpus.reserved.len());
    if net.devices.is_empty() {
        profile.set("net", "channels", &channels);
    }
    for (index, device) in net.devices.iter().enumerate() {
        // The first instance of a plug-in to match a device takes it, and `net` matches all.
        let section = format!("net_{index}");
        profile.set(&section, "type", "net");
        profile.set(&section, "priority", -1);
        let name = device.interface_name.as_ref().map(|name| {
            let pattern = |name: &str| name.replace('.', "\\.").replace('*', ".*");
            name.strip_prefix('!')
                .map_or_else(|| pattern(name), |other| format!("(?!{})", pattern(other)))
        });
        let properties = [
            ("ID_MODEL_ID", &device.device_id),
            ("ID_VENDOR_ID", &device.vendor_id),
            ("INTERFACE", &name),
        ];
        let wanted = properties
            .iter()
            .filter_map(|(key, value)| Some(format!("^{key}={}", value.as_ref()?)));
        profile.set(
            &section,
            "devices_udev_regex",
            wanted.collect::<Vec<_>>().join("[\\s\\S]*"),
        );
        profile.set(&section, "channels", &channels);
    }
}
