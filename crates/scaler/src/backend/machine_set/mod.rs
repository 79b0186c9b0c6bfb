//! Pools of a self-managed OpenShift cluster, as shares of its MachineSets or as copies of them.

mod marks;
mod settle;
pub(crate) mod shares;
mod source;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use async_trait::async_trait;
use hostel_api::shapes::Shape;
use hostel_reconcile::{Cache, Connection, Filter};
use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;

use self::shares::{Share, Shares};
use super::{
    Backend, BackendError, Pool, PoolSpec,
    openshift::{Machine, MachineSet},
};

/// Where OpenShift keeps its MachineSets.
pub const NAMESPACE: &str = "openshift-machine-api";
/// OpenShift writes the same objects, so a conflict is usual.
const ATTEMPTS: usize = 5;

/// How new pools are made. Those that the other strategy made are still served.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Strategy {
    /// Grow a MachineSet of the instance type.
    #[default]
    Reuse,
    /// Copy one.
    Duplicate,
}

pub struct MachineSets {
    cluster: Connection,
    filter: Filter,
    strategy: Strategy,
    nodes: Cache<Node>,
}

impl MachineSets {
    pub fn new(cluster: Connection, namespace: &str, strategy: Strategy) -> Self {
        Self {
            nodes: cluster.cache(),
            cluster,
            filter: Filter::namespace(namespace),
            strategy,
        }
    }

    /// The types that pools can be made of.
    pub async fn instance_types(&self) -> Result<BTreeSet<String>, BackendError> {
        let sets = self.sets().await?;
        let types = sets.iter().filter_map(|(set, _)| self.offers(set));
        Ok(types.map(str::to_owned).collect())
    }

    fn offers<'a>(&self, set: &'a MachineSet) -> Option<&'a str> {
        // The cluster autoscaler would take back what we add.
        let contested = self.strategy == Strategy::Reuse && source::is_autoscaled(set);
        let usable =
            !contested && !source::is_copy(set) && set.metadata.deletion_timestamp.is_none();
        source::instance_type(set).filter(|_| usable)
    }

    async fn sets(&self) -> Result<Vec<(MachineSet, Shares)>, BackendError> {
        let with_shares = |set: MachineSet| {
            let record = set.annotations().get(shares::ANNOTATION);
            match record.map(|text| Shares::decode(text)).transpose() {
                Ok(shares) => Ok((set, shares.unwrap_or_default())),
                Err(why) => Err(BackendError::Unavailable(format!(
                    "cannot read the annotation {} of MachineSet {}: {why}",
                    shares::ANNOTATION,
                    set.name_any()
                ))),
            }
        };
        let sets = self.cluster.list(self.filter.clone()).await?;
        sets.into_iter().map(with_shares).collect()
    }

    /// Settles the MachineSet that `choose` returns, with its changed record.
    async fn change(
        &self,
        choose: impl Fn(Vec<(MachineSet, Shares)>) -> Result<Option<(MachineSet, Shares)>, BackendError>,
    ) -> Result<(), BackendError> {
        let mut outcome = Ok(());
        for _ in 0..ATTEMPTS {
            let Some((set, mut shares)) = choose(self.sets().await?)? else {
                return Ok(());
            };
            let machines = self.cluster.list(self.filter.clone()).await?;
            outcome = self.settle(&set, &mut shares, &machines).await;
            if !outcome.as_ref().is_err_and(|error| error.is_conflict()) {
                break;
            }
        }
        Ok(outcome?)
    }

    fn source_for(
        &self,
        pool: &PoolSpec,
        sets: Vec<(MachineSet, Shares)>,
    ) -> Result<(MachineSet, Shares), BackendError> {
        let wanted = pool.instance_type.as_str();
        let found = (sets.into_iter()).find(|(set, _)| self.offers(set) == Some(wanted));
        found.ok_or_else(|| {
            let proviso = match self.strategy {
                Strategy::Reuse => " and no MachineAutoscaler",
                Strategy::Duplicate => "",
            };
            BackendError::Refused(format!(
                "there is no MachineSet with the instance type {wanted:?}{proviso}; \
                 add one, which may have 0 replicas"
            ))
        })
    }
}

/// The MachineSet that holds pool `name`, with `change` made to its share.
fn holding(
    sets: &[(MachineSet, Shares)],
    name: &str,
    change: impl FnOnce(&mut Share),
) -> Option<(MachineSet, Shares)> {
    let found = sets
        .iter()
        .find(|(_, shares)| shares.pools.contains_key(name));
    let (set, mut shares) = found?.clone();
    change(shares.pools.get_mut(name)?);
    Some((set, shares))
}

