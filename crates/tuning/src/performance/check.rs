//! What makes a PerformanceProfile valid.

use std::collections::BTreeSet;

use hostel_api::name_syntax;
use hostel_api::node_pool::Arch;
use hostel_api::performance::PerformanceProfileSpec;
use hostel_tuned::CpuList;

use crate::target::Target;

const TOPOLOGY_POLICIES: [&str; 4] = ["none", "best-effort", "restricted", "single-numa-node"];

pub(super) struct Cpus {
    pub reserved: CpuList,
    pub isolated: CpuList,
    pub offlined: CpuList,
}

pub(super) fn check(
    name: &str,
    spec: &PerformanceProfileSpec,
    target: &Target,
) -> Result<Cpus, String> {
    // It becomes a label's value.
    if !name_syntax::is_subdomain(name) || name.len() > 63 {
        return Err(
            "metadata.name must be a lower-case DNS name of at most 63 characters".to_owned(),
        );
    }
    let cpus = cpus(spec, target)?;
    pages(spec, target.arch)?;
    if let Some(policy) = topology_policy(spec).filter(|policy| !TOPOLOGY_POLICIES.contains(policy))
    {
        return Err(format!(
            "spec.numa.topologyPolicy: {policy:?} is not one of {}",
            TOPOLOGY_POLICIES.join(", ")
        ));
    }
    let hints = spec.workload_hints.clone().unwrap_or_default();
    if hints.high_power_consumption == Some(true) && hints.per_pod_power_management == Some(true) {
        return Err(
            "spec.workloadHints: choose one of highPowerConsumption and perPodPowerManagement"
                .to_owned(),
        );
    }
    // These go into the text of a profile, where they must mean nothing but themselves.
    let is_plain = |text: &str| {
        text.chars()
            .all(|c| c == ' ' || (c.is_ascii_graphic() && c != '#'))
            && !text.contains("${")
    };
    if let Some(argument) = spec
        .additional_kernel_args
        .iter()
        .find(|argument| !is_plain(argument))
    {
        return Err(format!(
            "spec.additionalKernelArgs: {argument:?} must be printable ASCII without `#` or `${{`"
        ));
    }
    for (index, device) in spec.net.iter().flat_map(|net| &net.devices).enumerate() {
        let is_name = |name: &String| {
            !name.is_empty()
                && name
                    .chars()
                    .all(|c| c.is_ascii_alphanumeric() || "!*._-".contains(c))
        };
        let is_id = |id: &String| {
            id.len() == 6
                && id
                    .strip_prefix("0x")
                    .is_some_and(|hex| hex.chars().all(|c| c.is_ascii_hexdigit()))
        };
        if !device.interface_name.iter().all(is_name)
            || !device.vendor_id.iter().chain(&device.device_id).all(is_id)
        {
            return Err(format!(
                "spec.net.devices[{index}]: expected an interfaceName such as eth* and IDs such as 0x8086"
            ));
        }
        if device.device_id.is_some() && device.vendor_id.is_none() {
            return Err(format!(
                "spec.net.devices[{index}]: deviceID needs a vendorID"
            ));
        }
    }
    Ok(cpus)
}

pub(super) fn topology_policy(spec: &PerformanceProfileSpec) -> Option<&str> {
    spec.numa.as_ref()?.topology_policy.as_deref()
}

pub(super) fn has_real_time_kernel(spec: &PerformanceProfileSpec) -> bool {
    spec.real_time_kernel
        .as_ref()
        .is_some_and(|kernel| kernel.enabled == Some(true))
}

fn cpus(spec: &PerformanceProfileSpec, target: &Target) -> Result<Cpus, String> {
    let mut seen: Vec<(&str, CpuList)> = Vec::new();
    let mut read = |field, text: Option<&String>| {
        let list: CpuList = text
            .map_or("", String::as_str)
            .parse()
            .map_err(|error| format!("spec.cpu.{field}: {error}"))?;
        if let Some((other, shared)) = seen
            .iter()
            .map(|(other, cpus)| (other, cpus.shared_with(&list)))
            .find(|(_, shared)| !shared.is_empty())
        {
            return Err(format!(
                "spec.cpu.{other} and spec.cpu.{field} overlap in CPUs {shared}"
            ));
        }
        if let (Some(count), Some(instance_type)) = (target.hardware.cpus, &target.instance_type)
            && let Some(missing) = list.iter().find(|cpu| *cpu >= count)
        {
            return Err(format!(
                "spec.cpu.{field} names CPU {missing}, but {instance_type} has only {count} CPUs"
            ));
        }
        seen.push((field, list.clone()));
        Ok(list)
    };
    let cpus = Cpus {
        reserved: read("reserved", Some(&spec.cpu.reserved))?,
        isolated: read("isolated", Some(&spec.cpu.isolated))?,
        offlined: read("offlined", spec.cpu.offlined.as_ref())?,
    };
    read("shared", spec.cpu.shared.as_ref())?;
    read("ovsDpdk", spec.cpu.ovs_dpdk.as_ref())?;
    if cpus.reserved.is_empty() || cpus.isolated.is_empty() {
        return Err("spec.cpu.reserved and spec.cpu.isolated must each name a CPU".to_owned());
    }
    Ok(cpus)
}

fn pages(spec: &PerformanceProfileSpec, arch: Arch) -> Result<(), String> {
    let sizes: &[&str] = match (arch, spec.kernel_page_size.as_deref().unwrap_or("4k")) {
        (Arch::Arm64, "64k") if has_real_time_kernel(spec) => {
            return Err("spec.kernelPageSize: the real-time kernel has only 4k pages".to_owned());
        }
        // Which of these work depends on the page size of the kernel in the machine's image.
        (Arch::Arm64, "4k" | "64k") => &["64k", "2M", "32M", "512M", "1G", "16G"],
        (_, "4k") => &["2M", "1G"],
        (_, size) => {
            return Err(format!(
                "spec.kernelPageSize: {size:?} is not possible on {}",
                arch.as_str()
            ));
        }
    };
    let Some(huge) = &spec.hugepages else {
        return Ok(());
    };
    let mut named = huge
        .default_hugepages_size
        .iter()
        .chain(huge.pages.iter().map(|page| &page.size));
    if let Some(size) = named.find(|size| !sizes.contains(&size.as_str())) {
        return Err(format!(
            "spec.hugepages: size {size:?} is not one of {}",
            sizes.join(", ")
        ));
    }
    let mut seen = BTreeSet::new();
    match huge
        .pages
        .iter()
        .find(|page| !seen.insert((&page.size, page.node)))
    {
        Some(page) => Err(format!(
            "spec.hugepages.pages: size {} is listed twice for the same NUMA node",
            page.size
        )),
        None => Ok(()),
    }
}
