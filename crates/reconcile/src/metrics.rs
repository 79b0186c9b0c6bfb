//! The process's Prometheus metrics.

use std::{sync::LazyLock, time::Duration};

use parking_lot::{Mutex, MutexGuard};
use prometheus_client::{
    metrics::{counter::Counter, family::Family, gauge::Gauge, histogram::Histogram},
    registry::{Metric, Registry},
};

type Counters = Family<[(&'static str, String); 2], Counter>;
type ByController<M> = Family<[(&'static str, &'static str); 1], M>;

static REGISTRY: LazyLock<Mutex<Registry>> = LazyLock::new(Mutex::default);
static RECONCILES: LazyLock<Family<[(&str, &str); 2], Counter>> = LazyLock::new(|| {
    registered(
        "hostel_reconciles",
        "Reconciles of each controller",
        Family::default(),
    )
});
static DURATIONS: LazyLock<ByController<Histogram>> = LazyLock::new(|| {
    let buckets: fn() -> Histogram = || Histogram::new([0.001, 0.01, 0.1, 0.5, 1.0, 5.0, 30.0]);
    let family = Family::new_with_constructor(buckets);
    registered(
        "hostel_reconcile_duration_seconds",
        "How long reconciles take",
        family,
    )
});
static DEPTHS: LazyLock<ByController<Gauge>> = LazyLock::new(|| {
    registered(
        "hostel_queue_depth",
        "Keys that wait for a reconcile",
        Family::default(),
    )
});
static REQUESTS: LazyLock<Counters> = LazyLock::new(|| {
    registered(
        "hostel_api_requests",
        "Requests to API servers, watches aside",
        Family::default(),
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

/// Adds `metric` to the registry, and returns it. Call it once for each name.
pub fn registered<M: Metric + Clone>(name: &str, help: &str, metric: M) -> M {
    registry().register(name, help, metric.clone());
    metric
}

pub fn gauge(name: &str, help: &str) -> Gauge {
    registered(name, help, Gauge::default())
}

/// All queues of one controller add to the same gauge.
pub(crate) fn queue_depth(controller: &'static str) -> Gauge {
    DEPTHS.get_or_create(&[("controller", controller)]).clone()
}

pub(crate) fn count_reconcile(controller: &'static str, succeeded: bool, took: Duration) {
    let result = if succeeded { "success" } else { "error" };
    (RECONCILES.get_or_create(&[("controller", controller), ("result", result)])).inc();
    (DURATIONS.get_or_create(&[("controller", controller)])).observe(took.as_secs_f64());
}

pub(crate) fn count_request(verb: &str, kind: &str) {
    REQUESTS
        .get_or_create(&[("verb", verb.to_owned()), ("kind", kind.to_owned())])
        .inc();
}
