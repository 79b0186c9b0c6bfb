//! What the kernel and the kubelet keep from pods.

use std::ops::Range;

use serde_json::{Map, Value, json};

use super::resources::{CPU, HUGE_PAGES, MEMORY, PODS, Resources, STORAGE, amount_of, written};

const DEFAULT_MAX_PODS: u64 = 110;
const DEFAULT_HUGE_PAGE: u64 = 2 << 20;
/// What hostel's agent reserves where the static CPU manager would otherwise not start.
const STATIC_POLICY_RESERVE: u64 = 500;
/// Resource, eviction signal, and the kubelet's default threshold.
const EVICTION: [(&str, &str, &str); 2] = [
    (MEMORY, "memory.available", "100Mi"),
    (STORAGE, "nodefs.available", "10%"),
];

/// The part of a pool's configuration and tuning that decides what its nodes offer.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct NodeSettings {
    /// KubeletConfiguration fields.
    pub kubelet: Map<String, Value>,
    pub kernel_arguments: Vec<String>,
}

/// `systemReserved` on a machine with a kernel of its own, unless `kubelet` has a say in what is
/// reserved. Without it, pods could take the memory that the kubelet and sshd need.
pub fn default_reserve(kubelet: &Map<String, Value>) -> Option<Value> {
    let own = [
        "kubeReserved",
        "systemReserved",
        "reservedSystemCPUs",
        "reservedMemory",
    ];
    let is_static = kubelet
        .get("cpuManagerPolicy")
        .is_some_and(|it| it == "static");
    let cpu = if is_static {
        STATIC_POLICY_RESERVE
    } else {
        100
    };
    (!own.iter().any(|key| kubelet.contains_key(*key)))
        .then(|| json!({CPU: written(CPU, cpu), MEMORY: "400Mi"}))
}

impl NodeSettings {
    pub(super) fn with_default_reserve(&self) -> Self {
        let mut settings = self.clone();
        let reserve = default_reserve(&self.kubelet);
        (settings.kubelet).extend(reserve.map(|it| ("systemReserved".to_owned(), it)));
        settings
    }

    /// The huge pages that the kernel sets aside as it boots.
    pub fn huge_pages(&self) -> Resources {
        self.huge_pages_by(|_, count| count)
    }

    /// The kernel spreads the pages for which no zone is named.
    pub(super) fn huge_pages_of_zone(&self, zone: u64, zones: u64) -> Resources {
        self.huge_pages_by(|named, count| match named {
            Some(named) => {
                if named.parse() == Ok(zone) {
                    count
                } else {
                    0
                }
            }
            None => count / zones + u64::from(zone < count % zones),
        })
    }

    /// `share` says how many count of the pages that an argument gives to a zone, or to none.
    fn huge_pages_by(&self, share: impl Fn(Option<&str>, u64) -> u64) -> Resources {
        let arguments = || {
            let words = (self.kernel_arguments.iter()).flat_map(|it| it.split_whitespace());
            words.filter_map(|word| word.split_once('='))
        };
        let default = arguments().rfind(|(name, _)| *name == "default_hugepagesz");
        let mut size = default.map_or(Some(DEFAULT_HUGE_PAGE), |(_, text)| page_size(text));
        let mut pages = Resources::default();
        for (name, value) in arguments() {
            match (name, size) {
                ("hugepagesz", _) => size = page_size(value),
                ("hugepages", Some(size)) => {
                    // Either a count, or `node:count` for several NUMA nodes.
                    let parts = value.split(',').map(|it| {
                        it.split_once(':')
                            .map_or((None, it), |(zone, count)| (Some(zone), count))
                    });
                    let counts =
                        parts.filter_map(|(zone, count)| Some(share(zone, count.parse().ok()?)));
                    let bytes = counts.fold(0, u64::saturating_add).saturating_mul(size);
                    pages.set(&Self::huge_page_resource(size), bytes);
                }
                _ => {}
            }
        }
        pages
    }

