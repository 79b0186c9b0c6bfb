//! The NUMAResourcesOperator's controller: an exporter for each pool.

pub(crate) mod access;
mod check;
mod status;
mod workload;

use std::{collections::BTreeSet, sync::Arc};

use hostel_api::numa::{NodeResourceTopology, NumaOperator, OPERATOR_NAME};
use hostel_reconcile::{Cache, Connection, Controller, Next, Object, ObjectKey};
use jiff::Timestamp;
use k8s_openapi::api::{
    apps::v1::DaemonSet,
    core::v1::{ConfigMap, Node},
};
use kube::{
    Resource, ResourceExt,
    core::{Selector, SelectorExt},
};

use self::{check::Settings, status::Served};
use crate::{
    Error, Image,
    exporter::{POOL_LABEL, simulated},
    objects::{Report, Site, of_exporters},
    platform::{Platform, Pool, invalid},
    progress::{Fault, INTERNAL_ERROR},
    singleton::{RECHECK, Singleton, follow, follow_reports, label},
};

const UNPROCESSABLE: Option<u16> = Some(422);

struct Reconciler<'a> {
    cluster: &'a Connection,
    platform: &'a dyn Platform,
    namespace: &'a str,
    image: &'a dyn Image,
    operators: Singleton<NumaOperator>,
    daemon_sets: Cache<DaemonSet>,
    config_maps: Cache<ConfigMap>,
    reports: Cache<Report>,
    nodes: Cache<Node>,
}

pub(crate) async fn serve(
    cluster: &Connection,
    platform: &dyn Platform,
    namespace: &str,
    image: &dyn Image,
) {
    let operators = Singleton::appears(cluster, "numa", OPERATOR_NAME).await;
    let ours = of_exporters();
    let reconciler = Reconciler {
        cluster,
        platform,
        namespace,
        image,
        operators,
        daemon_sets: cluster.cache_where(ours.clone().in_namespace(namespace)),
        config_maps: cluster.cache_where(ours.clone().in_namespace(namespace)),
        reports: cluster.cache_where(ours),
        nodes: cluster.cache(),
    };
    let Singleton { wake, queue, .. } = &reconciler.operators;
    let on_report = Arc::clone(wake);
    reconciler.nodes.on_change(move |old, new| {
        if old.and_then(simulated::note_of) != new.and_then(simulated::note_of) {
            on_report();
        }
    });
    tokio::join!(
        platform.follow(wake),
        follow(&reconciler.daemon_sets, wake),
        follow(&reconciler.config_maps, wake),
        // An exporter that is on its way out may publish once more.
        follow_reports(&reconciler.reports, wake),
    );
    Controller::on(queue.clone())
        .run(|key| reconciler.reconcile(key))
        .await;
}

