//! Metrics of pools, under upstream's names. The gauges are read from the caches at each scrape.

use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock, Weak};

use hostel_api::conditions::find;
use hostel_api::hosted_cluster::HostedCluster;
use hostel_api::node_pool::NodePool;
use hostel_api::shapes;
use hostel_reconcile::{
    Cache, Shard, Tenancy,
    metrics::{registered, registry},
};
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::ResourceExt;
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric};
use prometheus_client::metrics::{
    MetricType, counter::Counter, family::Family, gauge::ConstGauge, histogram::Histogram,
};

use crate::condition::*;

type Labels = Vec<(&'static str, String)>;

static PARSES: LazyLock<Counter> = LazyLock::new(|| {
    let help = "Times that a pool's configuration was parsed";
    registered("hostel_nodepool_config_parses", help, Counter::default())
});
static ROTATIONS: LazyLock<Counter> = LazyLock::new(|| {
    registered(
        "ign_server_token_rotation",
        "Rotations of pools' tokens",
        Counter::default(),
    )
});
static TRANSITIONS: LazyLock<Family<Labels, Histogram>> = LazyLock::new(|| {
    let buckets = || {
        Histogram::new([
            5.0, 10.0, 20.0, 30.0, 60.0, 90.0, 120.0, 180.0, 300.0, 600.0,
        ])
    };
    let help = "How long a condition of a pool took to become True";
    let family = Family::new_with_constructor(buckets as fn() -> Histogram);
    registered("hypershift_nodepools_transition_seconds", help, family)
});

pub(super) fn count_parse() {
    PARSES.inc();
}

/// Counts what one reconcile has done to a pool.
pub(super) fn observe(before: &NodePool, after: Option<&NodePool>, rotations: usize) {
    ROTATIONS.inc_by(rotations as u64);
    let (Some(before), Some(after)) = (&before.status, after.and_then(|it| it.status.as_ref()))
    else {
        return;
    };
    for kind in [
        REACHED_IGNITION_ENDPOINT,
        ALL_MACHINES_READY,
        ALL_NODES_HEALTHY,
    ] {
        if let Some(old) = find(&before.conditions, kind).filter(|it| it.status != "True")
            && let Some(new) = find(&after.conditions, kind).filter(|it| it.status == "True")
        {
            let took = new
                .last_transition_time
                .0
                .duration_since(old.last_transition_time.0);
            let labels = vec![("condition", kind.to_owned())];
            TRANSITIONS
                .get_or_create(&labels)
                .observe(took.as_secs_f64());
        }
    }
}

pub(super) struct Published {
    pools: Cache<NodePool>,
    clusters: Cache<HostedCluster>,
    shard: Shard,
}

/// The gauges are served for as long as the result is kept.
pub(super) fn publish(
    pools: Cache<NodePool>,
    clusters: Cache<HostedCluster>,
    shard: Shard,
) -> Arc<Published> {
    LazyLock::force(&ROTATIONS);
    let published = Arc::new(Published {
        pools,
        clusters,
        shard,
    });
    registry().register_collector(Box::new(Scraper(Arc::downgrade(&published))));
    published
}

#[derive(Debug)]
struct Scraper(Weak<Published>);

impl Collector for Scraper {
    fn encode(&self, mut encoder: DescriptorEncoder) -> std::fmt::Result {
        let Some(source) = self.0.upgrade() else {
            return Ok(());
        };
        let mut gauges = Gauges::default();
        let pools = source.pools.all().into_iter();
        for pool in pools.filter(|pool| source.shard.serves(&Tenancy::of_pool(pool))) {
            let namespace = pool.namespace().unwrap_or_default();
            let cluster = source.clusters.get(&namespace, &pool.spec.cluster_name);
            gauges.count(&cluster.unwrap_or_default(), &pool, Timestamp::now());
        }
        for ((name, help), series) in gauges.0 {
            let mut family = encoder.encode_descriptor(name, help, None, MetricType::Gauge)?;
            for (labels, value) in series {
                ConstGauge::new(value).encode(family.encode_family(&labels)?)?;
            }
        }
        Ok(())
    }
}

/// Name and help.
type Gauge = (&'static str, &'static str);

const POOLS: Gauge = ("hypershift_nodepools", "Pools");
const FAILING: Gauge = (
    "hypershift_nodepools_failure_conditions",
    "Pools with a condition amiss",
);
const SIZE: Gauge = ("hypershift_nodepools_size", "A pool's spec.replicas");
const AVAILABLE: Gauge = (
    "hypershift_nodepools_available_replicas",
    "A pool's available nodes",
);
const STARTING: Gauge = (
    "hypershift_nodepools_initial_rolling_out_duration_seconds",
    "The age of a pool whose first machines are not all available",
);
const DELETING: Gauge = (
    "hypershift_nodepools_deleting_duration_seconds",
    "How long a pool has been deleting",
);
const CLUSTER_POOLS: Gauge = ("hypershift_hostedcluster_nodepools", "A cluster's pools");
const VCPUS: Gauge = (
    "hypershift_cluster_vcpus",
    "CPUs of a cluster's nodes of known types",
);
const VCPUS_UNKNOWN: Gauge = (
    "hypershift_cluster_vcpus_computation_error",
    "A cluster's pools whose CPUs are not known",
);

#[derive(Default)]
struct Gauges(BTreeMap<Gauge, BTreeMap<Labels, i64>>);

impl Gauges {
    fn add(&mut self, gauge: Gauge, labels: &[&[(&'static str, &str)]], value: impl Into<i64>) {
        let labels = labels
            .concat()
            .into_iter()
            .map(|(key, text)| (key, text.to_owned()))
            .collect();
        *self.0.entry(gauge).or_default().entry(labels).or_default() += value.into();
    }

    fn count(&mut self, cluster: &HostedCluster, pool: &NodePool, now: Timestamp) {
        let status = pool.status.clone().unwrap_or_default();
        let (namespace, name) = (pool.namespace().unwrap_or_default(), pool.name_any());
        let id = cluster.spec.cluster_id.as_deref().unwrap_or_default();
        let platform: &[_] = &[("platform", pool.spec.platform.type_.as_str())];
        let cluster_name = pool.spec.cluster_name.as_str();

        self.add(POOLS, &[platform], 1);
        for it in status
            .conditions
            .iter()
            .filter(|it| is_failure(&it.type_, &it.status))
        {
            let polarity = if it.status == "False" { "not_" } else { "" };
            self.add(
                FAILING,
                &[
                    platform,
                    &[("condition", &format!("{polarity}{}", it.type_))],
                ],
                1,
            );
        }

        let own = [
            ("namespace", &*namespace),
            ("name", &name),
            ("_id", id),
            ("cluster_name", cluster_name),
        ];
        let age = |since: Time| now.duration_since(since.0).as_secs();
        self.add(AVAILABLE, &[&own, platform], status.replicas);
        for (gauge, value) in [
            (SIZE, pool.spec.replicas.map(i64::from)),
            (
                STARTING,
                pool.creation_timestamp()
                    .filter(|_| status.version.is_none())
                    .map(age),
            ),
            (DELETING, pool.metadata.deletion_timestamp.clone().map(age)),
        ] {
            value
                .into_iter()
                .for_each(|value| self.add(gauge, &[&own, platform], value));
        }

        let of_cluster = [
            ("namespace", &*namespace),
            ("name", cluster_name),
            ("_id", id),
            ("platform", cluster.spec.platform.type_.as_str()),
        ];
        self.add(CLUSTER_POOLS, &[&of_cluster], 1);
        match pool
            .named_instance_type()
            .and_then(|name| shapes::for_pool(pool, name))
        {
            Some(shape) => {
                self.add(
                    VCPUS,
                    &[&of_cluster],
                    i64::from(shape.cpus) * i64::from(status.replicas),
                );
            }
            None => self.add(
                VCPUS_UNKNOWN,
                &[&of_cluster, &[("reason", "UnknownInstanceType")]],
                1,
            ),
        }
    }
}
