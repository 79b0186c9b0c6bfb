//! Decides everything about one HostedCluster from plain data and the time.
//!
//! A control plane comes up in stages, each of which needs an answer from the runtime or from the
//! cluster. So the planner is asked stage by stage, by [`crate::reconcile`]: [`check`] judges the
//! spec, [`adopt`] and [`prepare`] give the writes that must come first, [`provision`] describes
//! the components, [`Desired::next_step`] orders their start, and [`report`] gives the status.

mod keys;
mod progress;
mod rotation;
pub mod sleep;
pub(crate) mod status;
mod steps;
pub mod teardown;
mod trial;

use std::sync::Arc;

use hostel_api::{
    cluster_policy::ClusterPolicy,
    conditions,
    hosted_cluster::{HostedCluster, sleep::SleepState},
    keys::FINALIZER,
    names,
    node_pool::NodePool,
    pause::Pause,
    version::Release,
};
use hostel_reconcile::{Plan, Write, named};
use ipnet::Ipv4Net;
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::{ConfigMap, Namespace, Secret};
use kube::ResourceExt;

pub use self::{
    keys::{Renewal, may_have_left_data, renewal},
    progress::{Progress, Stop},
    rotation::Need,
    steps::{Desired, HEALTH_INTERVAL, RESTING_INTERVAL, Rest, Step, interval_after},
};
use crate::{
    Keys, Plane, Role, RuntimeError, Settings, Site, checks, components, objects,
    options::refuse_overrides,
    release,
    settings::{self, Reference},
    store::{self, Restore},
};

/// Where machines fetch their payloads.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct IgnitionEndpoint {
    /// `host:port`.
    pub address: String,
    pub ca_pem: String,
}

/// One HostedCluster with all that bears on it.
#[derive(Default)]
pub struct Observed {
    pub cluster: Arc<HostedCluster>,
    pub pools: Vec<Arc<NodePool>>,
    /// Those of its namespace.
    pub policies: Vec<Arc<ClusterPolicy>>,
    pub signs: sleep::Signs,
    /// The Secrets and ConfigMaps beside the cluster that its spec names.
    pub user_secrets: Vec<Arc<Secret>>,
    pub user_config_maps: Vec<Arc<ConfigMap>>,
    /// The namespace that its name maps to, which may be another cluster's.
    pub namespace: Option<Arc<Namespace>>,
    pub keys: Option<Arc<Secret>>,
    pub kubeconfig: Option<Arc<Secret>>,
    pub custom_kubeconfig: Option<Arc<Secret>>,
    pub operator_kubeconfig: Option<Arc<Secret>>,
    pub cluster_ca: Option<Arc<ConfigMap>>,
    pub ignition_ca: Option<Arc<Secret>>,
    /// Whether the runtime has etcd data for it. It is asked only if [`may_have_left_data`].
    pub left_data: Option<Result<bool, RuntimeError>>,
    /// Why the runtime cannot run the release in the spec.
    pub unsupported_release: Option<String>,
    /// See [`crate::Runtime`] for these two.
    pub is_orchestrated: bool,
    pub own_network: Option<Ipv4Net>,
    pub ignition: Option<IgnitionEndpoint>,
    pub certificate_lifetime: Option<SignedDuration>,
}

impl Observed {
    /// For those who see only objects, and no runtime.
    pub fn without_runtime(cluster: Arc<HostedCluster>, pools: Vec<Arc<NodePool>>) -> Self {
        let is_orchestrated = checks::may_be_orchestrated(&cluster);
        let release = release::wanted(&cluster).ok().filter(|_| is_orchestrated);
        Self {
            is_orchestrated,
            unsupported_release: release
                .and_then(|it| Some(crate::pods::supports(it.version).err()?.to_string())),
            cluster,
            pools,
            ..Self::default()
        }
    }

