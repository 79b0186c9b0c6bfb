//! Brings one control plane up and keeps it so, noting what it sees on the way.

use std::time::Duration;

use hostel_api::{hosted_cluster::HostedCluster, pause::Pause, version::Release};
use hostel_reconcile::{Cache, ConnectError, Object, ObjectKey};
use jiff::Timestamp;
use kube::ResourceExt;

use super::{Controller, inputs::Inputs, objects};
use crate::{
    ComponentState, PkiError, Role, RuntimeError, api_server, checks, components, release,
    status::{self, Observed},
    store,
};

/// How long one pass waits for a starting API server before it reports.
const PATIENCE: Duration = Duration::from_secs(1);
const STARTING_INTERVAL: Duration = Duration::from_millis(20);
const CHANGING_INTERVAL: Duration = Duration::from_secs(1);
pub(super) const HEALTH_INTERVAL: Duration = Duration::from_secs(5);

/// Why a pass ended early.
#[derive(Debug, thiserror::Error)]
pub(super) enum Stop {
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

impl Stop {
    pub(super) fn note(self, seen: &mut Observed) {
        match self {
            Self::Invalid(problem) | Self::Runtime(RuntimeError::Invalid(problem)) => {
                seen.configuration_problem.get_or_insert(problem);
            }
            Self::Runtime(RuntimeError::Waiting(what)) => seen.waiting = Some(what),
            failure => seen.failure = Some(failure.to_string()),
        }
    }
}

impl Controller {
    /// What can be said without asking a server.
    pub(super) fn check(&self, cluster: &HostedCluster) -> Observed {
        let orchestrated = self.runtime.is_orchestrated();
        let networks = checks::networks(&cluster.spec, self.runtime.own_network());
        Observed {
            release_problem: self
                .release(cluster)
                .err()
                .map(|problem| format!("spec.release.image: {problem}")),
            configuration_problem: checks::blockers(&cluster.spec, orchestrated)
                .and(networks)
                .err(),
            orchestrated,
            ..Observed::default()
        }
    }

    fn release(&self, cluster: &HostedCluster) -> Result<Release, String> {
        let release = release::wanted(cluster)?;
        (self.runtime.supports(release.version)).map_err(|error| error.to_string())?;
        let pools = self.pools.of_cluster(&ObjectKey::of(cluster));
        let pools: Vec<_> = pools.iter().map(AsRef::as_ref).collect();
        release::skew_problem(cluster, &pools).map_or(Ok(release), Err)
    }

    /// Returns when the next pass should come.
    pub(super) async fn provision(&self, cluster: &HostedCluster, seen: &mut Observed) -> Duration {
        // A refused change of release leaves a running cluster on the one it has.
        let release = (self.release(cluster).ok()).or_else(|| release::installed(cluster));
        let paused = Pause::of(cluster.spec.paused_until.as_deref(), Timestamp::now()).is_active();
        if let Some(release) = release.filter(|_| !paused && seen.configuration_problem.is_none()) {
            match self.bring_up(cluster, &release, seen).await {
                Ok(interval) => return interval,
                // A new API server makes its namespaces and priority classes just after it is ready.
                Err(Stop::Api(error))
                    if seen.api_ready
                        && matches!(error.code, Some(403 | 404))
                        && !status::is_published(cluster) =>
                {
                    return STARTING_INTERVAL;
                }
                Err(stop) => stop.note(seen),
            }
        }
        // What runs already is left as it is, but for its certificates, and its health is still reported.
        if let Err(stop) = self.renew_certificates(cluster).await {
            stop.note(seen);
        }
        if !seen.api_ready {
            self.probe(cluster, seen).await;
        }
        if seen.data.is_none() {
            seen.data = self.data_while_held(cluster, seen.api_ready).await;
        }
        HEALTH_INTERVAL
    }

    /// What can be told of a managed etcd's data without running its members.
    async fn data_while_held(
        &self,
        cluster: &HostedCluster,
        api_ready: bool,
    ) -> Option<Result<(), String>> {
        let unmanaged = (cluster.spec.etcd.as_ref()).is_some_and(|it| it.unmanaged.is_some());
        if unmanaged || !status::is_published(cluster) || cluster.is_restoring() {
            return None;
        }
        if api_ready {
            return Some(Ok(()));
        }
        let plane = objects::plane_name(cluster);
        let stored = self.runtime.stored_data(&plane).await.ok()?;
        let remedy = store::RESTORE_DATA;
        let loss =
            format!("etcd has lost its data; remove spec.pausedUntil if it is set, and {remedy}");
        stored.is_none().then_some(Err(loss))
    }

