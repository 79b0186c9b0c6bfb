//! Makes every provider call, apart from the Machine controller so that a slow one holds up no status.

mod contract;
mod infrastructure;
mod sweep;
mod user_provided;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use hostel_api::capi::Machine;
use hostel_api::infra::UserMachine;
use hostel_api::keys;
use hostel_api::token_secret::MachineBearer;
use hostel_machine_config::UserData;
use hostel_reconcile::{Controller, Next, ObjectKey, Queue, leader};
use k8s_openapi::api::core::v1::Secret;
use kube::ResourceExt;
use kube::api::DynamicObject;
use parking_lot::Mutex;
use tokio::task::JoinSet;

use self::infrastructure::Infrastructure;
use crate::machine::deletion::Stage;
use crate::machine::status::{HostReport, is_provisioned};
use crate::objects::{is_deleting, is_paused};
use crate::provider::{
    InstanceState, MachineId, MachineRequest, Provider, ProviderError, Providers, Registered,
    Removal,
};
use crate::world::{A_WORKER_EACH, World, has_finalizer, tenancy};

const WHILE_CHANGING: Duration = Duration::from_secs(1);
const WHILE_STEADY: Duration = Duration::from_secs(30);
/// Long enough for a first call that downloads a node's programs.
const CALL_LIMIT: Duration = Duration::from_secs(30 * 60);

/// Why a host could not be made or removed this time.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
struct Problem {
    reason: &'static str,
    message: String,
}

impl Problem {
    fn new(reason: &'static str, message: impl ToString) -> Self {
        Self {
            reason,
            message: message.to_string(),
        }
    }
}

impl From<ProviderError> for Problem {
    fn from(error: ProviderError) -> Self {
        Self::new(error.reason(), error)
    }
}

/// Whose controllers run the Machines.
#[derive(Clone, Copy, PartialEq)]
pub enum Driver {
    BuiltIn,
    ClusterApi,
}

pub struct Hosts<'a> {
    world: &'a World,
    driver: Driver,
    providers: Providers,
    /// With the UID of the Machine that each is about.
    reports: Mutex<HashMap<ObjectKey, (Option<String>, HostReport)>>,
    /// The Machine controller's queue, which gets each Machine whose report changes.
    pub reported: Queue,
}

impl<'a> Hosts<'a> {
    pub fn new(world: &'a World, providers: Providers, driver: Driver) -> Self {
        let providers =
            providers.register::<UserMachine>(Arc::new(user_provided::UserProvided), false);
        Self {
            world,
            driver,
            providers,
            reports: Mutex::default(),
            reported: Queue::new("machine"),
        }
    }

    pub fn report(&self, machine: &Machine) -> Option<HostReport> {
        let reports = self.reports.lock();
        let (uid, report) = reports.get(&ObjectKey::of(machine))?;
        (*uid == machine.metadata.uid).then(|| report.clone())
    }

    pub async fn run(&self) {
        let driver = self.driver;
        let relevant =
            move |machine: &Machine| (machine.uid(), is_deleting(machine), task(machine, driver));
        let controller = Controller::new("host")
            .watches_changes(&self.world.machines, move |old, new| {
                let matters = old.map(relevant) != new.map(relevant);
                new.or(old).filter(|_| matters).map(ObjectKey::of)
            })
            .sharded(self.world.shard(), tenancy(&self.world.machines))
            .releasing(|key| self.release(key))
            .workers(A_WORKER_EACH);
        tokio::join!(
            controller.run(|key| self.reconcile(key)),
            sweep::run(self.world, &self.providers, driver)
        );
    }

    fn release(&self, key: &ObjectKey) {
        self.reports.lock().remove(key);
        if let Some(machine) = self.world.machines.find(key)
            && let Ok(registered) = self.provider_of(&machine)
        {
            registered.provider.release(&id_of(&machine));
        }
    }

