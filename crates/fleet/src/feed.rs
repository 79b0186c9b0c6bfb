//! An overview that follows the management cluster.

use std::{sync::Arc, time::Duration};

use anyhow::{Context as _, Result, bail};
use hostel_api::{capi::Machine, hosted_cluster::HostedCluster, node_pool::NodePool};
use hostel_reconcile::{Cache, Connection, Filter, Object, ObjectKey, one_line, plane_of};
use tokio::time::Instant;

use crate::Overview;

/// Watches the objects, so that a fresh overview costs no request.
pub struct Feed {
    clusters: Cache<HostedCluster>,
    pools: Cache<NodePool>,
    /// Absent where Cluster API is not installed, or this user may not see it.
    machines: Option<Cache<Machine>>,
}

/// What `Feed::wait` learns from one overview.
pub enum Look {
    Done,
    Waiting(String),
}

impl Feed {
    pub async fn open(management: &Connection, namespace: Option<&str>) -> Result<Self> {
        let filter = || namespace.map(Filter::namespace).unwrap_or_default();
        let (clusters, pools, machines) = tokio::join!(
            watch(management, filter()),
            watch(management, filter()),
            watch(management, Filter::default())
        );
        Ok(Self {
            clusters: clusters?,
            pools: pools?,
            machines: machines.ok(),
        })
    }

    /// Whether a HostedCluster that is watched maps to this control plane namespace.
    pub fn knows_plane(&self, plane: &str) -> bool {
        let mut unreadable = self.clusters.all_malformed().into_iter();
        !self.clusters.of_plane(plane).is_empty()
            || unreadable.any(|it| plane_of(&ObjectKey::from_meta(&it.metadata)) == plane)
    }

    pub fn cluster(&self, key: &ObjectKey) -> Option<Arc<HostedCluster>> {
        self.clusters.find(key)
    }

    pub fn pool(&self, key: &ObjectKey) -> Option<Arc<NodePool>> {
        self.pools.find(key)
    }

    /// Calls `notify` whenever the overview may have changed.
    pub fn on_change(&self, notify: impl Fn() + Clone + Send + Sync + 'static) {
        let (for_pools, for_machines) = (notify.clone(), notify.clone());
        self.clusters.on_touch(move |_| notify());
        self.pools.on_touch(move |_| for_pools());
        if let Some(machines) = &self.machines {
            machines.on_touch(move |_| for_machines());
        }
    }

    pub fn is_live(&self) -> bool {
        self.clusters.is_live()
    }

    pub fn overview(&self) -> Overview {
        Overview::of(
            &self.clusters.all(),
            &self.pools.all(),
            &self.machines.as_ref().map(Cache::all).unwrap_or_default(),
        )
    }

    /// Says what it waits for whenever that changes, and again in the error if time runs out.
    pub async fn wait(
        &self,
        limit: Duration,
        say: fn(String),
        look: impl Fn(&Overview) -> Result<Look>,
    ) -> Result<()> {
        let started = Instant::now();
        let mut said = String::new();
        while let Look::Waiting(waits) = look(&self.overview())? {
            let waits = one_line(if self.is_live() {
                &waits
            } else {
                "the management cluster does not answer"
            });
            if started.elapsed() > limit {
                bail!(
                    "gave up waiting: {waits}. The operator goes on; follow it with `hostel status --watch`"
                );
            }
            if waits != said {
                say(format!("  {waits}"));
                said = waits;
            }
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
        Ok(())
    }
}

pub async fn watch<K: Object>(management: &Connection, filter: Filter) -> Result<Cache<K>> {
    // A cache retries for ever, so a refusal is first drawn out with a list that matches nothing.
    management
        .list::<K>(Filter {
            fields: Filter::name("-").fields,
            ..filter.clone()
        })
        .await?;
    let cache = management.cache_where(filter);
    let listed = tokio::time::timeout(Duration::from_secs(60), cache.ready()).await;
    listed.with_context(|| format!("the management cluster did not list its {}s", K::kind(&())))?;
    Ok(cache)
}
