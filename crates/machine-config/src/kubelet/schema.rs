//! The type, range or enumeration of each kubelet setting.

use std::ops::RangeInclusive;

use hostel_api::{duration, quantity::Quantity};
use serde_json::{Map, Value};

use self::Type::{Bool, Fields, Format, Integer, List, MapOf, Number, OneOf, Text};
use super::Fault;
use crate::fields::lists;

enum Type {
    Bool,
    Integer(i64, i64),
    Number,
    Text,
    /// An empty word among them stands for the default.
    OneOf(&'static [&'static str]),
    /// A description for messages, and the test.
    Format(&'static str, fn(&Value) -> bool),
    List(&'static Type),
    /// The types of the keys and of the values.
    MapOf(&'static Type, &'static Type),
    Fields(Table),
}

/// Field names, separated by spaces, and the type that they share.
type Table = &'static [(&'static str, Type)];

const I32_MAX: i64 = i32::MAX as i64;
const I32: Type = Integer(i32::MIN as i64, I32_MAX);
const COUNT: Type = Integer(0, I32_MAX);
const DURATION: Type = Format("a duration such as 90s or 1h30m", |it| {
    it.as_str().is_some_and(|it| duration::parse(it).is_ok())
});
const QUANTITY: Type = Format("a quantity such as 500Mi", |it| amount(it).is_some());
const QUANTITY_TEXT: Type = Format("a quantity in quotes, such as \"500m\" or \"1Gi\"", |it| {
    it.is_string() && amount(it).is_some()
});
const SIGNAL: Type = OneOf(&[
    "memory.available",
    "allocatableMemory.available",
    "nodefs.available",
    "nodefs.inodesFree",
    "imagefs.available",
    "imagefs.inodesFree",
    "containerfs.available",
    "containerfs.inodesFree",
    "pid.available",
]);
const THRESHOLD: Type = Format("a percentage, or a quantity above 0 in quotes", |it| {
    it.is_string() && (is_percentage(it, 0.0..=100.0) || amount(it).is_some_and(|it| it > 0))
});
const RECLAIM: Type = Format("a percentage above 0, or a quantity in quotes", |it| {
    it.is_string() && (is_percentage(it, f64::MIN_POSITIVE..=100.0) || amount(it).is_some())
});
const LOG_OUTPUT: Type = Fields(&[("splitStream", Bool), ("infoBufferSize", QUANTITY)]);

const CIPHER_SUITES: &[&str] = &[
    "TLS_AES_128_GCM_SHA256",
    "TLS_AES_256_GCM_SHA384",
    "TLS_CHACHA20_POLY1305_SHA256",
    "TLS_ECDHE_ECDSA_WITH_AES_128_CBC_SHA",
    "TLS_ECDHE_ECDSA_WITH_AES_128_CBC_SHA256",
    "TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256",
    "TLS_ECDHE_ECDSA_WITH_AES_256_CBC_SHA",
    "TLS_ECDHE_ECDSA_WITH_AES_256_GCM_SHA384",
    "TLS_ECDHE_ECDSA_WITH_CHACHA20_POLY1305",
    "TLS_ECDHE_ECDSA_WITH_CHACHA20_POLY1305_SHA256",
    "TLS_ECDHE_ECDSA_WITH_RC4_128_SHA",
    "TLS_ECDHE_RSA_WITH_3DES_EDE_CBC_SHA",
    "TLS_ECDHE_RSA_WITH_AES_128_CBC_SHA",
    "TLS_ECDHE_RSA_WITH_AES_128_CBC_SHA256",
    "TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256",
    "TLS_ECDHE_RSA_WITH_AES_256_CBC_SHA",
    "TLS_ECDHE_RSA_WITH_AES_256_GCM_SHA384",
    "TLS_ECDHE_RSA_WITH_CHACHA20_POLY1305",
    "TLS_ECDHE_RSA_WITH_CHACHA20_POLY1305_SHA256",
    "TLS_ECDHE_RSA_WITH_RC4_128_SHA",
    "TLS_RSA_WITH_3DES_EDE_CBC_SHA",
    "TLS_RSA_WITH_AES_128_CBC_SHA",
    "TLS_RSA_WITH_AES_128_CBC_SHA256",
    "TLS_RSA_WITH_AES_128_GCM_SHA256",
    "TLS_RSA_WITH_AES_256_CBC_SHA",
    "TLS_RSA_WITH_AES_256_GCM_SHA384",
    "TLS_RSA_WITH_RC4_128_SHA",
];

