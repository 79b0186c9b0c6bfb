//! Answers a profile's questions from a real machine.

use hostel_tuned::{Answer, Fact};

use super::system::{Kernel, System};

const CPUS: &str = "/sys/devices/system/cpu";
/// Where TuneD looks, in its later and its earlier layout.
const PROFILE_DIRECTORIES: [&str; 4] = [
    "/etc/tuned/profiles",
    "/etc/tuned",
    "/usr/lib/tuned/profiles",
    "/usr/lib/tuned",
];
/// What `${f:exec}` may run on a shared kernel: programs that can change nothing.
const HARMLESS: [&str; 10] = [
    "cat", "cut", "echo", "expr", "grep", "head", "lscpu", "nproc", "printf", "uname",
];

pub(super) fn find_out(system: &dyn System, fact: &Fact) -> Answer {
    let read = |path: &str| system.read(path).ok();
    let found = match fact {
        Fact::OnlineCpus => read(&format!("{CPUS}/online")),
        Fact::PresentCpus => read(&format!("{CPUS}/present")),
        Fact::Sockets => {
            let line = |name: String| {
                let socket = read(&format!("{CPUS}/{name}/topology/physical_package_id"))?;
                Some(format!("{} {}\n", socket.trim(), name.strip_prefix("cpu")?))
            };
            Some(system.list(CPUS).into_iter().filter_map(line).collect())
        }
        Fact::Uncores => Some(
            system
                .list(&format!("{CPUS}/intel_uncore_frequency"))
                .join("\n"),
        ),
        Fact::CpuInfo => read("/proc/cpuinfo"),
        Fact::Lscpu => system.run(&["lscpu"]).ok(),
        Fact::Architecture => Some(std::env::consts::ARCH.to_owned()),
        Fact::Uname => {
            let parts = ["ostype", "hostname", "osrelease", "version"]
                .map(|name| read(&format!("/proc/sys/kernel/{name}")).unwrap_or_default());
            Some(format!(
                "{} {}",
                parts.each_ref().map(|part| part.trim()).join(" "),
                std::env::consts::ARCH
            ))
        }
        Fact::Hypervisor => {
            let by_flag = read("/proc/cpuinfo")
                .is_some_and(|text| text.split_whitespace().any(|flag| flag == "hypervisor"));
            // Arm has no such flag.
            let by_tool = || system.run(&["systemd-detect-virt", "--vm"]).is_ok();
            (by_flag || by_tool()).then(String::new)
        }
        Fact::PmuName => read("/sys/devices/cpu/caps/pmu_name"),
        Fact::Provider => None,
        Fact::Command(words) => {
            let words: Vec<&str> = words.iter().map(String::as_str).collect();
            if system.kernel() != Kernel::Own
                && !words
                    .first()
                    .is_some_and(|program| HARMLESS.contains(program))
            {
                return Answer::Unknown;
            }
            system.run(&words).ok()
        }
        Fact::File(path) => read(path),
        Fact::Profile(name) => PROFILE_DIRECTORIES
            .iter()
            .find_map(|directory| read(&format!("{directory}/{name}/tuned.conf"))),
    };
    found.into()
}
