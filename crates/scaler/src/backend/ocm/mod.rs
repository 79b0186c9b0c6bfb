//! Pools of a managed OpenShift cluster, through OpenShift Cluster Manager.

pub(crate) mod client;
pub(crate) mod credentials;
pub(crate) mod wire;

use std::collections::{BTreeMap, BTreeSet};

use async_trait::async_trait;
use hostel_reconcile::{Connection, Filter};
use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;
use parking_lot::Mutex;
use reqwest::Method;
use serde_json::Value;

use self::{
    client::{Client, Failure},
    wire::OcmPool,
};
pub use self::{
    client::{Endpoint, Settings},
    credentials::Credentials,
    wire::PoolKind,
};
use super::{Backend, BackendError, Pool, PoolSpec, openshift::ClusterVersion};
use crate::claim;

const INSTANCE_TYPE: &str = "node.kubernetes.io/instance-type";

pub struct Ocm {
    client: Client,
    cluster: Connection,
    cluster_id: String,
    kind: PoolKind,
    /// Deleted by us and still listed: OCM's API does not promise a state that says so.
    deleted: Mutex<BTreeSet<String>>,
}

/// The ID by which OCM knows an OpenShift cluster.
pub async fn external_id(cluster: &Connection) -> Result<String, BackendError> {
    let version = cluster.get::<ClusterVersion>("", "version").await?;
    let id = (version.as_ref()).and_then(|version| version.spec["clusterID"].as_str());
    id.filter(|id| !id.is_empty())
        .map(str::to_owned)
        .ok_or_else(|| {
            BackendError::Refused(
                "this cluster has no ClusterVersion with a spec.clusterID, so OCM cannot know it"
                    .to_owned(),
            )
        })
}

impl Ocm {
    /// Finds `cluster` in OCM, and which kind of pool it takes.
    pub async fn connect(
        cluster: Connection,
        external_id: &str,
        settings: Settings,
    ) -> Result<Self, BackendError> {
        let failed = |failure: Failure| failure.during("find this cluster in OCM");
        let client = Client::new(settings).map_err(failed)?;
        let mut search = client.url(&[]).map_err(failed)?;
        let query = format!("external_id = {}", wire::literal(external_id));
        search.query_pairs_mut().append_pair("search", &query);
        let found: Vec<Value> = client.list(search).await.map_err(failed)?;
        let cluster_id = (found.iter())
            .filter(|cluster| cluster["external_id"] == external_id)
            .find_map(|cluster| cluster["id"].as_str())
            .ok_or_else(|| {
                BackendError::Refused(format!(
                    "OCM shows this account no cluster with the external ID {external_id:?}; \
                     use credentials of the organization that owns the cluster"
                ))
            })?;
        let url = client.url(&[cluster_id]).map_err(failed)?;
        let details: Value = client.get(url).await.map_err(failed)?;
        Ok(Self {
            client,
            cluster,
            cluster_id: cluster_id.to_owned(),
            kind: match details["hypershift"]["enabled"].as_bool() {
                Some(true) => PoolKind::NodePool,
                _ => PoolKind::MachinePool,
            },
            deleted: Mutex::default(),
        })
    }

    pub fn kind(&self) -> PoolKind {
        self.kind
    }

    fn collection(&self) -> Result<url::Url, Failure> {
        self.client.url(&[&self.cluster_id, self.kind.collection()])
    }

    async fn all(&self) -> Result<Vec<OcmPool>, BackendError> {
        let list = async { self.client.list::<OcmPool>(self.collection()?).await };
        // Even a 403 is the account's trouble, and no reason to fail a workload.
        let pools = list.await.map_err(|failure| {
            BackendError::Unavailable(failure.during("list the pools in OCM").to_string())
        })?;
        (self.deleted.lock()).retain(|id| pools.iter().any(|pool| pool.id == *id));
        Ok(pools)
    }

    fn view(&self, pool: OcmPool) -> Pool {
        let mut pool = pool.into_pool();
        pool.deleting |= self.deleted.lock().contains(&pool.spec.name);
        pool
    }

