//! Brings one control plane up and keeps it so, noting what it sees on the way.

use std::time::Duration;

use hostel_api::{
    common::referenced_name, hosted_cluster::HostedCluster, pause::Pause, version::KubeVersion,
};
use hostel_reconcile::{Cache, ConnectError, Connection, Object, ObjectKey};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Namespace, Secret};
use kube::ResourceExt;
use tokio::time::Instant;

use super::{Controller, objects};
use crate::{
    ComponentState, Keys, PkiError, RuntimeError, Settings, Site, add_ons, api_server, checks,
    components,
    status::{self, Observed},
};

/// How long one pass waits for a starting API server before it reports.
const PATIENCE: Duration = Duration::from_secs(1);
/// How often add-ons that were edited or deleted are put back.
const ADD_ON_INTERVAL: Duration = Duration::from_secs(60);

/// Why a pass ended early.
#[derive(Debug, thiserror::Error)]
enum Stop {
    #[error("{0}")]
    Invalid(String),
    #[error(transparent)]
    Api(#[from] hostel_reconcile::Error),
    #[error(transparent)]
    Runtime(#[from] RuntimeError),
    #[error(transparent)]
    Pki(#[from] PkiError),
    #[error("the admin kubeconfig cannot be used: {0}")]
    Kubeconfig(#[from] ConnectError),
}

/// The controller's own connection to a cluster, which it needs before the cluster is published.
#[derive(Clone)]
pub(super) struct Guest {
    kubeconfig: String,
    connection: Connection,
    add_ons_checked: Option<Instant>,
}

impl Controller {
    /// What can be said from the object alone.
    pub(super) fn check(&self, cluster: &HostedCluster) -> Observed {
        let networks = checks::networks(&cluster.spec, self.runtime.own_network());
        Observed {
            release_problem: self
                .release(cluster)
                .err()
                .map(|problem| format!("spec.release.image: {problem}")),
            configuration_problem: checks::blockers(&cluster.spec).and(networks).err(),
            ..Observed::default()
        }
    }

    fn release(&self, cluster: &HostedCluster) -> Result<KubeVersion, String> {
        let version = checks::release(cluster)?;
        self.runtime.supports(version).map_err(|error| error.0)?;
        Ok(version)
    }

    /// Returns whether the API server is on its way up, so that the next pass should come soon.
    pub(super) async fn provision(&self, cluster: &HostedCluster, seen: &mut Observed) -> bool {
        // A refused change of release leaves a running cluster on the one it has.
        let version = self
            .release(cluster)
            .ok()
            .or_else(|| checks::installed_version(cluster));
        let paused = Pause::of(cluster.spec.paused_until.as_deref(), Timestamp::now()).is_active();
        if let Some(version) = version.filter(|_| !paused && seen.configuration_problem.is_none()) {
            match self.bring_up(cluster, version, seen).await {
                Ok(()) => return !seen.api_ready,
                Err(Stop::Invalid(problem)) => seen.configuration_problem = Some(problem),
                // A new API server makes its namespaces and priority classes just after it is ready.
                Err(Stop::Api(error))
                    if seen.api_ready
                        && matches!(error.code, Some(403 | 404))
                        && !is_published(cluster) =>
                {
                    return true;
                }
                Err(failure) => seen.failure = Some(failure.to_string()),
            }
        }
        // What runs already is left as it is, and its health still reported.
        seen.api_ready = seen.api_ready || self.answers(cluster).await;
        false
    }

    async fn answers(&self, cluster: &HostedCluster) -> bool {
        let secret = self.secrets.get(
            &cluster.namespace().unwrap_or_default(),
            &status::kubeconfig_name(cluster),
        );
        let Some(kubeconfig) = secret.and_then(|secret| entry(&secret, "kubeconfig")) else {
            return false;
        };
        let Ok(guest) = self
            .guest(cluster, &String::from_utf8_lossy(&kubeconfig))
            .await
        else {
            return false;
        };
        api_server::becomes_ready(&guest.connection, Duration::ZERO).await
    }

    async fn bring_up(
        &self,
        cluster: &HostedCluster,
        version: KubeVersion,
        seen: &mut Observed,
    ) -> Result<(), Stop> {
        let plane = objects::plane_name(cluster);
        let settings = self.settings(cluster, version).await?;
        self.claim_namespace(cluster, &plane).await?;
        let (keys, site) = self.keys(cluster, &plane, &settings).await?;
        let (first, later): (Vec<_>, Vec<_>) = components(&settings, &site, &keys)
            .into_iter()
            .partition(|component| component.role.serves_api());
        for component in &first {
            seen.components
                .push((component.role, self.runtime.run(&plane, component).await?));
        }
        seen.version = Some(version);

        let kubeconfig = keys.admin_kubeconfig(&cluster.name_any(), &site);
        self.publish(
            &self.secrets,
            objects::admin_kubeconfig(cluster, &kubeconfig),
        )
        .await?;
        self.publish(&self.config_maps, objects::cluster_ca(cluster, &keys))
            .await?;
        if let Some(ignition) = &self.ignition {
            self.publish(
                &self.secrets,
                objects::ignition_ca(cluster, &ignition.ca_pem),
            )
            .await?;
            seen.ignition_endpoint = Some(ignition.address.clone());
        }
        seen.api_server = Some(site.api_server);

        let guest = self.guest(cluster, &kubeconfig).await?;
        if seen
            .components
            .iter()
            .any(|(_, state)| *state != ComponentState::Running)
        {
            // The runtime restarts it after a pause, so there is nothing to ask yet.
            tokio::time::sleep(PATIENCE).await;
            return Ok(());
        }
        seen.api_ready = api_server::becomes_ready(&guest.connection, PATIENCE).await;
        if !seen.api_ready {
            return Ok(());
        }
        let add_ons = self.install_add_ons(cluster, &guest, &settings).await;
        seen.add_ons_installed = add_ons.is_ok();
        for component in &later {
            seen.components
                .push((component.role, self.runtime.run(&plane, component).await?));
        }
        Ok(add_ons?)
    }

    async fn install_add_ons(
        &self,
        cluster: &HostedCluster,
        guest: &Guest,
        settings: &Settings,
    ) -> hostel_reconcile::Result<()> {
        if guest
            .add_ons_checked
            .is_none_or(|checked| checked.elapsed() > ADD_ON_INTERVAL)
        {
            add_ons::install(&guest.connection, settings, &self.runtime.dns_image()).await?;
            if let Some(guest) = self.guests.lock().get_mut(&ObjectKey::of(cluster)) {
                guest.add_ons_checked = Some(Instant::now());
            }
        }
        Ok(())
    }

    async fn publish<K: Object>(&self, cache: &Cache<K>, desired: K) -> Result<(), Stop> {
        self.management
            .apply(&desired, cache.find(&ObjectKey::of(&desired)).as_deref())
            .await?;
        Ok(())
    }

    async fn guest(
        &self,
        cluster: &HostedCluster,
        kubeconfig: &str,
    ) -> Result<Guest, ConnectError> {
        let key = ObjectKey::of(cluster);
        if let Some(guest) = self
            .guests
            .lock()
            .get(&key)
            .filter(|guest| guest.kubeconfig == kubeconfig)
        {
            return Ok(guest.clone());
        }
        let connection = Connection::from_kubeconfig(kubeconfig).await?;
        let guest = Guest {
            kubeconfig: kubeconfig.to_owned(),
            connection,
            add_ons_checked: None,
        };
        self.guests.lock().insert(key, guest.clone());
        Ok(guest)
    }

    async fn settings(
        &self,
        cluster: &HostedCluster,
        version: KubeVersion,
    ) -> Result<Settings, Stop> {
        let spec = &cluster.spec;
        let (pods, service_network) =
            checks::networks(spec, self.runtime.own_network()).map_err(Stop::Invalid)?;
        let mut signing_key = None;
        if let Some(name) = referenced_name(&spec.service_account_signing_key) {
            let is_pem =
                |key: &[u8]| crate::pki::public_key(&String::from_utf8_lossy(key)).is_some();
            let key = self
                .user_key(
                    cluster,
                    "spec.serviceAccountSigningKey",
                    name,
                    "an RSA or ECDSA private key in PEM",
                    is_pem,
                )
                .await?;
            signing_key = Some(String::from_utf8_lossy(&key).into_owned());
        }
        let mut encryption_keys = Vec::new();
        let aescbc = spec
            .secret_encryption
            .as_ref()
            .and_then(|encryption| encryption.aescbc.as_ref());
        let names = aescbc.map(|keys| {
            [
                Some(keys.active_key.name.as_str()),
                referenced_name(&keys.backup_key),
            ]
        });
        for name in names.unwrap_or_default() {
            let Some(name) = name else { continue };
            let is_aes = |key: &[u8]| matches!(key.len(), 16 | 24 | 32);
            encryption_keys.push(
                self.user_key(
                    cluster,
                    "spec.secretEncryption.aescbc",
                    name,
                    "16, 24 or 32 bytes",
                    is_aes,
                )
                .await?,
            );
        }
        Ok(Settings {
            version,
            service_network,
            issuer_url: spec.issuer_url().to_owned(),
            pods: Some(pods),
            signing_key,
            encryption_keys,
        })
    }

    async fn user_key(
        &self,
        cluster: &HostedCluster,
        field: &str,
        name: &str,
        wanted: &str,
        fits: fn(&[u8]) -> bool,
    ) -> Result<Vec<u8>, Stop> {
        let namespace = cluster.namespace().unwrap_or_default();
        let key = self
            .user_secrets
            .get(&namespace, name)
            .await?
            .and_then(|secret| entry(&secret, "key"));
        key.filter(|key| fits(key)).ok_or_else(|| {
            Stop::Invalid(format!(
                "{field}: Secret {namespace}/{name} must exist and hold {wanted} under \"key\""
            ))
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

    /// The keys are stored before anything uses them.
    async fn keys(
        &self,
        cluster: &HostedCluster,
        plane: &str,
        settings: &Settings,
    ) -> Result<(Keys, Site), Stop> {
        let name = objects::KEYS_SECRET;
        let live = match self.secrets.get(plane, name) {
            Some(cached) => Some(Secret::clone(&cached)),
            None => self.management.get(plane, name).await?,
        };
        let stored = match &live {
            Some(secret) => objects::stored_keys(secret)
                .ok_or_else(|| Stop::Invalid(format!("Secret {plane}/{name} has a format that this release cannot read; upgrade hostel")))?,
            None if is_published(cluster) => {
                return Err(Stop::Invalid(format!(
                    "Secret {plane}/{name} is gone, and new keys would lock out the nodes and the cluster's Secrets; restore it"
                )));
            }
            None => {
                // An earlier cluster of this name whose finalizer was removed by hand left data under other keys.
                self.runtime.remove(plane).await?;
                Keys::default()
            }
        };
        let site = self.runtime.site(plane).await?;
        let keys = stored.complete(settings, &site, Timestamp::now())?;
        let desired = objects::keys_secret(cluster, &keys);
        match live {
            None => drop(self.management.create(&desired).await?),
            Some(live) if keys != stored => drop(
                self.management
                    .patch_unchanged(&live, serde_json::json!({"data": desired.data}))
                    .await?,
            ),
            Some(_) => {}
        }
        Ok((keys, site))
    }
}

fn is_published(cluster: &HostedCluster) -> bool {
    cluster
        .status
        .as_ref()
        .is_some_and(|status| status.kubeconfig.is_some())
}

fn entry(secret: &Secret, name: &str) -> Option<Vec<u8>> {
    Some(secret.data.as_ref()?.get(name)?.0.clone())
}
