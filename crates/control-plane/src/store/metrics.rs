//! The metrics of etcd's upkeep.

use std::sync::LazyLock;

use hostel_reconcile::ObjectKey;
use prometheus_client::metrics::{counter::Counter, family::Family, gauge::Gauge};

use super::etcd::Status;

type Labels = Vec<(&'static str, String)>;

/// More than any runtime starts.
const MAX_MEMBERS: usize = 7;

#[derive(Clone, Copy)]
pub(super) enum Operation {
    Compaction,
    Defragmentation,
    Failure,
}

#[derive(Default)]
struct Metrics {
    size: Family<Labels, Gauge>,
    in_use: Family<Labels, Gauge>,
    full: Family<Labels, Gauge>,
    /// By [`Operation`].
    operations: [Family<Labels, Counter>; 3],
}

static METRICS: LazyLock<Metrics> = LazyLock::new(|| {
    let metrics = Metrics::default();
    let mut registry = hostel_reconcile::metrics::registry();
    let gauges = [
        ("size_bytes", "Size of a member's file", &metrics.size),
        ("in_use_bytes", "The part that holds data", &metrics.in_use),
        ("full", "1 while the NOSPACE alarm is on", &metrics.full),
    ];
    for (name, help, gauge) in gauges {
        registry.register(format!("hostel_etcd_{name}"), help, gauge.clone());
    }
    let counters = [
        ("compactions", "Compactions of a full etcd"),
        ("defragmentations", "Members defragmented"),
        ("upkeep_failures", "Attempts to free space that failed"),
    ];
    for ((name, help), counter) in counters.into_iter().zip(&metrics.operations) {
        registry.register(format!("hostel_etcd_{name}"), help, counter.clone());
    }
    metrics
});

fn labels(cluster: &ObjectKey, member: Option<usize>) -> Labels {
    let mut labels = vec![
        ("namespace", cluster.namespace.clone()),
        ("name", cluster.name.clone()),
    ];
    labels.extend(member.map(|index| ("member", index.to_string())));
    labels
}

/// What is not known has no series, rather than a stale one.
fn set(family: &Family<Labels, Gauge>, labels: &Labels, value: Option<i64>) {
    if let Some(value) = value {
        family.get_or_create(labels).set(value);
    } else {
        family.remove(labels);
    }
}

pub(super) fn observe(cluster: &ObjectKey, members: &[Option<Status>], is_full: Option<bool>) {
    set(
        &METRICS.full,
        &labels(cluster, None),
        is_full.map(i64::from),
    );
    for index in 0..MAX_MEMBERS {
        let labels = labels(cluster, Some(index));
        let status = members.get(index).copied().flatten();
        set(&METRICS.size, &labels, status.map(|it| it.db_size));
        set(&METRICS.in_use, &labels, status.map(|it| it.db_size_in_use));
    }
}

pub(super) fn count(cluster: &ObjectKey, operation: Operation) {
    let counters = &METRICS.operations[operation as usize];
    counters.get_or_create(&labels(cluster, None)).inc();
}

pub(super) fn forget(cluster: &ObjectKey) {
    observe(cluster, &[], None);
    for counters in &METRICS.operations {
        counters.remove(&labels(cluster, None));
    }
}