const SETTINGS: Table = &[
    (
        "cgroupsPerQOS cpuCFSQuota enableContentionProfiling enableControllerAttachDetach \
         enableDebugFlagsHandler enableDebuggingHandlers enableProfilingHandler enableServer \
         enableSystemLogHandler enableSystemLogQuery failCgroupV1 failSwapOn \
         kernelMemcgNotification localStorageCapacityIsolation makeIPTablesUtilChains \
         mergeDefaultEvictionSettings protectKernelDefaults runOnce seccompDefault \
         serializeImagePulls singleProcessOOMKill",
        Bool,
    ),
    (
        "address contentType healthzBindAddress kubeReservedCgroup kubeletCgroups podCIDR \
         resolvConf showHiddenMetricsForVersion staticPodPath staticPodURL systemCgroups \
         systemReservedCgroup volumePluginDir",
        Text,
    ),
    (
        "containerLogMonitorInterval cpuCFSQuotaPeriod cpuManagerReconcilePeriod \
         evictionPressureTransitionPeriod fileCheckFrequency httpCheckFrequency imageMaximumGCAge \
         imageMinimumGCAge nodeStatusReportFrequency nodeStatusUpdateFrequency \
         runtimeRequestTimeout shutdownGracePeriod shutdownGracePeriodCriticalPods \
         streamingConnectionIdleTimeout syncFrequency volumeStatsAggPeriod",
        DURATION,
    ),
    (
        "eventBurst eventRecordQPS kubeAPIBurst kubeAPIQPS maxPods nodeLeaseDurationSeconds \
         podsPerCore registryBurst registryPullQPS",
        COUNT,
    ),
    ("healthzPort port readOnlyPort", Integer(0, 65535)),
    (
        "imageGCHighThresholdPercent imageGCLowThresholdPercent",
        Integer(0, 100),
    ),
    ("iptablesDropBit iptablesMasqueradeBit", Integer(0, 31)),
    (
        "containerLogMaxWorkers maxParallelImagePulls",
        Integer(1, I32_MAX),
    ),
    ("containerLogMaxFiles", Integer(2, I32_MAX)),
    ("evictionMaxPodGracePeriod", I32),
    ("maxOpenFiles", Integer(0, i64::MAX)),
    ("nodeStatusMaxImages", Integer(-1, I32_MAX)),
    ("oomScoreAdj", Integer(-1000, 1000)),
    ("podPidsLimit", Integer(i64::MIN, i64::MAX)),
    ("memoryThrottlingFactor", Number),
    (
        "configMapAndSecretChangeDetectionStrategy",
        OneOf(&["", "Get", "Cache", "Watch"]),
    ),
    ("cpuManagerPolicy", OneOf(&["", "none", "static"])),
    (
        "hairpinMode",
        OneOf(&["", "none", "hairpin-veth", "promiscuous-bridge"]),
    ),
    (
        "imagePullCredentialsVerificationPolicy",
        OneOf(&[
            "",
            "NeverVerify",
            "NeverVerifyPreloadedImages",
            "NeverVerifyAllowlistedImages",
            "AlwaysVerify",
        ]),
    ),
    ("memoryManagerPolicy", OneOf(&["", "None", "Static"])),
    (
        "tlsMinVersion",
        OneOf(&[
            "",
            "VersionTLS10",
            "VersionTLS11",
            "VersionTLS12",
            "VersionTLS13",
        ]),
    ),
    (
        "topologyManagerPolicy",
        OneOf(&["", "none", "best-effort", "restricted", "single-numa-node"]),
    ),
    ("topologyManagerScope", OneOf(&["", "container", "pod"])),
    (
        "containerLogMaxSize",
        Format("a size such as 50Mi", |it| {
            *it == "" || (it.is_string() && amount(it).is_some())
        }),
    ),
    (
        "podLogsDir",
        Format(
            "an absolute ASCII path without `.`, `..` or spare slashes",
            |it| it.as_str().is_some_and(is_clean_path),
        ),
    ),
    (
        "reservedSystemCPUs",
        Format("a list of CPUs in quotes, such as \"0-1,4\"", |it| {
            it.as_str().is_some_and(is_cpu_list)
        }),
    ),
    (
        "allowedUnsafeSysctls",
        List(&Format(
            "a sysctl of the network or IPC namespace, such as net.core.somaxconn or kernel.msg*",
            |it| it.as_str().is_some_and(is_namespaced_sysctl),
        )),
    ),
    (
        "enforceNodeAllocatable",
        List(&OneOf(&[
            "none",
            "pods",
            "kube-reserved",
            "kube-reserved-compressible",
            "system-reserved",
            "system-reserved-compressible",
        ])),
    ),
    ("preloadedImagesVerificationAllowlist", List(&Text)),
    ("tlsCipherSuites", List(&OneOf(CIPHER_SUITES))),
    (
        "cpuManagerPolicyOptions topologyManagerPolicyOptions",
        MapOf(&Text, &Text),
    ),
    ("evictionHard evictionSoft", MapOf(&SIGNAL, &THRESHOLD)),
    ("evictionMinimumReclaim", MapOf(&SIGNAL, &RECLAIM)),
    ("evictionSoftGracePeriod", MapOf(&SIGNAL, &DURATION)),
    ("featureGates", MapOf(&Text, &Bool)),
    (
        "kubeReserved systemReserved",
        MapOf(
            &OneOf(&["cpu", "memory", "ephemeral-storage", "pid"]),
            &QUANTITY_TEXT,
        ),
    ),
    (
        "qosReserved",
        MapOf(
            &OneOf(&["memory"]),
            &Format("a whole percentage such as 50%", |it| {
                is_percentage(it, 0.0..=100.0) && !it.to_string().contains('.')
            }),
        ),
    ),
    ("staticPodURLHeader", MapOf(&Text, &List(&Text))),
    (
        "crashLoopBackOff",
        Fields(&[("maxContainerRestartPeriod", DURATION)]),
    ),
    (
        "logging",
        Fields(&[
            ("format", OneOf(&["", "text", "json"])),
            (
                "flushFrequency",
                Format("a duration such as 5s", |it| {
                    it.is_u64() || it.as_str().is_some_and(|it| duration::parse(it).is_ok())
                }),
            ),
            ("verbosity", COUNT),
            (
                "vmodule",
                List(&Fields(&[
                    (
                        "filePattern",
                        Format("a pattern without `=` or `,`", |it| {
                            (it.as_str())
                                .is_some_and(|it| !it.is_empty() && !it.contains(['=', ',']))
                        }),
                    ),
                    ("verbosity", COUNT),
                ])),
            ),
            ("options", Fields(&[("json text", LOG_OUTPUT)])),
        ]),
    ),
    (
        "memorySwap",
        Fields(&[("swapBehavior", OneOf(&["", "NoSwap", "LimitedSwap"]))]),
    ),
    (
        "reservedMemory",
        List(&Fields(&[
            ("numaNode", COUNT),
            (
                "limits",
                MapOf(
                    &Format("memory or hugepages-SIZE", |it| {
                        (it.as_str())
                            .is_some_and(|it| it == "memory" || it.starts_with("hugepages-"))
                    }),
                    &Format("a quantity above 0", |it| {
                        amount(it).is_some_and(|it| it > 0)
                    }),
                ),
            ),
        ])),
    ),
    (
        "shutdownGracePeriodByPodPriority",
        List(&Fields(&[
            ("priority", I32),
            ("shutdownGracePeriodSeconds", Integer(i64::MIN, i64::MAX)),
        ])),
    ),
    (
        "tracing",
        Fields(&[
            ("endpoint", Text),
            ("samplingRatePerMillion", Integer(0, 1_000_000)),
        ]),
    ),
    (
        "userNamespaces",
        Fields(&[(
            "idsPerPod",
            Format("a multiple of 65536", |it| {
                (it.as_u64()).is_some_and(|it| it % 65536 == 0 && (1..1 << 32).contains(&it))
            }),
        )]),
    ),
];