impl Reconciler<'_> {
    async fn reconcile(&self, key: ObjectKey) -> Result<Next, Error> {
        let Some(operator) = self.operators.find(&key) else {
            if !self.operators.objects.is_live() {
                return Ok(RECHECK);
            }
            // The rest goes with its owner, but a report's owner is its Node.
            if key.name == OPERATOR_NAME && self.operators.objects.malformed(&key).is_none() {
                self.prune(&self.reports, &BTreeSet::new()).await?;
            }
            return Ok(Next::Idle);
        };
        if key.name == OPERATOR_NAME && check::is_paused(&operator) {
            return Ok(Next::Idle);
        }
        let (outcome, result) = match self.plan(&operator) {
            Err(fault) => (Err(fault), Ok(Next::Idle)),
            Ok((settings, pools)) => match self.deploy(&operator, &settings, &pools).await {
                Ok(outcome) => (outcome.map(|served| (served, pools)), Ok(RECHECK)),
                Err(error) => (Err(Fault::new(INTERNAL_ERROR, &error)), Err(error)),
            },
        };
        let now = Timestamp::now();
        let status = match outcome {
            Ok((served, pools)) => {
                let tolerated = check::several_pools(&operator, &pools);
                status::deployed(&operator, self.namespace, &served, tolerated, now)
            }
            Err(fault) => status::refused(&operator, fault, now),
        };
        self.cluster.patch_status(&*operator, &status).await?;
        result
    }

    /// The settings of each group, and the groups' pools.
    fn plan(&self, operator: &NumaOperator) -> Result<(Vec<Settings>, Vec<Pool>), Fault> {
        if operator.name_any() != OPERATOR_NAME {
            let problem =
                format!("only the resource named {OPERATOR_NAME} is served; delete this one");
            return Err(Fault::new(
                "IncorrectNUMAResourcesOperatorResourceName",
                problem,
            ));
        }
        let settings = check::check(&operator.spec)?;
        let daemon_sets = self.daemon_sets.all();
        let served = daemon_sets.iter().filter_map(|it| label(&**it, POOL_LABEL));
        let pools = self.platform.resolve(
            &operator.spec.node_groups,
            &served.map(str::to_owned).collect(),
        )?;
        Ok((settings, pools))
    }

    /// The fault is a group that the API server does not accept.
    async fn deploy(
        &self,
        operator: &NumaOperator,
        settings: &[Settings],
        pools: &[Pool],
    ) -> Result<Result<Vec<Served>, Fault>, Error> {
        let owner = operator.controller_owner_ref(&());
        let site = Site {
            namespace: self.namespace,
            owner: owner.as_ref(),
        };
        if !pools.is_empty() {
            access::grant(self.cluster, site).await?;
        }
        let mut served = Vec::new();
        for pool in pools {
            let settings = &settings[pool.group];
            let image = workload::Image {
                name: self.image.provide().await?,
                pull_policy: self.image.pull_policy(),
            };
            let wanted = workload::workload(site, &operator.spec, pool, settings, &image)?;
            self.apply(&self.config_maps, wanted.config_map).await?;
            let daemon_set = match self.apply(&self.daemon_sets, wanted.daemon_set).await {
                Err(error) if error.code == UNPROCESSABLE => {
                    let problem = format!(
                        "gives pods that Kubernetes refuses; correct it: {}",
                        error.message
                    );
                    return Ok(Err(invalid(pool.group, problem)));
                }
                applied => applied?,
            };
            self.report_for_simulated_nodes(pool).await?;
            served.push(Served {
                pool: pool.clone(),
                config: settings.config.clone(),
                daemon_set,
            });
        }
        let kept = pools
            .iter()
            .map(|pool| workload::pool_label(&pool.name))
            .collect();
        self.prune(&self.daemon_sets, &kept).await?;
        self.prune(&self.config_maps, &kept).await?;
        self.prune(&self.reports, &kept).await?;
        Ok(Ok(served))
    }

    async fn report_for_simulated_nodes(&self, pool: &Pool) -> Result<(), Error> {
        let Ok(members) = Selector::try_from(pool.nodes.clone()) else {
            return Ok(());
        };
        for node in self
            .nodes
            .all()
            .iter()
            .filter(|it| members.matches(it.labels()))
        {
            if let Some(report) = simulated::report(node, workload::pool_label(&pool.name)) {
                // Whole reports are watched only in a cluster that has such nodes.
                let live = self
                    .cluster
                    .cache_where::<NodeResourceTopology>(of_exporters());
                self.apply(&live, report).await?;
            }
        }
        Ok(())
    }

    /// Returns the object as it now is.
    async fn apply<K: Object>(&self, cache: &Cache<K>, wanted: K) -> hostel_reconcile::Result<K> {
        let live = cache.find(&ObjectKey::of(&wanted));
        let written = self.cluster.apply(&wanted, live.as_deref()).await?;
        Ok(written.or(live.map(Arc::unwrap_or_clone)).unwrap_or(wanted))
    }

    async fn prune<K: Object>(
        &self,
        cache: &Cache<K>,
        kept: &BTreeSet<String>,
    ) -> Result<(), Error> {
        for object in cache.all() {
            if label(&*object, POOL_LABEL).is_some_and(|pool| !kept.contains(pool)) {
                self.cluster.delete(&*object).await?;
            }
        }
        Ok(())
    }
}
