//! What ClusterPolicies have recorded on each cluster, as metrics. It is read from the cache at each scrape.

use std::sync::{Arc, Weak};

use hostel_api::hosted_cluster::{HostedCluster, policies::UpgradeState, sleep::SleepState};
use hostel_reconcile::{Cache, ObjectKey, Shard, Tenancy, metrics::registry};
use prometheus_client::{
    collector::Collector,
    encoding::{DescriptorEncoder, EncodeMetric},
    metrics::{MetricType, gauge::ConstGauge},
};

type Reading = fn(&HostedCluster) -> Option<i64>;

const GAUGES: [(&str, &str, Reading); 5] = [
    (
        "hostel_backup_last_success_timestamp_seconds",
        "The time of the newest backup that was read back",
        |it| Some(it.backup()?.last.as_ref()?.0.as_second()),
    ),
    (
        "hostel_backup_due_timestamp_seconds",
        "When the next backup is due",
        |it| Some(it.backup()?.due.as_ref()?.0.as_second()),
    ),
    (
        "hostel_backup_failing",
        "Whether the last attempt at a backup failed",
        |it| Some(it.backup()?.failure.is_some().into()),
    ),
    (
        "hostel_upgrade_failed",
        "Whether the cluster's upgrade halts the waves",
        |it| Some((it.upgrade()?.state == UpgradeState::Failed).into()),
    ),
    (
        "hostel_cluster_asleep",
        "Whether the cluster sleeps",
        |it| Some((it.sleep()?.state == SleepState::Asleep).into()),
    ),
];

type Source = (Cache<HostedCluster>, Shard);

/// The gauges are served for as long as the result is kept.
pub(super) fn publish(clusters: Cache<HostedCluster>, shard: Shard) -> Arc<Source> {
    let source = Arc::new((clusters, shard));
    registry().register_collector(Box::new(Gauges(Arc::downgrade(&source))));
    source
}

#[derive(Debug)]
struct Gauges(Weak<Source>);

impl Collector for Gauges {
    fn encode(&self, mut encoder: DescriptorEncoder) -> std::fmt::Result {
        let Some(source) = self.0.upgrade() else {
            return Ok(());
        };
        let mut clusters = source.0.all();
        clusters.retain(|it| source.1.serves(&Tenancy::of_cluster(it)));
        for (metric, help, read) in GAUGES {
            let mut family = encoder.encode_descriptor(metric, help, None, MetricType::Gauge)?;
            for (key, value) in clusters
                .iter()
                .filter_map(|it| Some((ObjectKey::of(&**it), read(it)?)))
            {
                let labels = [("namespace", key.namespace.as_str()), ("name", &key.name)];
                ConstGauge::new(value).encode(family.encode_family(&labels)?)?;
            }
        }
        Ok(())
    }
}