    async fn reconcile(&self, key: ObjectKey) -> Result<Next, Problem> {
        let Some(machine) = self.world.machines.find(&key) else {
            self.reports.lock().remove(&key);
            return Ok(Next::Idle);
        };
        let outcome = match (task(&machine, self.driver), self.driver) {
            (None, _) => return Ok(Next::Idle),
            (Some(_), Driver::ClusterApi) => self.follow_contract(&machine).await,
            (Some(Task::Ensure), _) => self.ensure(&machine).await,
            (Some(Task::Remove), _) => self.remove(&machine).await,
        };
        let report = match &outcome {
            Ok(report) => report.clone(),
            Err(Problem { reason, message }) => HostReport::Problem {
                reason,
                message: message.clone(),
            },
        };
        let entry = (machine.uid(), report);
        if self.reports.lock().insert(key.clone(), entry.clone()) != Some(entry)
            && self.driver == Driver::BuiltIn
        {
            self.reported.push(key, "host");
        }
        Ok(match outcome? {
            HostReport::Gone => Next::Idle,
            HostReport::Found(instance)
                if !matches!(instance.state, InstanceState::Starting(_)) =>
            {
                Next::After(WHILE_STEADY)
            }
            _ => Next::After(WHILE_CHANGING),
        })
    }

    fn provider_of(&self, machine: &Machine) -> Result<&Registered, Problem> {
        let reference = &machine.spec.infrastructure_ref;
        self.providers
            .0
            .get(&(reference.api_group.clone(), reference.kind.clone()))
            .ok_or_else(|| {
                let known: Vec<_> = self
                    .providers
                    .0
                    .keys()
                    .map(|(_, kind)| kind.as_str())
                    .collect();
                let message = format!(
                    "this operator has no provider for {}.{}; it serves {}",
                    reference.kind,
                    reference.api_group,
                    known.join(", ")
                );
                Problem::new("NoProvider", message)
            })
    }

    async fn ensure(&self, machine: &Machine) -> Result<HostReport, Problem> {
        let registered = self.provider_of(machine)?;
        let infrastructure =
            Infrastructure::of(machine, &registered.machine, &self.world.management);
        // An InPlace pool's set moves on to other templates, which a running host does not follow.
        let set = (self.world.set_of(machine)).filter(|_| self.had_host(machine));
        let successor = (set.as_ref()).map(|set| &*set.spec.template.spec.infrastructure_ref.name);
        let object = infrastructure.get_or_create(successor).await?;
        let report = self.start(machine, registered, &object).await?;
        if let HostReport::Found(instance) = &report
            && registered.managed
        {
            infrastructure.record(&object, instance).await?;
        }
        Ok(report)
    }

    fn had_host(&self, machine: &Machine) -> bool {
        is_provisioned(machine) || matches!(self.report(machine), Some(HostReport::Found(_)))
    }

    /// Asks the provider for the host that `object` describes.
    async fn start(
        &self,
        machine: &Machine,
        registered: &Registered,
        object: &DynamicObject,
    ) -> Result<HostReport, Problem> {
        let provisioned = self.had_host(machine);
        // Every host is polled for as long as it lives, and only a new one needs the Secret.
        let mut user_data = Vec::new();
        if !provisioned {
            match self.user_data(machine, &*registered.provider).await? {
                Ok(data) => user_data = data,
                Err(why) if registered.managed => return Ok(HostReport::NoUserData(why)),
                Err(_) => {}
            }
        }
        let spec = object.data.get("spec").cloned().unwrap_or_default();
        let request = MachineRequest {
            id: id_of(machine),
            spec,
            user_data,
            provisioned,
        };
        let provider = Arc::clone(&registered.provider);
        let instance = call(async move { provider.ensure(&request).await }).await?;
        Ok(HostReport::Found(instance))
    }

