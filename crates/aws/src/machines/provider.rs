//! Serves AWSMachines, each with an EC2 instance.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use aws_sdk_ec2::types::InstanceStateName::{Running, ShuttingDown, Terminated};
use futures::future::join_all;
use hostel_api::aws_machine::AWSMachineSpec;
use hostel_api::capi::Machine;
use hostel_api::hosted_cluster::HostedCluster;
use hostel_api::keys;
use hostel_api::node_pool::{Arch, NodePool};
use hostel_machines::{
    Instance, InstanceState, MachineId, MachineRequest, Provider, ProviderError, Removal,
};
use hostel_reconcile::{Connection, ObjectKey};
use kube::ResourceExt;
use parking_lot::Mutex;
use tokio::time::{Instant, timeout};

use super::accounts::{self, Accounts};
use super::instances::{self, Owned};
use super::{launch, retag};
use crate::error::{Class, Error, Result, unless};
use crate::poller::VISIBILITY;
use crate::roles::Role;
use crate::session::Aws;

/// How old a listing may be to vouch for a running instance, and for anything else.
const STEADY: Duration = Duration::from_secs(20);
const FRESH: Duration = Duration::from_secs(1);
const AFTER_REFUSAL: Duration = Duration::from_secs(600);
/// One account that does not answer must not hold up the search for strays in the others.
const SWEEP_TIME_LIMIT: Duration = Duration::from_secs(60);

/// By the UID of the Machine.
type Listing = Arc<HashMap<String, Vec<Owned>>>;

pub struct Ec2 {
    accounts: Accounts,
    /// By the UID of the cluster.
    fleets: Mutex<HashMap<String, Arc<Fleet>>>,
}

/// What is remembered of one cluster. It only saves calls and bridges EC2's lag.
#[derive(Default)]
struct Fleet {
    /// All of the cluster's Machines share one DescribeInstances, whatever their number.
    listing: tokio::sync::Mutex<Option<(Instant, Result<Listing>)>>,
    /// Instances that should exist but are not listed, and since when, by the UID of the Machine.
    unlisted: Mutex<HashMap<String, (Instant, Instance)>>,
    shield_refused: Mutex<Option<Instant>>,
}

/// One cluster, under its role for node pools.
struct Tenant {
    management: Connection,
    cluster: Arc<HostedCluster>,
    aws: Aws,
    fleet: Arc<Fleet>,
}

impl Ec2 {
    pub fn new(accounts: Accounts) -> Self {
        Self {
            accounts,
            fleets: Mutex::default(),
        }
    }

    async fn clusters(&self) -> Vec<Arc<HostedCluster>> {
        let clusters = self.accounts.clusters();
        clusters.ready().await;
        Vec::from_iter(
            clusters
                .all()
                .into_iter()
                .filter(|it| accounts::options(it).is_some()),
        )
    }

    async fn tenant(&self, cluster: Arc<HostedCluster>) -> Result<Tenant> {
        let aws = self.accounts.acting_as(&cluster, Role::NodePool).await?;
        let fleet = self
            .fleets
            .lock()
            .entry(cluster.uid().unwrap_or_default())
            .or_default()
            .clone();
        Ok(Tenant {
            management: self.accounts.management().clone(),
            cluster,
            aws,
            fleet,
        })
    }

    async fn tenant_of(&self, machine: &MachineId) -> Result<Tenant> {
        let clusters = self.accounts.clusters();
        clusters.ready().await;
        let mut clusters = clusters.of_plane(&machine.namespace);
        clusters.retain(|it| accounts::options(it).is_some());
        // Two names can map to one namespace, and then only one cluster has a control plane.
        let cluster = clusters
            .into_iter()
            .max_by_key(|it| it.status.as_ref().is_some_and(|it| it.kubeconfig.is_some()));
        let cluster = cluster.ok_or_else(|| {
            Error::invalid(format!(
                "namespace {} belongs to no HostedCluster on AWS",
                machine.namespace
            ))
        })?;
        self.tenant(cluster).await
    }

    async fn held_by(&self, cluster: Arc<HostedCluster>) -> Result<Vec<MachineId>> {
        let tenant = self.tenant(cluster).await?;
        let listing = tenant.listing(FRESH).await?;
        let held = listing
            .values()
            .flatten()
            .filter(|it| it.is_held_by(&tenant.cluster));
        // A tag is the account's to edit, and must not lead to another cluster's Machines.
        let namespace = accounts::plane_namespace(&tenant.cluster);
        Ok(held
            .map(|it| it.machine.clone())
            .filter(|it| it.namespace == namespace)
            .collect())
    }
}