fn is_deleting(sets: &[(MachineSet, Shares)], name: &str) -> Option<bool> {
    (sets.iter()).find_map(|(_, shares)| Some(shares.pools.get(name)?.deleting))
}

fn problem(set: &MachineSet, share: &Share, machines: &[Machine]) -> Option<String> {
    let mut members =
        (machines.iter()).filter(|machine| share.machines.contains(&machine.name_any()));
    let failed = members.find_map(|machine| {
        let message = machine.status["errorMessage"].as_str()?;
        Some(format!("Machine {}: {message}", machine.name_any()))
    });
    failed.or_else(|| Some(set.status["errorMessage"].as_str()?.to_owned()))
}

#[async_trait]
impl Backend for MachineSets {
    /// A Machine's name adds six characters to its MachineSet's, and can be a host name.
    fn max_name_length(&self) -> usize {
        57
    }

    async fn list(&self) -> Result<Vec<Pool>, BackendError> {
        let mut sets = self.sets().await?;
        sets.retain(|(_, shares)| !shares.pools.is_empty());
        if sets.is_empty() {
            return Ok(Vec::new());
        }
        let machines = self.cluster.list(self.filter.clone()).await?;
        let mut pools = Vec::new();
        for (set, mut shares) in sets {
            let trouble = self.settle(&set, &mut shares, &machines).await.err();
            let trouble = trouble.filter(|error| !error.is_conflict());
            pools.extend(shares.pools.iter().map(|(name, share)| {
                Pool {
                    is_refused: false,
                    spec: share.spec(name),
                    deleting: share.deleting,
                    machines: 0,
                    problem: (trouble.as_ref().map(ToString::to_string))
                        .or_else(|| problem(&set, share, &machines)),
                }
            }));
        }
        Ok(pools)
    }

    async fn create(&self, pool: &PoolSpec) -> Result<(), BackendError> {
        let name = &pool.name;
        let sets = self.sets().await?;
        match (is_deleting(&sets, name), self.strategy) {
            (Some(false), _) => Ok(()),
            (Some(true), _) => Err(BackendError::Unavailable(format!(
                "an earlier pool {name} is still being deleted"
            ))),
            (None, Strategy::Reuse) => {
                self.change(|sets| {
                    if let Some(begun) = holding(&sets, name, |_| {}) {
                        return Ok(Some(begun));
                    }
                    let (set, mut shares) = self.source_for(pool, sets)?;
                    shares.pools.entry(name.clone()).or_default().set(pool);
                    Ok(Some((set, shares)))
                })
                .await
            }
            (None, Strategy::Duplicate) => {
                if sets.iter().any(|(set, _)| set.name_any() == *name) {
                    return Err(BackendError::Refused(format!(
                        "there is a MachineSet {name} that the scaler did not make"
                    )));
                }
                let (set, _) = self.source_for(pool, sets)?;
                self.cluster.create(&source::copy(&set, pool)).await?;
                Ok(())
            }
        }
    }

    async fn update(&self, pool: &PoolSpec) -> Result<(), BackendError> {
        self.change(
            |sets| match holding(&sets, &pool.name, |share| share.set(pool)) {
                None => Err(BackendError::Unavailable(format!(
                    "pool {} is gone",
                    pool.name
                ))),
                found => Ok(found),
            },
        )
        .await
    }

    async fn delete(&self, pool: &Pool) -> Result<(), BackendError> {
        self.change(|sets| {
            Ok(holding(&sets, &pool.spec.name, |share| {
                share.deleting = true
            }))
        })
        .await
    }

    async fn shapes(&self) -> Result<BTreeMap<String, Shape>, BackendError> {
        let sets = self.cluster.cache_where::<MachineSet>(self.filter.clone());
        sets.ready().await;
        let shape =
            |set: &Arc<MachineSet>| Some((self.offers(set)?.to_owned(), source::shape(set)?));
        Ok(sets.all().iter().filter_map(shape).collect())
    }

    fn on_change(&self, notify: Arc<dyn Fn() + Send + Sync>) {
        let also = Arc::clone(&notify);
        (self.cluster.cache_where::<MachineSet>(self.filter.clone())).on_touch(move |_| notify());
        (self.cluster.cache_where::<Machine>(self.filter.clone())).on_touch(move |_| also());
    }
}
