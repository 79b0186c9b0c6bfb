//! The kubelet settings of a PerformanceProfile.

use hostel_api::performance::PerformanceProfileSpec;
use hostel_api::quantity::Quantity;
use serde_json::{Map, Value, json};

use super::check::{Cpus, topology_policy};

/// Memory that pods do not get, unless the user says otherwise.
const RESERVES: [(&str, &str); 2] = [("kubeReserved", "500Mi"), ("systemReserved", "500Mi")];
const EVICTION_MEMORY: &str = "100Mi";
/// The kubelet's other defaults, which it drops as soon as one threshold is given.
const EVICTION_DISK: [(&str, &str); 4] = [
    ("nodefs.available", "10%"),
    ("nodefs.inodesFree", "5%"),
    ("imagefs.available", "15%"),
    ("imagefs.inodesFree", "5%"),
];

/// `overrides` supplies base values; what the profile has a field for, the field decides.
pub(super) fn settings(
    spec: &PerformanceProfileSpec,
    cpus: &Cpus,
    overrides: Option<&str>,
) -> Result<Value, String> {
    let mut settings: Map<String, Value> =
        serde_json::from_str(overrides.unwrap_or("{}")).map_err(|error| error.to_string())?;
    let policy = topology_policy(spec).unwrap_or("best-effort");
    settings.insert("cpuManagerPolicy".into(), "static".into());
    settings.insert(
        "reservedSystemCPUs".into(),
        cpus.reserved.to_string().into(),
    );
    settings.insert("topologyManagerPolicy".into(), policy.into());
    settings
        .entry("cpuManagerReconcilePeriod")
        .or_insert("5s".into());
    let mut reserves = Vec::new();
    for (setting, amount) in RESERVES {
        reserves.push(default_within(&mut settings, setting, "memory", amount)?);
    }
    let mut threshold = EVICTION_MEMORY.to_owned();
    if settings.contains_key("evictionHard") {
        threshold = default_within(
            &mut settings,
            "evictionHard",
            "memory.available",
            &threshold,
        )?;
        for (signal, default) in EVICTION_DISK {
            default_within(&mut settings, "evictionHard", signal, default)?;
        }
    }
    reserves.push(threshold);
    if policy == "single-numa-node" {
        default_within(
            &mut settings,
            "cpuManagerPolicyOptions",
            "full-pcpus-only",
            "true",
        )?;
    }
    if ["restricted", "single-numa-node"].contains(&policy) {
        settings
            .entry("memoryManagerPolicy")
            .or_insert("Static".into());
        if !settings.contains_key("reservedMemory") {
            // The kubelet refuses to start unless this is exactly the sum of the reserves.
            let total = total_bytes(&reserves)?;
            let memory = if total % (1 << 20) == 0 {
                format!("{}Mi", total >> 20)
            } else {
                total.to_string()
            };
            settings.insert(
                "reservedMemory".into(),
                json!([{"numaNode": 0, "limits": {"memory": memory}}]),
            );
        }
    }
    Ok(settings.into())
}

fn default_within(
    settings: &mut Map<String, Value>,
    setting: &str,
    key: &str,
    value: &str,
) -> Result<String, String> {
    let map = settings.entry(setting).or_insert(json!({})).as_object_mut();
    let value = map.and_then(|map| map.entry(key).or_insert(value.into()).as_str());
    value
        .map(str::to_owned)
        .ok_or_else(|| format!("{setting} must map names to strings"))
}

fn total_bytes(amounts: &[String]) -> Result<i128, String> {
    let bytes = |amount: &String| match amount.parse::<Quantity>() {
        Ok(quantity) => Ok(i128::from(quantity.units())),
        Err(_) => Err(format!(
            "{amount:?} is not an amount of memory; use one, or set reservedMemory too"
        )),
    };
    amounts.iter().map(bytes).sum()
}