impl Tenant {
    async fn listing(&self, age: Duration) -> Result<Listing> {
        let asked = Instant::now();
        let mut last = self.fleet.listing.lock().await;
        if let Some((at, outcome)) = &*last
            && asked.saturating_duration_since(*at) < if outcome.is_ok() { age } else { FRESH }
        {
            return outcome.clone();
        }
        let outcome = instances::list(&self.aws, &self.cluster).await.map(|all| {
            let mut listing = HashMap::<_, Vec<_>>::new();
            for instance in all {
                listing
                    .entry(instance.machine.uid.clone())
                    .or_default()
                    .push(instance);
            }
            self.fleet
                .unlisted
                .lock()
                .retain(|uid, _| !listing.contains_key(uid));
            Arc::new(listing)
        });
        *last = Some((Instant::now(), outcome.clone()));
        outcome
    }

    async fn ensure(&self, request: &MachineRequest, spec: AWSMachineSpec) -> Result<Instance> {
        let (machine, uid) = (&request.id, &request.id.uid);
        let mut users = spec.additional_tags.clone();
        users
            .entry("Name".to_owned())
            .or_insert_with(|| machine.name.clone());
        let tags = retag::wanted(users, instances::own_tags(&self.cluster, machine)?);

        let known = spec.provider_id.as_deref();
        // Looked for in the wrong region, it would be taken for gone, be replaced, and run on.
        let here = format!("aws:///{}", self.aws.region());
        if let Some(id) = known.filter(|id| !id.starts_with(&here)) {
            return Err(Error::invalid(format!(
                "{id} is not in {}; put spec.platform.aws.region of the HostedCluster back",
                self.aws.region()
            )));
        }

        let mut listing = self.listing(STEADY).await?;
        if !found(&listing, uid, known).is_some_and(|it| it.is(Running)) {
            listing = self.listing(FRESH).await?;
        }
        if let Some(instance) = found(&listing, uid, known) {
            if instance.is(Running) && !accounts::is_paused(&self.cluster) {
                retag::update(
                    &self.aws,
                    instance.resources(),
                    instance.described.tags(),
                    &tags,
                )
                .await?;
                self.shield(instance).await?;
            }
            return Ok(instances::report(&instance.described));
        }
        if let Some(instance) = self.awaited(uid, known, request.provisioned) {
            // A failed Machine is replaced, and an instance that only lacks a tag would run on unseen.
            if request.provisioned
                && let Some(untagged) = instances::launched_for(&self.aws, machine).await?
            {
                if !untagged.is(Terminated) && !accounts::is_paused(&self.cluster) {
                    let own = instances::own_tags(&self.cluster, machine)?;
                    let own =
                        Vec::from_iter(own.iter().map(|(key, value)| format!("{key}={value}")))
                            .join(", ");
                    let put_back = retag::update(
                        &self.aws,
                        vec![untagged.id.clone()],
                        untagged.described.tags(),
                        &tags,
                    )
                    .await;
                    put_back.map_err(|error| {
                        error.about(format_args!(
                            "instance {} has lost hostel's tags; put back {own}",
                            untagged.id
                        ))
                    })?;
                }
                return Ok(instances::report(&untagged.described));
            }
            return Ok(instance);
        }
        let default_for = self.default_image_for(machine).await?;
        let launched =
            launch::launch(&self.aws, &self.cluster, request, &spec, &tags, default_for).await?;
        let instance = instances::report(&launched);
        self.fleet
            .unlisted
            .lock()
            .insert(uid.clone(), (Instant::now(), instance.clone()));
        Ok(instance)
    }

    /// The architecture of the Machine's pool, if that leaves the image to hostel.
    async fn default_image_for(&self, machine: &MachineId) -> Result<Option<Arch>> {
        let found = self
            .management
            .get::<Machine>(&machine.namespace, &machine.name)
            .await?;
        let Some(key) = found.and_then(|it| ObjectKey::annotated(&it, keys::NODE_POOL)) else {
            return Ok(None);
        };
        let pool = self
            .management
            .get::<NodePool>(&key.namespace, &key.name)
            .await?;
        let names_none = |pool: &NodePool| {
            pool.spec
                .platform
                .aws
                .as_ref()
                .is_some_and(|it| it.ami.as_deref().is_none_or(str::is_empty))
        };
        Ok(pool.filter(names_none).map(|it| it.spec.arch))
    }

    /// A role of HyperShift's or of the first release may not do this, and its cluster has a condition that says so.
    async fn shield(&self, instance: &Owned) -> Result<()> {
        let was_refused = self
            .fleet
            .shield_refused
            .lock()
            .is_some_and(|at| at.elapsed() < AFTER_REFUSAL);
        if instance.shows_metadata_to_pods()
            && !was_refused
            && unless(
                Class::NotAllowed,
                instances::shield_metadata(&self.aws, &instance.id).await,
            )?
            .is_none()
        {
            *self.fleet.shield_refused.lock() = Some(Instant::now());
        }
        Ok(())
    }

