//! When each cluster's certificates expire. It is read from the cache at each scrape, so that a
//! cluster that is paused or blocked, whose certificates are not renewed, is reported too.

use std::sync::{Arc, Weak};

use hostel_api::keys::CLUSTER;
use hostel_reconcile::{Cache, ObjectKey, metrics::registry};
use k8s_openapi::api::core::v1::Secret;
use kube::ResourceExt;
use prometheus_client::{
    collector::Collector,
    encoding::{DescriptorEncoder, EncodeMetric},
    metrics::{MetricType, gauge::ConstGauge},
};

use super::objects;

/// The gauges are served for as long as the result is kept.
pub(super) fn publish(secrets: Cache<Secret>) -> Arc<Cache<Secret>> {
    let secrets = Arc::new(secrets);
    registry().register_collector(Box::new(Expiry(Arc::downgrade(&secrets))));
    secrets
}

#[derive(Debug)]
struct Expiry(Weak<Cache<Secret>>);

impl Collector for Expiry {
    fn encode(&self, mut encoder: DescriptorEncoder) -> std::fmt::Result {
        let Some(secrets) = self.0.upgrade() else {
            return Ok(());
        };
        let mut family = encoder.encode_descriptor(
            "hostel_certificate_expiry_timestamp_seconds",
            "When a certificate of a hosted cluster expires",
            None,
            MetricType::Gauge,
        )?;
        for secret in secrets.all() {
            if secret.name_any() == objects::KEYS_SECRET
                && let Some(cluster) = ObjectKey::annotated(secret.as_ref(), CLUSTER)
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
