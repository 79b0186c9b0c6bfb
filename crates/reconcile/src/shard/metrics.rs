//! Says of every cluster whether this shard serves it. Summed over the shards, each should give 1.

use prometheus_client::{
    collector::Collector,
    encoding::{DescriptorEncoder, EncodeMetric},
    metrics::{MetricType, gauge::ConstGauge},
};
use tokio::sync::watch;

use super::roster::Roster;

pub(super) struct Served(pub watch::Receiver<Roster>);

impl std::fmt::Debug for Served {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Served")
    }
}

impl Collector for Served {
    fn encode(&self, mut encoder: DescriptorEncoder) -> std::fmt::Result {
        let mut family = encoder.encode_descriptor(
            "hostel_cluster_served",
            "Whether this shard serves a hosted cluster",
            None,
            MetricType::Gauge,
        )?;
        for (cluster, served) in self.0.borrow().clusters() {
            let labels = [
                ("namespace", cluster.namespace.as_str()),
                ("name", &cluster.name),
            ];
            ConstGauge::new(i64::from(served)).encode(family.encode_family(&labels)?)?;
        }
        Ok(())
    }
}