    /// The report on an instance that was launched and is not listed: too new, or long gone.
    fn awaited(&self, uid: &str, provider_id: Option<&str>, provisioned: bool) -> Option<Instance> {
        let mut unlisted = self.fleet.unlisted.lock();
        if provisioned || provider_id.is_some() {
            let provider_id = provider_id.unwrap_or_default();
            let instance = Instance {
                provider_id: provider_id.to_owned(),
                node_name: provider_id
                    .rsplit('/')
                    .next()
                    .unwrap_or_default()
                    .to_owned(),
                addresses: Vec::new(),
                state: InstanceState::Running,
            };
            unlisted
                .entry(uid.to_owned())
                .or_insert((Instant::now(), instance));
        }
        let (since, instance) = unlisted.get(uid)?;
        let id = &instance.node_name;
        let state = if since.elapsed() < VISIBILITY {
            InstanceState::Starting(format!("EC2 does not list instance {id} yet"))
        } else {
            InstanceState::Failed(format!("instance {id} is gone"))
        };
        Some(Instance {
            state,
            ..instance.clone()
        })
    }

    async fn delete(&self, machine: &MachineId) -> Result<Removal> {
        let listing = self.listing(FRESH).await?;
        let listed = listing.get(&machine.uid);
        let untagged = match listed {
            Some(_) => None,
            None => instances::launched_for(&self.aws, machine).await?,
        };
        let is_too_new = |(since, _): &(Instant, Instance)| since.elapsed() < VISIBILITY;
        // It is terminated once it shows.
        if untagged.is_none()
            && self
                .fleet
                .unlisted
                .lock()
                .get(&machine.uid)
                .is_some_and(is_too_new)
        {
            return Ok(Removal::InProgress);
        }
        let mut removal = Removal::Gone;
        for instance in listed
            .into_iter()
            .flatten()
            .chain(&untagged)
            .filter(|it| !it.is(Terminated))
        {
            if !instance.is(ShuttingDown) {
                instances::terminate(&self.aws, &instance.id).await?;
            }
            removal = Removal::InProgress;
        }
        if removal == Removal::Gone {
            self.fleet.unlisted.lock().remove(&machine.uid);
        }
        Ok(removal)
    }
}

/// Once a Machine has a provider ID, another instance with its tags does not stand in.
fn found<'a>(listing: &'a Listing, uid: &str, provider_id: Option<&str>) -> Option<&'a Owned> {
    let fits = |it: &&Owned| provider_id.is_none_or(|id| id.rsplit('/').next() == Some(&it.id));
    listing
        .get(uid)?
        .iter()
        .filter(fits)
        .min_by_key(|it| (it.is(Terminated), &it.id))
}

#[async_trait]
impl Provider for Ec2 {
    async fn ensure(&self, request: &MachineRequest) -> Result<Instance, ProviderError> {
        let spec = request.parse_spec()?;
        Ok(self
            .tenant_of(&request.id)
            .await?
            .ensure(request, spec)
            .await?)
    }

    async fn delete(&self, id: &MachineId) -> Result<Removal, ProviderError> {
        Ok(self.tenant_of(id).await?.delete(id).await?)
    }

    fn shows_user_data_to_pods(&self) -> bool {
        true
    }

    /// Leaves out a paused cluster, whose Machines may be on their way from a backup, and one whose
    /// account does not answer, which its own Machines report.
    async fn list(&self) -> Result<Vec<MachineId>, ProviderError> {
        let mut clusters = self.clusters().await;
        let shard = self.accounts.management().shard();
        clusters.retain(|it| shard.serves(&hostel_reconcile::Tenancy::of_cluster(it)));
        self.fleets.lock().retain(|uid, _| {
            clusters
                .iter()
                .any(|it| it.metadata.uid.as_ref() == Some(uid))
        });
        let active = clusters
            .into_iter()
            .filter(|it| accounts::default_group(it).is_some() && !accounts::is_paused(it));
        let answers =
            join_all(active.map(|cluster| timeout(SWEEP_TIME_LIMIT, self.held_by(cluster)))).await;
        Ok(answers.into_iter().flatten().flatten().flatten().collect())
    }
}

/// The pool shows only the text, so that begins with the class.
impl From<Error> for ProviderError {
    fn from(error: Error) -> Self {
        match error.class {
            Class::NoCapacity => Self::NoCapacity(format!("no capacity: {error}")),
            Class::Quota => Self::Quota(format!("over quota: {error}")),
            Class::Throttled => Self::Throttled(format!("throttled: {error}")),
            Class::NotAllowed => Self::NotAllowed(format!("not allowed: {error}")),
            Class::Gone => Self::Gone(format!("gone: {error}")),
            Class::Invalid => Self::Invalid(format!("invalid: {error}")),
            Class::InUse | Class::Exists | Class::Unavailable => Self::failed(error),
        }
    }
}
