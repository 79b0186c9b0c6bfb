//! The Ignition server's metrics, under upstream's names where it has one.

use std::sync::LazyLock;

use prometheus_client::metrics::{
    counter::Counter,
    family::Family,
    gauge::Gauge,
    histogram::{Histogram, exponential_buckets},
};

type Counters = Family<[(&'static str, String); 1], Counter>;

pub(super) struct Metrics {
    pub served: Counters,
    pub refused: Counters,
    pub misses: Counter,
    pub payloads: Gauge,
    pub rendering: Histogram,
}

pub(super) static METRICS: LazyLock<Metrics> = LazyLock::new(|| {
    let metrics = Metrics {
        served: Counters::default(),
        refused: Counters::default(),
        misses: Counter::default(),
        payloads: Gauge::default(),
        rendering: Histogram::new(exponential_buckets(0.001, 4.0, 7)),
    };
    let mut registry = hostel_reconcile::metrics::registry();
    registry.register(
        "ign_server_get_request",
        "Payloads served, by pool",
        metrics.served.clone(),
    );
    registry.register(
        "hostel_ignition_refusals",
        "Requests refused, by status",
        metrics.refused.clone(),
    );
    registry.register(
        "ign_server_payload_cache_miss",
        "Tokens that found no payload",
        metrics.misses.clone(),
    );
    registry.register(
        "ign_server_payload_cache_total",
        "Payloads in memory",
        metrics.payloads.clone(),
    );
    registry.register(
        "ign_server_payload_generation_seconds",
        "Time to render a payload",
        metrics.rendering.clone(),
    );
    metrics
});
