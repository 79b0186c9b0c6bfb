//! What the kubelet refuses although each value has the right type: combinations of settings, and
//! settings that need a feature gate. The defaults here are the kubelet's, under the agent's.

use std::{collections::BTreeSet, time::Duration};

use hostel_api::duration;
use serde_json::Value;

use super::{Fault, gates::Gates, schema::amount};
use crate::fields::is_empty;

const SECOND: Duration = Duration::from_secs(1);
/// The default hard eviction threshold of `memory.available`.
const EVICTION_MEMORY: u64 = 100 << 20;

/// Settings, and the gate without which each must stay unset.
const GATED: [(&str, &str); 9] = [
    ("crashLoopBackOff", "KubeletCrashLoopBackOffMax"),
    ("enableSystemLogQuery", "NodeLogQuery"),
    ("imageMaximumGCAge", "ImageMaximumGCAge"),
    (
        "imagePullCredentialsVerificationPolicy",
        "KubeletEnsureSecretPulledImages",
    ),
    ("memorySwap", "NodeSwap"),
    (
        "preloadedImagesVerificationAllowlist",
        "KubeletEnsureSecretPulledImages",
    ),
    ("shutdownGracePeriod", "GracefulNodeShutdown"),
    (
        "shutdownGracePeriodByPodPriority",
        "GracefulNodeShutdownBasedOnPodPriority",
    ),
    ("tracing", "KubeletTracing"),
];

/// Pairs of the static CPU manager's options that cannot both be on.
const EXCLUSIVE_CPU_OPTIONS: [[&str; 2]; 4] = [
    ["distribute-cpus-across-cores", "full-pcpus-only"],
    [
        "distribute-cpus-across-cores",
        "distribute-cpus-across-numa",
    ],
    [
        "prefer-align-cpus-by-uncorecache",
        "distribute-cpus-across-cores",
    ],
    [
        "prefer-align-cpus-by-uncorecache",
        "distribute-cpus-across-numa",
    ],
];

pub(super) struct Rules<'a> {
    /// They have passed the check of types.
    pub settings: &'a Value,
    pub gates: Gates<'a>,
    pub minor: u32,
}

fn require(holds: bool, field: &str, problem: impl ToString) -> Result<(), Fault> {
    match holds {
        true => Ok(()),
        false => Err(Fault::at(field, problem)),
    }
}

fn time(value: &Value) -> Option<Duration> {
    duration::parse(value.as_str()?).ok()
}