    async fn bring_up(
        &self,
        cluster: &HostedCluster,
        release: &Release,
        seen: &mut Observed,
    ) -> Result<Duration, Stop> {
        let inputs = self.inputs(cluster, release, seen).await?;
        let Inputs {
            plane,
            settings,
            site,
            keys,
            ..
        } = &inputs;
        let components = components(settings, site, keys);
        let run = async |role: Role, seen: &mut Observed| {
            for component in components.iter().filter(|it| it.role == role) {
                seen.components
                    .push((role, self.runtime.run(plane, component).await?));
            }
            Ok::<_, Stop>(())
        };

        if keys.restore().loading {
            seen.data = Some(Ok(()));
            seen.waiting = Some(store::LOADING.to_owned());
            if self.stop_all_but_etcd(&plane.name).await? {
                run(Role::Etcd, seen).await?;
            }
            return Ok(CHANGING_INTERVAL);
        }
        run(Role::Etcd, seen).await?;
        if settings.external_etcd.is_none() {
            seen.data = seen.data_of_members();
            if !seen.has_quorum() && !status::is_published(cluster) {
                // An API server without etcd exits, and is then started ever more slowly.
                return Ok(CHANGING_INTERVAL);
            }
            // Also while members are not ready: they may be full, which upkeep mends.
            let members = site.members.iter().map(|it| it.client.to_string());
            (self.upkeep).visit(&ObjectKey::of(cluster), members.collect(), keys);
        }
        run(Role::ApiServer, seen).await?;
        seen.version = Some(release.version);
        self.publish_access(cluster, &inputs, seen).await?;

        let kubeconfig = keys.internal_kubeconfig(&cluster.name_any(), site);
        let guest = self.guest(cluster, &kubeconfig).await?;
        let all_run = seen.all_run(|_| true);
        let patience = if all_run { PATIENCE } else { Duration::ZERO };
        seen.api_ready = api_server::becomes_ready(&guest.connection, patience).await;
        if !seen.api_ready {
            return Ok(if all_run {
                STARTING_INTERVAL
            } else {
                CHANGING_INTERVAL
            });
        }
        if settings.external_etcd.is_some() {
            let data = (self.check_unmanaged_data(cluster, &guest.connection, &inputs)).await?;
            if seen.data.insert(data).is_err() {
                return Ok(HEALTH_INTERVAL);
            }
        }
        let add_ons = self.install_add_ons(cluster, &guest, &inputs).await;
        seen.add_ons_installed = add_ons.is_ok();
        run(Role::Tunnel, seen).await?;
        // No client may be newer than the oldest API server.
        if seen.all_run(|role| role == Role::ApiServer) || !release::is_upgrade(cluster, release) {
            for role in Role::ALL.into_iter().filter(|role| *role > Role::Tunnel) {
                run(role, seen).await?;
            }
            seen.all_started = true;
        }
        add_ons?;
        let changing =
            (seen.components.iter()).any(|(_, state)| *state == ComponentState::Starting);
        Ok(if changing {
            CHANGING_INTERVAL
        } else {
            HEALTH_INTERVAL
        })
    }

    /// Returns whether they have all ended.
    async fn stop_all_but_etcd(&self, plane: &str) -> Result<bool, Stop> {
        let mut ended = true;
        for role in Role::ALL.into_iter().rev().filter(|it| *it != Role::Etcd) {
            ended &= self.runtime.stop(plane, role).await?;
        }
        Ok(ended)
    }

    /// What users and the other controllers need to reach the cluster.
    async fn publish_access(
        &self,
        cluster: &HostedCluster,
        inputs: &Inputs,
        seen: &mut Observed,
    ) -> Result<(), Stop> {
        let Inputs { site, keys, .. } = inputs;
        self.publish(
            &self.secrets,
            objects::admin_kubeconfig(cluster, keys, site),
        )
        .await?;
        self.publish(&self.config_maps, objects::cluster_ca(cluster, keys))
            .await?;
        if let Some(ignition) = &self.ignition {
            self.publish(
                &self.secrets,
                objects::ignition_ca(cluster, &ignition.ca_pem),
            )
            .await?;
            seen.ignition_endpoint = Some(ignition.address.clone());
        }
        seen.api_server = Some(site.api_server.published.clone());
        Ok(())
    }

    async fn publish<K: Object>(&self, cache: &Cache<K>, desired: K) -> Result<(), Stop> {
        self.management
            .apply(&desired, cache.find(&ObjectKey::of(&desired)).as_deref())
            .await?;
        Ok(())
    }
}