    /// The release in the spec, if the control plane may move to it now.
    fn accepted_release(&self) -> Result<Release, String> {
        let release = release::wanted(&self.cluster)?;
        let pools = Vec::from_iter(self.pools.iter().map(Arc::as_ref));
        let refusal = self.unsupported_release.clone();
        (refusal.or_else(|| release::skew_problem(&self.cluster, &pools))).map_or(Ok(release), Err)
    }

    /// Whether the spec asks for another version, which a ClusterPolicy has not admitted yet.
    fn awaits_wave(&self) -> bool {
        let versions = release::wanted(&self.cluster)
            .ok()
            .zip(release::installed(&self.cluster));
        versions.is_some_and(|(wanted, installed)| wanted.version != installed.version)
            && self.cluster.awaits_wave(&self.policies)
    }

    /// Why the [`secret_names`] and [`config_map_names`] cannot be used, if they cannot.
    pub fn secret_problem(&self) -> Option<String> {
        settings(self, &release::wanted(&self.cluster).ok()?).err()
    }

    /// The fields and annotations that have no effect.
    pub fn unsupported(&self) -> Vec<String> {
        checks::without_effect(&self.cluster, self.is_orchestrated)
    }
}

/// The Secrets beside a cluster that its control plane reads.
pub fn secret_names(cluster: &HostedCluster) -> Vec<String> {
    settings::secret_names(&cluster.spec)
}

pub fn config_map_names(cluster: &HostedCluster) -> Vec<String> {
    settings::config_map_names(&cluster.spec)
}

/// What can be said of the spec without asking a server.
pub fn check(observed: &Observed) -> Progress {
    let (cluster, orchestrated) = (&*observed.cluster, observed.is_orchestrated);
    let configuration = checks::blockers(&cluster.spec, orchestrated)
        .and(checks::networks(&cluster.spec, observed.own_network))
        .and(Plane::of(cluster, None))
        .and(Settings::of(
            cluster,
            hostel_packages::DEFAULT_VERSION,
            &settings::unread,
        ));
    let release = observed.accepted_release();
    Progress {
        release_problem: release
            .err()
            .map(|problem| format!("spec.release.image: {problem}")),
        configuration_problem: configuration.err(),
        awaits_wave: observed.awaits_wave(),
        orchestrated,
        ..Progress::default()
    }
}

/// The write that a new cluster needs before all others, if any: its finalizer and IDs, and then a
/// first status, since the next step may be a download that should not pass in silence.
///
/// The IDs are those that the control plane has served under, or else derived, so a repeat gives the
/// same. A cluster whose keys are lost is not adopted. Deleting it then leaves an earlier one's
/// data alone, and a restore can give it that cluster's IDs.
pub fn adopt(
    observed: &Observed,
    progress: &Progress,
    now: Timestamp,
) -> Result<Option<Write>, Stop> {
    let cluster = &observed.cluster;
    let is_held = cluster.finalizers().iter().any(|it| it == FINALIZER);
    if is_held && cluster.spec.infra_id.is_some() && cluster.spec.cluster_id.is_some() {
        let has_status = (cluster.status.iter())
            .any(|it| conditions::find(&it.conditions, "Available").is_some());
        return Ok((!has_status)
            .then(|| report(cluster, progress, now).status)
            .flatten());
    }
    let stored = keys::stored(observed)?;
    let is_own = (observed.keys.as_deref()).is_some_and(|it| objects::belongs_to(it, cluster));
    let earlier = |entry| stored.entries.get(entry).filter(|_| is_own).cloned();
    let uid = cluster.uid().unwrap_or_default();
    let stem: String = cluster.name_any().chars().take(21).collect();
    let derived = format!("{stem}-{}", names::digest(uid.as_bytes(), 5));
    Ok(Write::edit(cluster, |it| {
        it.finalizers_mut()
            .extend((!is_held).then(|| FINALIZER.to_owned()));
        (it.spec.infra_id).get_or_insert(earlier(keys::INFRA_ID).unwrap_or(derived));
        (it.spec.cluster_id).get_or_insert(earlier(keys::CLUSTER_ID).unwrap_or(uid));
    }))
}