/// The minor version whose kubelet is the first to read the setting, where that is after 1.32.
pub(super) fn first_minor(setting: &str) -> Option<u32> {
    match setting {
        "imagePullCredentialsVerificationPolicy"
        | "mergeDefaultEvictionSettings"
        | "preloadedImagesVerificationAllowlist"
        | "userNamespaces" => Some(33),
        _ => None,
    }
}

/// Checks every value, and returns the paths of the fields that no kubelet known to hostel has.
pub(super) fn check(settings: &Map<String, Value>) -> Result<Vec<String>, Fault> {
    let mut unknown = Vec::new();
    check_fields(SETTINGS, settings, "", &mut unknown)?;
    Ok(unknown)
}

fn check_fields(
    table: Table,
    fields: &Map<String, Value>,
    prefix: &str,
    unknown: &mut Vec<String>,
) -> Result<(), Fault> {
    for (name, value) in fields {
        let path = format!("{prefix}{name:.100}");
        match table.iter().find(|(names, _)| lists(names, name)) {
            Some((_, wanted)) => wanted.check(value, &path, unknown)?,
            None => unknown.push(path),
        }
    }
    Ok(())
}

impl Type {
    fn check(&self, value: &Value, path: &str, unknown: &mut Vec<String>) -> Result<(), Fault> {
        let fits = match (self, value) {
            (Bool, _) => value.is_boolean(),
            (Integer(least, most), _) => {
                (value.as_i64()).is_some_and(|it| (*least..=*most).contains(&it))
            }
            (Number, _) => value.is_number(),
            (Text, _) => value.is_string(),
            (OneOf(words), _) => words.iter().any(|word| value == word),
            (Format(_, test), _) => test(value),
            (List(of), Value::Array(items)) => {
                for (index, item) in items.iter().enumerate() {
                    of.check(item, &format!("{path}[{index}]"), unknown)?;
                }
                true
            }
            (MapOf(keys, values), Value::Object(entries)) => {
                for (key, value) in entries {
                    let path = format!("{path}.{key:.100}");
                    if keys.check(&key.as_str().into(), &path, unknown).is_err() {
                        let problem = format!("the key must be {}", keys.describe());
                        return Err(Fault::at(path, problem));
                    }
                    values.check(value, &path, unknown)?;
                }
                true
            }
            (Fields(table), Value::Object(fields)) => {
                check_fields(table, fields, &format!("{path}."), unknown)?;
                true
            }
            (List(_) | MapOf(..) | Fields(_), _) => false,
        };
        if fits {
            return Ok(());
        }
        let quoted = value.is_string() && matches!(self, Bool | Integer(..) | Number);
        let hint = if quoted { ", without quotes" } else { "" };
        Err(Fault::at(
            path,
            format!("must be {}{hint}", self.describe()),
        ))
    }