fn entries(map: &Value) -> impl Iterator<Item = (&String, &Value)> {
    map.as_object().into_iter().flatten()
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

/// A policy option's value, in any spelling that Go takes for a boolean.
fn switch(value: &Value) -> Option<bool> {
    match value.as_str()? {
        "1" | "t" | "T" | "true" | "True" | "TRUE" => Some(true),
        "0" | "f" | "F" | "false" | "False" | "FALSE" => Some(false),
        _ => None,
    }
}

/// Whether a value is anything but the zero of its type, which the kubelet takes for unset.
fn is_set(value: &Value) -> bool {
    match value {
        Value::Object(fields) => fields.values().any(is_set),
        // As a list of CPUs it is not nothing, although it also reads as a duration.
        Value::String(text) if text == "0" => true,
        Value::String(text) => !text.is_empty() && time(value) != Some(Duration::ZERO),
        _ => !is_empty(value) && *value != false,
    }
}

impl Rules<'_> {
    pub fn check(&self) -> Result<(), Fault> {
        self.gates.check()?;
        self.gated()?;
        self.bounds()?;
        self.images()?;
        self.shutdown()?;
        self.eviction()?;
        self.cgroups()?;
        self.cpu_manager()?;
        self.topology_manager()?;
        self.memory_manager()
    }

    fn has(&self, setting: &str) -> bool {
        is_set(&self.settings[setting])
    }

    fn needs_gate(&self, field: &str, gate: &str) -> Result<(), Fault> {
        let problem = format!("needs featureGates.{gate}: true");
        require(!self.gates.is_off(gate), field, problem)
    }

    fn gated(&self) -> Result<(), Fault> {
        require(
            !self.gates.is_off("RotateKubeletServerCertificate"),
            "featureGates",
            "must leave RotateKubeletServerCertificate on, since nodes get their certificates by it",
        )?;
        for (setting, gate) in GATED {
            if self.has(setting) {
                self.needs_gate(setting, gate)?;
            }
        }
        let field = "cpuCFSQuotaPeriod";
        if let Some(period) = time(&self.settings[field]).filter(|it| *it != SECOND / 10) {
            self.needs_gate(field, "CustomCPUCFSQuotaPeriod")?;
            let fits = (SECOND / 1000..=SECOND).contains(&period);
            require(fits, field, "must be from 1ms to 1s")?;
        }
        Ok(())
    }

    fn bounds(&self) -> Result<(), Fault> {
        let settings = self.settings;
        require(!self.has("runOnce"), "runOnce", "is withdrawn; remove it")?;
        require(
            time(&settings["containerLogMonitorInterval"]).is_none_or(|it| it >= 3 * SECOND),
            "containerLogMonitorInterval",
            "must be at least 3s",
        )?;
        require(
            (settings["memoryThrottlingFactor"].as_f64()).is_none_or(|it| it > 0.0 && it <= 1.0),
            "memoryThrottlingFactor",
            "must be above 0 and at most 1",
        )?;
        require(
            time(&settings["crashLoopBackOff"]["maxContainerRestartPeriod"])
                .is_none_or(|it| (SECOND..=300 * SECOND).contains(&it)),
            "crashLoopBackOff.maxContainerRestartPeriod",
            "must be from 1s to 5m",
        )?;
        let (field, previous) = (
            "showHiddenMetricsForVersion",
            format!("1.{}", self.minor.saturating_sub(1)),
        );
        require(
            !self.has(field) || settings[field] == previous,
            field,
            format!("must be \"{previous}\", the minor version before the pool's"),
        )?;
        require(
            !self.has("enableSystemLogQuery") || settings["enableSystemLogHandler"] != false,
            "enableSystemLogQuery",
            "needs enableSystemLogHandler: true",
        )?;
        require(
            settings["logging"]["format"] != "json" || is_empty(&settings["logging"]["vmodule"]),
            "logging.vmodule",
            "needs logging.format: text",
        )
    }

    fn images(&self) -> Result<(), Fault> {
        let number = |setting, default| self.settings[setting].as_i64().unwrap_or(default);
        let (low, high) = (
            number("imageGCLowThresholdPercent", 80),
            number("imageGCHighThresholdPercent", 85),
        );
        require(
            low < high,
            "imageGCLowThresholdPercent",
            format!("is {low}, and must be below imageGCHighThresholdPercent, which is {high}"),
        )?;
        let age = |setting| time(&self.settings[setting]).filter(|it| !it.is_zero());
        let least = age("imageMinimumGCAge").unwrap_or(120 * SECOND);
        require(
            age("imageMaximumGCAge").is_none_or(|most| most > least),
            "imageMaximumGCAge",
            "must be longer than imageMinimumGCAge, which is 2m by default",
        )?;
        require(
            !self.has("serializeImagePulls") || number("maxParallelImagePulls", 1) == 1,
            "maxParallelImagePulls",
            "needs serializeImagePulls: false",
        )?;
        let policy = &self.settings["imagePullCredentialsVerificationPolicy"];
        let field = "preloadedImagesVerificationAllowlist";
        require(
            !self.has(field) || *policy == "NeverVerifyAllowlistedImages",
            field,
            "needs imagePullCredentialsVerificationPolicy: NeverVerifyAllowlistedImages",
        )
    }

    fn shutdown(&self) -> Result<(), Fault> {
        let (all, critical) = ("shutdownGracePeriod", "shutdownGracePeriodCriticalPods");
        let period = |setting| time(&self.settings[setting]).unwrap_or_default();
        for setting in [all, critical] {
            let fits = period(setting).is_zero() || period(setting) >= SECOND;
            require(fits, setting, "must be 0s or at least 1s")?;
        }
        require(
            period(critical) <= period(all),
            critical,
            "must not be longer than shutdownGracePeriod",
        )?;
        let field = "shutdownGracePeriodByPodPriority";
        require(
            !(self.has(field) && self.has(all)),
            field,
            "excludes shutdownGracePeriod; keep one of the two",
        )
    }

    fn eviction(&self) -> Result<(), Fault> {
        for (signal, threshold) in entries(&self.settings["evictionSoft"]) {
            let is_disabled = *threshold == "0%" || *threshold == "100%";
            require(
                is_disabled || !self.settings["evictionSoftGracePeriod"][signal].is_null(),
                &format!("evictionSoft.{signal}"),
                format!("needs evictionSoftGracePeriod.{signal}"),
            )?;
        }
        Ok(())
    }

    fn cgroups(&self) -> Result<(), Fault> {
        require(
            !self.has("systemCgroups"),
            "systemCgroups",
            "needs cgroupRoot, which hostel manages; remove it",
        )?;
        let field = "enforceNodeAllocatable";
        let enforced: Vec<&str> = match &self.settings[field] {
            Value::Null => vec!["pods"],
            list => items(list).filter_map(Value::as_str).collect(),
        };
        let subjects: BTreeSet<&str> = (enforced.iter())
            .map(|it| it.trim_end_matches("-compressible"))
            .collect();
        require(
            subjects.len() == enforced.len(),
            field,
            "may name pods and each reservation only once",
        )?;
        require(
            !subjects.contains("none") || subjects.len() == 1,
            field,
            "must have nothing beside none",
        )?;
        require(
            self.settings["cgroupsPerQOS"] != false || subjects.iter().all(|it| *it == "none"),
            "cgroupsPerQOS",
            "can be false only with enforceNodeAllocatable: [none]",
        )?;
        for (subject, cgroup) in [
            ("kube-reserved", "kubeReservedCgroup"),
            ("system-reserved", "systemReservedCgroup"),
        ] {
            let has_cgroup = self.has(cgroup);
            let problem = format!("needs {cgroup} to enforce {subject}");
            require(has_cgroup || !subjects.contains(subject), field, problem)?;
            require(
                !(has_cgroup && self.has("reservedSystemCPUs")),
                cgroup,
                "excludes reservedSystemCPUs; keep one of the two",
            )?;
        }
        Ok(())
    }

    fn reserved(&self, resource: &str) -> [Option<u64>; 2] {
        ["kubeReserved", "systemReserved"].map(|it| amount(&self.settings[it][resource]))
    }

    fn cpu_manager(&self) -> Result<(), Fault> {
        const ALPHA: &str = "CPUManagerPolicyAlphaOptions";
        const BETA: &str = "CPUManagerPolicyBetaOptions";
        let field = "cpuManagerPolicyOptions";
        let options = &self.settings[field];
        if self.settings["cpuManagerPolicy"] != "static" {
            return require(is_empty(options), field, "needs cpuManagerPolicy: static");
        }
        // The agent reserves some CPU only if none of the three settings speaks of it.
        let reserved = self.reserved("cpu");
        let left_to_agent = reserved == [None; 2] && self.settings["reservedSystemCPUs"].is_null();
        require(
            left_to_agent
                || self.has("reservedSystemCPUs")
                || reserved.iter().any(|it| *it > Some(0)),
            "cpuManagerPolicy",
            "static needs some CPU in reservedSystemCPUs, kubeReserved or systemReserved",
        )?;
        for (option, value) in entries(options) {
            let field = format!("{field}.{option:.100}");
            let gate = match (option.as_str(), self.minor) {
                ("full-pcpus-only", 33..) => None,
                ("full-pcpus-only", _)
                | ("distribute-cpus-across-numa" | "strict-cpu-reservation", 33..)
                | ("prefer-align-cpus-by-uncorecache", 34..) => Some(BETA),
                (
                    "align-by-socket"
                    | "distribute-cpus-across-cores"
                    | "distribute-cpus-across-numa"
                    | "prefer-align-cpus-by-uncorecache"
                    | "strict-cpu-reservation",
                    _,
                ) => Some(ALPHA),
                _ => {
                    self.unknown_option(&field)?;
                    continue;
                }
            };
            gate.map_or(Ok(()), |gate| self.needs_gate(&field, gate))?;
            let problem = "must be \"true\" or \"false\"";
            require(switch(value).is_some(), &field, problem)?;
        }
        let is_on = |option: &str| switch(&options[option]) == Some(true);
        for [one, other] in EXCLUSIVE_CPU_OPTIONS {
            let problem = format!("cannot have both {one} and {other}");
            require(!(is_on(one) && is_on(other)), field, problem)?;
        }
        require(
            !is_on("align-by-socket")
                || self.settings["topologyManagerPolicy"] != "single-numa-node",
            field,
            "cannot have align-by-socket with topologyManagerPolicy: single-numa-node",
        )
    }

    fn topology_manager(&self) -> Result<(), Fault> {
        for (option, value) in entries(&self.settings["topologyManagerPolicyOptions"]) {
            let field = format!("topologyManagerPolicyOptions.{option:.100}");
            match option.as_str() {
                "prefer-closest-numa-nodes" => {
                    let problem = "must be \"true\" or \"false\"";
                    require(switch(value).is_some(), &field, problem)?;
                }
                "max-allowable-numa-nodes" => {
                    self.needs_gate(&field, "TopologyManagerPolicyBetaOptions")?;
                    let count = value.as_str().and_then(|it| it.parse::<u32>().ok());
                    require(count >= Some(8), &field, "must be \"8\" or more")?;
                }
                _ => self.unknown_option(&field)?,
            }
        }
        Ok(())
    }

    fn unknown_option(&self, field: &str) -> Result<(), Fault> {
        let problem = "is not an option of this Kubernetes version; correct or remove it";
        require(!self.gates.are_known(), field, problem)
    }

    fn memory_manager(&self) -> Result<(), Fault> {
        let field = "reservedMemory";
        let is_static = self.settings["memoryManagerPolicy"] == "Static";
        let (mut seen, mut total) = (BTreeSet::new(), 0_u64);
        for zone in items(&self.settings[field]) {
            let node = zone["numaNode"].as_i64().unwrap_or_default();
            for (resource, limit) in entries(&zone["limits"]) {
                let problem = format!("names {resource:.100} of NUMA node {node} twice");
                require(seen.insert((node, resource)), field, problem)?;
                let problem = "cannot hold huge pages with memoryManagerPolicy: Static";
                require(!is_static || resource == "memory", field, problem)?;
                total = total.saturating_add(amount(limit).unwrap_or_default());
            }
        }
        let eviction = &self.settings["evictionHard"];
        let thresholds = match &eviction["memory.available"] {
            Value::Null if eviction.is_null() => vec![EVICTION_MEMORY],
            // A local node keeps the default beside other signals, and other nodes lose it.
            Value::Null => vec![0, EVICTION_MEMORY],
            // What a percentage comes to depends on the machine, so then there is none.
            threshold => Vec::from_iter(amount(threshold)),
        };
        let reserved = self.reserved("memory").into_iter().flatten();
        let reserved = reserved.fold(0, u64::saturating_add);
        let sums = Vec::from_iter(thresholds.iter().map(|it| it.saturating_add(reserved)));
        match sums.first() {
            Some(sum) if is_static && !sums.contains(&total) => Err(Fault::at(
                field,
                format!(
                    "comes to {total} bytes, and with memoryManagerPolicy: Static it must be \
                     {sum}: the memory of kubeReserved, systemReserved and evictionHard together"
                ),
            )),
            _ => Ok(()),
        }
    }
}