/// A stage's result, or the write whose outcome it needs first.
#[expect(
    clippy::large_enum_variant,
    reason = "it is matched at once, and never stored"
)]
pub enum Stage<T> {
    Write(Write),
    Done(T),
}

/// What the runtime is asked to find a site for.
pub struct Prepared {
    pub plane: Plane,
    release: Release,
    settings: Settings,
    stored: Keys,
}

/// `None` for a cluster that is paused or refused, and so is left as it runs.
pub fn prepare(
    observed: &Observed,
    progress: &Progress,
    now: Timestamp,
) -> Result<Option<Stage<Prepared>>, Stop> {
    let cluster = &*observed.cluster;
    let is_paused = Pause::of(cluster.spec.paused_until.as_deref(), now).is_active();
    // A change of release that is refused, or waits for its wave, leaves a running cluster on the one it has.
    let release = observed
        .accepted_release()
        .ok()
        .filter(|_| !progress.awaits_wave)
        .or_else(|| release::installed(cluster));
    let Some(release) = release.filter(|_| !is_paused && progress.configuration_problem.is_none())
    else {
        return Ok(None);
    };
    let mut plane = Plane::of(cluster, Some(&release)).map_err(Stop::Invalid)?;
    let settings = settings(observed, &release).map_err(Stop::Invalid)?;
    match observed.namespace.as_deref() {
        None => {
            return Ok(Some(Stage::Write(Write::create(objects::namespace(
                cluster,
            )))));
        }
        // A namespace is never adopted, because deleting the cluster deletes it.
        Some(namespace) if !objects::belongs_to(namespace, cluster) => {
            return Err(Stop::Invalid(format!(
                "namespace {} exists and does not belong to this cluster; create the cluster under another name",
                plane.name
            )));
        }
        Some(_) => {}
    }
    let stored = keys::stored(observed)?;
    let restore = stored.restore();
    // The HostedCluster may be new although its data is not.
    let has_served = restore != Restore::default() || stored.entries.contains_key(keys::INFRA_ID);
    plane.may_start_empty = restore.loading || plane.may_start_empty && !has_served;
    let published = (cluster.status.as_ref()).and_then(|it| it.control_plane_endpoint.as_ref());
    plane.earlier_port = (published.and_then(|endpoint| endpoint.port.try_into().ok()))
        .or_else(|| restore.api_address?.rsplit_once(':')?.1.parse().ok());
    plane.endpoints.clone_from(&settings.options.endpoints);
    let etcd = settings
        .external_etcd
        .iter()
        .flat_map(|it| it.endpoint.split(','));
    plane
        .endpoints
        .extend(etcd.filter_map(crate::Address::of_url));
    // The pools report a pull secret that is missing, and public images need none.
    plane.pull_secret = (cluster
        .spec
        .pull_secret_name()
        .filter(|_| observed.is_orchestrated))
    .and_then(|name| objects::entry(named(&observed.user_secrets, name)?, ".dockerconfigjson"))
    .filter(|json| serde_json::from_slice::<serde_json::Map<_, _>>(json).is_ok());
    Ok(Some(Stage::Done(Prepared {
        plane,
        release,
        settings,
        stored,
    })))
}

fn settings(observed: &Observed, release: &Release) -> Result<Settings, String> {
    let namespace = observed.cluster.namespace().unwrap_or_default();
    let read = |reference: Reference| {
        let Reference {
            field,
            name,
            entry,
            wanted,
            ..
        } = reference;
        let (kind, value) = match reference.is_config_map {
            true => {
                let found = named(&observed.user_config_maps, name);
                (
                    "ConfigMap",
                    found.and_then(|it| Some(it.data.as_ref()?.get(entry)?.clone().into_bytes())),
                )
            }
            false => (
                "Secret",
                named(&observed.user_secrets, name).and_then(|it| objects::entry(it, entry)),
            ),
        };
        (value.filter(|value| (reference.fits)(value))).ok_or_else(|| {
            format!(
                "{field}: {kind} {namespace}/{name} must exist and hold {wanted} under {entry:?}"
            )
        })
    };
    Ok(Settings {
        certificate_lifetime: observed.certificate_lifetime,
        ..Settings::of(&observed.cluster, release.version, &read)?
    })
}