    /// The inner error says why there is none.
    async fn user_data(
        &self,
        machine: &Machine,
        provider: &dyn Provider,
    ) -> Result<Result<Vec<u8>, String>, Problem> {
        let Some(name) = &machine.spec.bootstrap.data_secret_name else {
            return Ok(Err("spec.bootstrap.dataSecretName is not set".to_owned()));
        };
        let namespace = machine.namespace().unwrap_or_default();
        let secret = self.world.management.get::<Secret>(&namespace, name).await;
        let secret = secret.map_err(|error| Problem::new("InternalError", error))?;
        // Another's user data leads to a server that knows no such token.
        let is_ours = secret
            .as_ref()
            .is_some_and(|it| it.labels().contains_key(keys::POOL_SECRET));
        let mut data = secret
            .and_then(|secret| secret.data?.remove("value"))
            .map(|data| data.0);
        if let Some(data) = data
            .as_mut()
            .filter(|_| is_ours && provider.shows_user_data_to_pods())
        {
            let mut own =
                UserData::from_json(data).map_err(|error| Problem::new("InternalError", error))?;
            let uid = machine.uid().unwrap_or_default();
            own.token = MachineBearer {
                namespace: &namespace,
                name: &machine.name_any(),
                uid: &uid,
            }
            .derive(&own.token);
            *data = own.to_json();
        }
        Ok(data.ok_or_else(|| format!("waiting for Secret {name} with the key `value`")))
    }

    async fn remove(&self, machine: &Machine) -> Result<HostReport, Problem> {
        let registered = match self.provider_of(machine) {
            Err(_) if !is_provisioned(machine) => return Ok(HostReport::Gone),
            other => other?,
        };
        if stop(machine, registered).await? == Removal::InProgress {
            return Ok(HostReport::Removing);
        }
        Infrastructure::of(machine, &registered.machine, &self.world.management)
            .delete()
            .await?;
        Ok(HostReport::Gone)
    }
}

async fn stop(machine: &Machine, registered: &Registered) -> Result<Removal, ProviderError> {
    let (provider, id) = (Arc::clone(&registered.provider), id_of(machine));
    call(async move { provider.delete(&id).await }).await
}

#[derive(PartialEq)]
pub enum Task {
    Ensure,
    Remove,
}

fn task(machine: &Machine, driver: Driver) -> Option<Task> {
    match driver {
        Driver::BuiltIn => built_in_task(machine),
        Driver::ClusterApi => contract::task(machine),
    }
}

pub fn built_in_task(machine: &Machine) -> Option<Task> {
    // A host is looked after while it drains: a simulated one must resume to see its pods off.
    let wanted = is_provisioned(machine) || !(is_deleting(machine) || is_paused(machine));
    if !has_finalizer(machine, crate::machine::FINALIZER) {
        None
    } else if Stage::reached(machine) >= Some(Stage::DeleteHost) {
        Some(Task::Remove)
    } else {
        wanted.then_some(Task::Ensure)
    }
}

fn id_of(machine: &Machine) -> MachineId {
    let ObjectKey { namespace, name } = ObjectKey::of(machine);
    let restored = machine.annotations().get(keys::HOST_UID);
    MachineId {
        namespace,
        name,
        uid: restored.cloned().or(machine.uid()).unwrap_or_default(),
    }
}

/// Runs a provider call in a task of its own, so that one that blocks or panics stops no other.
async fn call<T: Send + 'static>(
    call: impl Future<Output = Result<T, ProviderError>> + Send + 'static,
) -> Result<T, ProviderError> {
    if !leader::may_write() {
        return Err(ProviderError::failed("this operator has lost its Lease"));
    }
    // Dropping the set cancels the call.
    let mut task = JoinSet::new();
    task.spawn(call);
    match tokio::time::timeout(CALL_LIMIT, task.join_next()).await {
        Ok(Some(Ok(result))) => result,
        Ok(_) => Err(ProviderError::failed("the provider crashed")),
        Err(_) => Err(ProviderError::failed("the provider did not answer")),
    }
}
