//! When each cluster's certificates expire. It is read from the cache at each scrape, so that a
//! cluster whose renewal fails is reported too.

use std::sync::{Arc, Weak};

use hostel_api::keys::CLUSTER;
use hostel_reconcile::{Cache, ObjectKey, Shard, Tenancy, metrics::registry};
use k8s_openapi::api::core::v1::Secret;
use kube::ResourceExt;
use prometheus_client::{
    collector::Collector,
    encoding::{DescriptorEncoder, EncodeMetric},
    metrics::{MetricType, gauge::ConstGauge},
};

use crate::objects;

/// The gauges are served for as long as the result is kept.
pub(super) fn publish(secrets: Cache<Secret>, shard: Shard) -> Arc<Source> {
    let source = Arc::new(Source { secrets, shard });
    registry().register_collector(Box::new(Expiry(Arc::downgrade(&source))));
    source
}

pub(super) struct Source {
    secrets: Cache<Secret>,
    shard: Shard,
}

#[derive(Debug)]
struct Expiry(Weak<Source>);

impl Collector for Expiry {
    fn encode(&self, mut encoder: DescriptorEncoder) -> std::fmt::Result {
        let Some(source) = self.0.upgrade() else {
            return Ok(());
        };
        let mut family = encoder.encode_descriptor(
            "hostel_certificate_expiry_timestamp_seconds",
            "When a certificate of a hosted cluster expires",
            None,
            MetricType::Gauge,
        )?;
        for secret in source.secrets.all() {
            if secret.name_any() == objects::KEYS_SECRET
                && let Some(cluster) = ObjectKey::annotated(secret.as_ref(), CLUSTER)
                && source.shard.serves(&Tenancy::Cluster(cluster.clone()))
                && let Some(keys) = objects::stored_keys(&secret)
            {
                for (certificate, expiry) in keys.expiries() {
                    let labels = [
                        ("namespace", cluster.namespace.as_str()),
                        ("name", &cluster.name),
                        ("certificate", certificate),
                    ];
                    ConstGauge::new(expiry).encode(family.encode_family(&labels)?)?;
                }
            }
        }
        Ok(())
    }
}
