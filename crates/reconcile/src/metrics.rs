//! The process's Prometheus metrics.

use std::sync::LazyLock;

use parking_lot::{Mutex, MutexGuard};
use prometheus_client::{
    metrics::{counter::Counter, family::Family, gauge::Gauge},
    registry::Registry,
};

type Counters = Family<[(&'static str, String); 2], Counter>;

static REGISTRY: LazyLock<Mutex<Registry>> = LazyLock::new(Mutex::default);
static PASSES: LazyLock<Counters> =
    LazyLock::new(|| counters("hostel_reconciles", "Passes of each controller"));
static REQUESTS: LazyLock<Counters> = LazyLock::new(|| {
    counters(
        "hostel_api_requests",
        "Requests to API servers, watches aside",
    )
});

/// Register metrics and collectors here, once.
pub fn registry() -> MutexGuard<'static, Registry> {
    REGISTRY.lock()
}

/// All metrics in the OpenMetrics text format.
pub fn encode() -> String {
    let mut text = String::new();
    // Writing to a String cannot fail.
    let _ = prometheus_client::encoding::text::encode(&mut text, &registry());
    text
}

/// Registers a gauge without labels. Call it once for each name.
pub fn gauge(name: &str, help: &str) -> Gauge {
    let gauge = Gauge::default();
    registry().register(name, help, gauge.clone());
    gauge
}

fn counters(name: &str, help: &str) -> Counters {
    let family = Counters::default();
    registry().register(name, help, family.clone());
    family
}

pub(crate) fn count_pass(controller: &str, succeeded: bool) {
    let result = if succeeded { "success" } else { "error" };
    PASSES
        .get_or_create(&[
            ("controller", controller.to_owned()),
            ("result", result.to_owned()),
        ])
        .inc();
}

pub(crate) fn count_request(verb: &str, kind: &str) {
    REQUESTS
        .get_or_create(&[("verb", verb.to_owned()), ("kind", kind.to_owned())])
        .inc();
}