/// Describes the components. New keys are stored before anything uses them.
pub fn provision(
    observed: &Observed,
    prepared: Prepared,
    site: Site,
    now: Timestamp,
) -> Result<Stage<Desired>, Stop> {
    let Prepared {
        plane,
        release,
        settings,
        stored,
    } = prepared;
    let cluster = &observed.cluster;
    checks::reachable(&site, &settings).map_err(Stop::Invalid)?;
    let endpoint = &site.api_server;
    let called = [
        &endpoint.published.host,
        &endpoint.internal.host,
        "kubernetes.default.svc",
        "kubernetes.default.svc.cluster.local",
    ];
    (settings.options.check_named_certificates(&called)).map_err(Stop::Invalid)?;
    let mut keys = stored.complete(&settings, &site, now)?;
    let components = components(&settings, &site, &keys);
    refuse_overrides(&settings.options, &components).map_err(Stop::Invalid)?;
    if !status::is_published(cluster) {
        // Nothing runs yet that a refused setting could take down.
        for role in Role::ALL {
            trial::accept(&mut keys, &settings, role);
        }
    }
    if status::is_published(cluster) {
        let ids = [
            (keys::INFRA_ID, &cluster.spec.infra_id),
            (keys::CLUSTER_ID, &cluster.spec.cluster_id),
        ];
        for (entry, id) in ids {
            keys.entries
                .extend(id.clone().map(|id| (entry.to_owned(), id)));
        }
    }
    if keys != stored {
        return Ok(Stage::Write(keys::store(observed, &keys)));
    }
    let is_upgrade = release::is_upgrade(cluster, &release);
    // An upgrade or a rotation needs the control plane for a while, and no nodes.
    let rests = cluster.sleep_state() == SleepState::Asleep
        && !is_upgrade
        && !rotation::has_work(&keys, &settings, now);
    let is_available = cluster
        .status
        .iter()
        .any(|it| conditions::is_true(&it.conditions, "Available"));
    Ok(Stage::Done(Desired {
        components,
        is_upgrade,
        rest: rests.then(|| Rest {
            keeps_etcd: cluster.lends_etcd(now),
        }),
        holds_requests: cluster.sleep_state() == SleepState::Waking && !is_available,
        is_published: status::is_published(cluster),
        plane,
        settings,
        site,
        keys,
    }))
}

/// Whether the runtime should be asked if a cluster that is left as it runs still has its data.
pub fn doubts_data(observed: &Observed, progress: &mut Progress) -> bool {
    let cluster = &observed.cluster;
    let is_unmanaged = (cluster.spec.etcd.as_ref()).is_some_and(|it| it.unmanaged.is_some());
    if progress.data.is_some()
        || is_unmanaged
        || !status::is_published(cluster)
        || cluster.is_restoring()
    {
        return false;
    }
    progress.data = progress.api_ready.then_some(Ok(()));
    !progress.api_ready
}

/// What to report if it has not.
pub fn loss_while_held() -> String {
    format!(
        "etcd has lost its data; remove spec.pausedUntil if it is set, and {}",
        store::RESTORE_DATA
    )
}

/// The status that `progress` gives, over whatever other controllers have put in that of `cluster`.
pub fn report(cluster: &Arc<HostedCluster>, progress: &Progress, now: Timestamp) -> Plan {
    let status = status::write(cluster, status::status(cluster, progress, now));
    Plan {
        status,
        ..Plan::default()
    }
}