    /// Such as `hugepages-2Mi`.
    pub fn huge_page_resource(page_bytes: u64) -> String {
        format!("{HUGE_PAGES}{}", written(MEMORY, page_bytes))
    }

    /// What a kubelet reports as allocatable on `hardware`, whose memory includes its huge pages.
    pub fn allocatable(&self, hardware: &Resources) -> Resources {
        let mut left = hardware.clone();
        left.set(PODS, self.max_pods(hardware.get(CPU) / 1000));
        left.reduce(CPU, self.reserved_cpu());
        for (name, signal, default) in EVICTION {
            left.reduce(name, self.reserved(name));
            let threshold = self.eviction_threshold(signal, default);
            left.reduce(name, share(threshold, name, hardware.get(name)));
        }
        for (name, bytes) in hardware.iter() {
            if name.starts_with(HUGE_PAGES) {
                left.reduce(MEMORY, bytes);
            }
        }
        left
    }

    fn max_pods(&self, cpus: u64) -> u64 {
        let positive = |name| self.kubelet.get(name)?.as_u64().filter(|it| *it > 0);
        let by_cpus = positive("podsPerCore").map_or(u64::MAX, |it| it.saturating_mul(cpus));
        by_cpus.min(positive("maxPods").unwrap_or(DEFAULT_MAX_PODS))
    }

    pub(super) fn reserved_cpu(&self) -> u64 {
        let text = |name| self.kubelet.get(name).and_then(Value::as_str);
        match (text("reservedSystemCPUs"), self.reserved(CPU)) {
            (Some(list), _) if !list.is_empty() => cpu_ranges(list)
                .iter()
                .map(|it| it.end - it.start)
                .sum::<u64>()
                .saturating_mul(1000),
            (_, 0) if text("cpuManagerPolicy") == Some("static") => STATIC_POLICY_RESERVE,
            (_, reserved) => reserved,
        }
    }

    fn reserved(&self, name: &str) -> u64 {
        ["kubeReserved", "systemReserved"]
            .into_iter()
            .filter_map(|setting| amount_of(name, self.kubelet.get(setting)?.get(name)?.as_str()?))
            .fold(0, u64::saturating_add)
    }

    /// Setting one threshold switches the others' defaults off.
    fn eviction_threshold<'a>(&'a self, signal: &str, default: &'a str) -> &'a str {
        let Some(thresholds) = self.kubelet.get("evictionHard") else {
            return default;
        };
        let merges = self.kubelet.get("mergeDefaultEvictionSettings") == Some(&Value::Bool(true));
        let own = thresholds.get(signal).and_then(Value::as_str);
        own.unwrap_or(if merges { default } else { "0" })
    }
}

/// An amount, or a percentage of `total`. Both 0% and 100% switch a threshold off.
fn share(text: &str, name: &str, total: u64) -> u64 {
    match text.strip_suffix('%').map(str::parse::<f64>) {
        Some(Ok(percent)) if percent < 100.0 => (total as f64 * percent / 100.0).ceil() as u64,
        Some(_) => 0,
        None => amount_of(name, text).unwrap_or_default(),
    }
}

/// The kernel's suffixes are binary: `2M`, `1G`, `2048k`.
fn page_size(text: &str) -> Option<u64> {
    let text = text.to_ascii_uppercase();
    let text = text.trim_end_matches('B');
    let binary = if text.ends_with(['K', 'M', 'G']) {
        "i"
    } else {
        ""
    };
    amount_of(MEMORY, &format!("{text}{binary}"))
}

/// The CPUs of a list such as `0-3,8`.
pub(super) fn cpu_ranges(list: &str) -> Vec<Range<u64>> {
    let range = |part: &str| {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        let number = |text: &str| text.trim().parse::<u32>().ok().map(u64::from);
        Some(number(first)?..number(last)? + 1).filter(|it| !it.is_empty())
    };
    list.split(',').filter_map(range).collect()
}