    /// The outcome of creating `wanted`, if its name is taken.
    fn taken(&self, wanted: &PoolSpec, pools: Vec<OcmPool>) -> Option<Result<(), BackendError>> {
        let name = &wanted.name;
        let found = pools.into_iter().find(|pool| pool.id == *name)?;
        Some(if !found.is_ours() {
            Err(BackendError::Refused(format!(
                "OCM has a pool {name} that the scaler did not make"
            )))
        } else if self.view(found).deleting {
            Err(BackendError::Unavailable(format!(
                "an earlier pool {name} is still being deleted"
            )))
        } else {
            Ok(())
        })
    }

    async fn change(&self, method: Method, id: &str, body: Option<&Value>) -> Result<(), Failure> {
        let url = (self.client).url(&[&self.cluster_id, self.kind.collection(), id])?;
        self.client.call(method, url, body).await.map(drop)
    }

    /// OCM forgets a machine pool at once, while its machines still drain. Their Nodes stand in for it.
    async fn remains(&self, listed: &[Pool]) -> Result<Vec<Pool>, BackendError> {
        let mut remains = BTreeMap::new();
        for node in self
            .cluster
            .list::<Node>(Filter::labels(claim::POOL))
            .await?
        {
            let label = |key| node.labels().get(key).cloned().unwrap_or_default();
            let name = label(claim::POOL);
            if listed.iter().any(|pool| pool.spec.name == name) {
                continue;
            }
            let pool = remains.entry(name.clone()).or_insert_with(|| Pool {
                is_refused: false,
                spec: PoolSpec {
                    name,
                    instance_type: label(INSTANCE_TYPE),
                    labels: node.labels().clone(),
                    ..PoolSpec::default()
                },
                deleting: true,
                machines: 0,
                problem: Some(format!("Node {} is still there", node.name_any())),
            });
            pool.spec.replicas += 1;
        }
        Ok(remains.into_values().collect())
    }
}

#[async_trait]
impl Backend for Ocm {
    fn max_name_length(&self) -> usize {
        self.kind.max_name_length()
    }

    async fn list(&self) -> Result<Vec<Pool>, BackendError> {
        let ours = self.all().await?.into_iter().filter(OcmPool::is_ours);
        let mut pools: Vec<Pool> = ours.map(|pool| self.view(pool)).collect();
        pools.extend(self.remains(&pools).await?);
        Ok(pools)
    }

    async fn create(&self, pool: &PoolSpec) -> Result<(), BackendError> {
        let pools = self.all().await?;
        let body = (self.kind).creation(pool, pools.iter().find(|pool| !pool.is_ours()));
        if let Some(outcome) = self.taken(pool, pools) {
            return outcome;
        }
        let post = async {
            (self
                .client
                .call(Method::POST, self.collection()?, Some(&body)))
            .await
        };
        let Err(failure) = post.await else {
            return Ok(());
        };
        // What is refused may be the duplicate of an attempt whose answer was lost.
        if failure.is_refusal()
            && let Some(outcome) = self.taken(pool, self.all().await?)
        {
            return outcome;
        }
        Err(failure.during(&format!("create pool {}", pool.name)))
    }

    async fn update(&self, pool: &PoolSpec) -> Result<(), BackendError> {
        let body = self.kind.update(pool);
        let outcome = self.change(Method::PATCH, &pool.name, Some(&body)).await;
        outcome.map_err(|failure| match failure.is_not_found() {
            true => BackendError::Unavailable(format!("pool {} is gone", pool.name)),
            false => failure.during(&format!("change pool {}", pool.name)),
        })
    }

    async fn delete(&self, pool: &Pool) -> Result<(), BackendError> {
        let name = &pool.spec.name;
        match self.change(Method::DELETE, name, None).await {
            Ok(()) => self.deleted.lock().extend([name.clone()]),
            Err(failure) if failure.is_not_found() => {}
            Err(failure) => return Err(failure.during(&format!("delete pool {name}"))),
        }
        Ok(())
    }
}