    fn describe(&self) -> String {
        match self {
            Bool => "true or false".to_owned(),
            Integer(i64::MIN, _) => "a whole number".to_owned(),
            Integer(least, most) => format!("a whole number from {least} to {most}"),
            Number => "a number".to_owned(),
            Text => "a string; put the value in quotes".to_owned(),
            OneOf(words) => {
                let words = words.iter().copied().filter(|word| !word.is_empty());
                format!("one of {}", Vec::from_iter(words).join(", "))
            }
            Format(description, _) => (*description).to_owned(),
            List(_) => "a list".to_owned(),
            MapOf(..) | Fields(_) => "a map".to_owned(),
        }
    }
}

/// A quantity, written as a string or a number, in whole units rounded up.
pub(super) fn amount(value: &Value) -> Option<u64> {
    let quantity = match value {
        Value::String(text) => text.parse::<Quantity>(),
        other => other.to_string().parse(),
    };
    quantity.ok().map(Quantity::units)
}

fn is_percentage(value: &Value, range: RangeInclusive<f64>) -> bool {
    let number = value.as_str().and_then(|it| it.strip_suffix('%'));
    number.is_some_and(|it| it.parse().is_ok_and(|it| range.contains(&it)))
}

fn is_clean_path(path: &str) -> bool {
    let is_clean = |below: &str| below.split('/').all(|it| !matches!(it, "" | "." | ".."));
    path.is_empty() || (path.is_ascii() && path.strip_prefix('/').is_some_and(is_clean))
}

fn is_cpu_list(list: &str) -> bool {
    let is_range = |range: &str| {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        matches!((first.parse::<u16>(), last.parse()), (Ok(first), Ok(last)) if first <= last)
    };
    list.is_empty() || list.split(',').all(is_range)
}

fn is_namespaced_sysctl(pattern: &str) -> bool {
    const IPC: &str = "kernel.sem kernel.shm kernel.shmall kernel.shmmax kernel.shmmni \
        kernel.shm_rmid_forced kernel.msg kernel.msgmax kernel.msgmnb kernel.msgmni";
    let name = (pattern.strip_suffix('*').unwrap_or(pattern)).replace('/', ".");
    let is_plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || "._-".contains(c);
    let is_well_formed = name.chars().all(is_plain)
        && !name.contains("..")
        && !pattern.ends_with(['.', '/', '_', '-']);
    is_well_formed
        && (name.starts_with("net.") || name.starts_with("fs.mqueue.") || lists(IPC, &name))
}
