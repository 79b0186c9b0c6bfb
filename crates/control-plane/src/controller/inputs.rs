//! Gathers what the components are made from: the user's Secrets, the namespace, the site and the keys.

use std::collections::BTreeMap;

use hostel_api::{hosted_cluster::HostedCluster, version::Release};
use hostel_reconcile::ObjectKey;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Namespace, Secret};
use kube::ResourceExt;

use super::{Controller, objects, provision::Stop};
use crate::{
    Keys, Plane, RuntimeError, Settings, Site, checks,
    settings::{self, Reference},
    status::{self, Observed},
    store::{self, Restore},
};

/// Entries beside the keys, from when the cluster has served. A HostedCluster that is applied anew
/// gets these IDs back: with others its pools would roll, and an unmanaged etcd would seem empty.
pub(super) const INFRA_ID: &str = "infra-id";
pub(super) const CLUSTER_ID: &str = "cluster-id";

pub(super) struct Inputs {
    pub plane: Plane,
    pub settings: Settings,
    pub site: Site,
    pub keys: Keys,
    /// Where the keys are stored.
    pub secret: Secret,
}

impl Controller {
    /// The keys are stored before anything uses them.
    pub(super) async fn inputs(
        &self,
        cluster: &HostedCluster,
        release: &Release,
        seen: &mut Observed,
    ) -> Result<Inputs, Stop> {
        let mut plane = Plane::of(cluster, Some(release)).map_err(Stop::Invalid)?;
        let settings = self.settings(cluster, release).await?;
        self.claim_namespace(cluster, &plane.name).await?;
        let (live, stored) = self.stored_keys(cluster, &plane.name).await?;

        let restore = stored.restore();
        // The HostedCluster may be new although its data is not.
        let has_served = restore != Restore::default() || stored.entries.contains_key(INFRA_ID);
        plane.may_start_empty = restore.loading || plane.may_start_empty && !has_served;
        let published = (cluster.status.as_ref()).and_then(|it| it.control_plane_endpoint.as_ref());
        plane.earlier_port = (published.and_then(|endpoint| endpoint.port.try_into().ok()))
            .or_else(|| restore.api_address?.rsplit_once(':')?.1.parse().ok());
        if let Some(name) = cluster
            .spec
            .pull_secret_name()
            .filter(|_| seen.orchestrated)
        {
            let namespace = cluster.namespace().unwrap_or_default();
            let secret = self.user_secrets.get(&namespace, name).await?;
            // The pools report one that is missing, and public images need none.
            plane.pull_secret = (secret.and_then(|it| objects::entry(&it, ".dockerconfigjson")))
                .filter(|json| serde_json::from_slice::<serde_json::Map<_, _>>(json).is_ok());
        }
        let site = self.runtime.site(&plane).await;
        let described = site.as_ref().map(|site| site.description.clone());
        seen.infrastructure = Some(described.map_err(RuntimeError::to_string));
        let site = site?;
        checks::reachable(&site, &settings).map_err(Stop::Invalid)?;
        seen.replicated = site.orchestrated && plane.highly_available;

        let mut keys = stored.complete(&settings, &site, Timestamp::now())?;
        if status::is_published(cluster) {
            let ids = [
                (INFRA_ID, &cluster.spec.infra_id),
                (CLUSTER_ID, &cluster.spec.cluster_id),
            ];
            for (entry, id) in ids {
                keys.entries
                    .extend(id.clone().map(|id| (entry.to_owned(), id)));
            }
        }
        let secret = match live {
            None => {
                (self
                    .management
                    .create(&objects::keys_secret(cluster, &keys)))
                .await?
            }
            Some(live) if keys != stored => self.update_keys(cluster, &live, &keys).await?,
            Some(live) => live,
        };
        Ok(Inputs {
            plane,
            settings,
            site,
            keys,
            secret,
        })
    }

    async fn settings(&self, cluster: &HostedCluster, release: &Release) -> Result<Settings, Stop> {
        let namespace = cluster.namespace().unwrap_or_default();
        let names: Vec<_> = settings::secret_names(&cluster.spec).collect();
        let mut secrets = BTreeMap::new();
        for name in names {
            secrets.insert(name, self.user_secrets.get(&namespace, name).await?);
        }
        let read = |reference: Reference| {
            let Reference {
                field,
                secret: name,
                entry,
                wanted,
                fits,
            } = reference;
            let secret = secrets.get(name).and_then(Option::as_ref);
            let value = secret.and_then(|secret| objects::entry(secret, entry));
            value.filter(|value| fits(value)).ok_or_else(|| {
                format!("{field}: Secret {namespace}/{name} must exist and hold {wanted} under {entry:?}")
            })
        };
        Ok(Settings {
            certificate_lifetime: self.certificate_lifetime,
            ..Settings::of(&cluster.spec, release.version, read).map_err(Stop::Invalid)?
        })
    }

    /// A namespace is never adopted, because deleting the cluster deletes it.
    async fn claim_namespace(&self, cluster: &HostedCluster, plane: &str) -> Result<(), Stop> {
        let existing = match self.namespaces.get("", plane) {
            Some(cached) => Some(Namespace::clone(&cached)),
            None => self.management.get("", plane).await?,
        };
        match existing {
            None => drop(self.management.create(&objects::namespace(cluster)).await?),
            Some(namespace) if objects::belongs_to(&namespace, cluster) => {}
            Some(_) => {
                return Err(Stop::Invalid(format!(
                    "namespace {plane} exists and does not belong to this cluster; create the cluster under another name"
                )));
            }
        }
        Ok(())
    }

    /// Fails if a restore has changed the Secret since `live` was read.
    pub(super) async fn update_keys(
        &self,
        cluster: &HostedCluster,
        live: &Secret,
        keys: &Keys,
    ) -> Result<Secret, Stop> {
        let patch = serde_json::json!({"data": objects::keys_secret(cluster, keys).data});
        Ok(self.management.patch_unchanged(live, patch).await?)
    }

    /// Empty keys, for a new cluster, are given only where no data exists that they would lock out.
    pub(super) async fn stored_keys(
        &self,
        cluster: &HostedCluster,
        plane: &str,
    ) -> Result<(Option<Secret>, Keys), Stop> {
        let name = objects::KEYS_SECRET;
        let live = match self.secrets.get(plane, name) {
            Some(cached) => Some(Secret::clone(&cached)),
            None => self.management.get(plane, name).await?,
        };
        let stored = live
            .as_ref()
            .map_or(Some(Keys::default()), objects::stored_keys);
        let stored = stored.ok_or_else(|| {
            Stop::Invalid(format!(
                "Secret {plane}/{name} has a format that this release cannot read; upgrade hostel"
            ))
        })?;
        let missing = stored.missing();
        if missing.is_empty() {
            return Ok((live, stored));
        }
        if live.is_some() || status::is_published(cluster) {
            let loss = live.map_or("is gone".to_owned(), |_| {
                format!("has lost {}", missing.join(", "))
            });
            return Err(Stop::Invalid(format!(
                "Secret {plane}/{name} {loss}, and new keys would lock out the nodes and the cluster's Secrets; \
                 `hostel restore -f BACKUP` puts them back and keeps etcd's data"
            )));
        }
        if self.runtime.stored_data(plane).await?.is_some() {
            return Err(Stop::Invalid(store::unknown_data(&ObjectKey::of(cluster))));
        }
        Ok((live, stored))
    }
}
