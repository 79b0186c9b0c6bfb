//! A control plane's keys and etcd, as a command reaches them.

use std::time::Duration;

use anyhow::{Context as _, Result, anyhow, bail, ensure};
use hostel_api::{
    hosted_cluster::{EtcdManagementType, HostedCluster},
    names,
};
use hostel_control_plane::{
    Keys, StoredData, data_in_claims,
    store::{self, Etcd},
};
use hostel_local::home::Home;
use hostel_reconcile::{Connection, Filter, ObjectKey, merge_patch};
use k8s_openapi::api::core::v1::{Namespace, Pod, Secret};
use kube::{Api, ResourceExt};
use serde_json::json;

const ETCD_PODS: &str = "hostel.dev/component=etcd";
const ETCD_PORT: u16 = 2379;
const FORWARD_LIMIT: Duration = Duration::from_secs(20);

pub struct Plane<'a> {
    pub management: &'a Connection,
    pub cluster: &'a HostedCluster,
    pub namespace: String,
    /// Set if the management cluster runs its control planes as processes of this machine.
    home: Option<Home>,
}

pub fn namespace_of(cluster: &HostedCluster) -> String {
    let key = ObjectKey::of(cluster);
    names::control_plane_namespace(&key.namespace, &key.name)
}

pub fn api_address(cluster: &HostedCluster) -> Option<String> {
    let endpoint = cluster.status.as_ref()?.control_plane_endpoint.as_ref()?;
    Some(format!("{}:{}", endpoint.host, endpoint.port))
}

impl<'a> Plane<'a> {
    /// Refuses a cluster that can be neither backed up nor restored. It need not exist yet.
    pub async fn new(
        management: &'a Connection,
        home: Option<Home>,
        cluster: &'a HostedCluster,
    ) -> Result<Self> {
        let (key, namespace) = (ObjectKey::of(cluster), namespace_of(cluster));
        let etcd = cluster.spec.etcd.as_ref();
        ensure!(
            etcd.is_none_or(|etcd| etcd.management_type == EtcdManagementType::Managed),
            "cluster {key} has an unmanaged etcd, which only its own tools can back up and restore"
        );
        let live = management.get::<Namespace>("", &namespace).await?;
        ensure!(
            live.as_ref()
                .is_none_or(|it| store::belongs_to(it, cluster)),
            "namespace {namespace} exists and does not belong to cluster {key}"
        );
        let deleted = live.and_then(|it| it.metadata.deletion_timestamp);
        ensure!(
            deleted.is_none()
                && (cluster.metadata.deletion_timestamp.is_none() || cluster.awaits_final_backup()),
            "cluster {key} is being deleted"
        );
        Ok(Self {
            management,
            cluster,
            namespace,
            home,
        })
    }

    pub async fn stored_data(&self) -> Result<Option<StoredData>> {
        Ok(match &self.home {
            Some(home) => hostel_local::runtime::stored_data(home, &self.namespace),
            None => data_in_claims(self.management, &self.namespace).await?,
        })
    }

    pub async fn keys(&self) -> Result<Option<Keys>> {
        Ok(self.secret().await?.map(|(_, keys)| keys))
    }

    async fn secret(&self) -> Result<Option<(Secret, Keys)>> {
        let secret = self.management.get(&self.namespace, store::KEYS_SECRET);
        let secret: Option<Secret> = secret.await?;
        let keys = secret.as_ref().map(keys_in).transpose()?;
        Ok(secret.zip(keys))
    }

    /// Stores what `edit` makes of the keys, which are empty if there are none yet.
    pub async fn edit_keys<T>(&self, edit: impl Fn(&mut Keys) -> Result<T>) -> Result<(Keys, T)> {
        loop {
            let (live, mut keys) = self.secret().await?.unzip();
            let keys = keys.get_or_insert_default();
            let outcome = edit(keys)?;
            let wanted = store::keys_secret(self.cluster, keys);
            let written = match &live {
                Some(live) => {
                    let (old, new) = (json!({"data": live.data}), json!({"data": wanted.data}));
                    let patch = merge_patch(&old, &new).unwrap_or(json!({}));
                    self.management.patch_unchanged(live, patch).await
                }
                None => self.management.create(&wanted).await,
            };
            match written {
                // The controller has just renewed a certificate.
                Err(error) if error.is_conflict() => {}
                written => return Ok(written.map(|_| (keys.clone(), outcome))?),
            }
        }
    }

    /// A member that has a quorum, with the latest revision and the number of keys.
    pub async fn etcd(&self, keys: &Keys) -> Result<(Etcd, i64, u64)> {
        let ask = async |etcd: Result<Etcd>| {
            let etcd = etcd?;
            let (revision, count) = etcd.extent().await?;
            anyhow::Ok((etcd, revision, count))
        };
        if let Some(home) = &self.home {
            let address = hostel_local::runtime::etcd_address(home, &self.namespace)?;
            let address = address.context("etcd has not been started")?.to_string();
            return ask(Ok(Etcd::connect(&address, keys).await?)).await;
        }
        let pods = Filter::labels(ETCD_PODS).in_namespace(&self.namespace);
        let mut failure = anyhow!(
            "namespace {} has no etcd pod; for a local cluster, set HOSTEL_HOME to its home",
            self.namespace
        );
        for pod in self.management.list::<Pod>(pods).await? {
            let name = pod.name_any();
            match ask(self.forward(&name, keys).await).await {
                Ok(found) => return Ok(found),
                Err(error) => failure = error.context(format!("pod {}/{name}", self.namespace)),
            }
        }
        Err(failure)
    }

    async fn forward(&self, pod: &str, keys: &Keys) -> Result<Etcd> {
        let pods = Api::<Pod>::namespaced(self.management.client().clone(), &self.namespace);
        let forward = tokio::time::timeout(FORWARD_LIMIT, pods.portforward(pod, &[ETCD_PORT]));
        let Ok(forward) = forward.await else {
            bail!("cannot forward its port: no answer");
        };
        let mut forward = forward.context("cannot forward its port")?;
        let stream = forward.take_stream(ETCD_PORT);
        Ok(Etcd::over(stream.context("cannot forward its port")?, keys).await?)
    }
}

pub fn keys_in(secret: &Secret) -> Result<Keys> {
    store::stored_keys(secret).with_context(|| {
        let key = ObjectKey::of(secret);
        format!("Secret {key} has a format that this release cannot read; upgrade hostel")
    })
}
