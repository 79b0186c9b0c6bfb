//! Simulated machines: tasks in the operator that join a cluster as real ones do, and only report their pods as running.

mod disk;
mod identity;
mod machine;
mod node;
mod pod_plan;
mod pods;
#[cfg(test)]
mod tests;
mod zones;

use std::{collections::HashMap, path::PathBuf, sync::Arc};

use async_trait::async_trait;
use hostel_api::{
    infra::LocalMachineSpec,
    node_spec::{NodeSpec, Registration},
    platform::DEFAULT_SIMULATED_TYPE,
    shapes::{self, Shape},
};
use hostel_machines::{
    Instance, InstanceState, MachineId, MachineRequest, Provider, ProviderError, Removal,
};
use hostel_reconcile::{Connection, Shard, Tenancy};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::{sync::OnceCell, task::JoinSet};

use self::disk::{Disk, Stored};
pub use self::machine::PaperMachine;
use crate::home::Home;

const DIRECTORY: &str = "simulated";

/// The part of a payload that means something to a machine without files.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Image {
    pub spec: NodeSpec,
    pub registration: Registration,
}

/// What runs on a simulated machine beside its paper kubelet: the same code as on real ones.
#[async_trait]
pub trait Software: Send + Sync {
    /// Fetches the payload, for as long as that may succeed. The error is shown on the Machine.
    async fn fetch(&self, user_data: &[u8]) -> Result<Image, String>;

    /// Runs from the Node's registration until dropped at the next reboot. `connection` has the
    /// Node's identity.
    async fn run(&self, connection: Connection, machine: PaperMachine);
}

/// Its machines stop when it is dropped, and the next provider for the same home resumes them.
pub struct SimulatedProvider {
    directory: PathBuf,
    software: Arc<dyn Software>,
    shard: Shard,
    machines: OnceCell<Mutex<HashMap<MachineId, Powered>>>,
}

struct Powered {
    disk: Disk,
    /// Ends only with the reason why the machine failed. Dropping the set stops it.
    task: JoinSet<String>,
    failure: Option<String>,
}

impl Powered {
    fn state(&mut self) -> InstanceState {
        if let Some(ended) = self.task.try_join_next() {
            self.failure = Some(ended.unwrap_or_else(|error| error.to_string()));
        }
        self.failure
            .clone()
            .map_or(InstanceState::Running, InstanceState::Failed)
    }
}

impl SimulatedProvider {
    pub fn new(home: &Home, software: Arc<dyn Software>) -> Self {
        Self {
            directory: home.path().join(DIRECTORY),
            software,
            shard: Shard::default(),
            machines: OnceCell::new(),
        }
    }

    /// Leaves the home's other machines to other operators.
    pub fn in_shard(self, shard: Shard) -> Self {
        Self { shard, ..self }
    }

    /// The first call resumes all stored machines: one that is being drained is never `ensure`d.
    async fn machines(&self) -> Result<&Mutex<HashMap<MachineId, Powered>>, ProviderError> {
        let resume = || async {
            let disks = Disk::all(&self.directory)
                .await
                .map_err(ProviderError::failed)?;
            let is_ours = |disk: &Disk| {
                self.shard.serves(&Tenancy::Plane {
                    namespace: disk.read().id.namespace,
                    ending: true,
                })
            };
            Ok(Mutex::new(
                disks
                    .into_iter()
                    .filter(is_ours)
                    .map(|disk| (disk.read().id, self.power_on(disk)))
                    .collect(),
            ))
        };
        self.machines.get_or_try_init(resume).await
    }

    fn power_on(&self, disk: Disk) -> Powered {
        let mut task = JoinSet::new();
        task.spawn(machine::run(disk.clone(), Arc::clone(&self.software)));
        Powered {
            disk,
            task,
            failure: None,
        }
    }

    async fn create(&self, request: &MachineRequest) -> Result<Disk, ProviderError> {
        let spec: LocalMachineSpec = request.parse_spec()?;
        let instance_type = spec
            .instance_type
            .unwrap_or_else(|| DEFAULT_SIMULATED_TYPE.to_owned());
        shape(&instance_type).map_err(ProviderError::Invalid)?;
        let user_data = String::from_utf8(request.user_data.clone())
            .ok()
            .filter(|text| !text.is_empty());
        let user_data = user_data
            .ok_or_else(|| ProviderError::failed("its user data is missing or is not text"))?;
        let stored = Stored {
            id: request.id.clone(),
            instance_type,
            hardware: spec.hardware,
            user_data,
            image: None,
            key: None,
            certificate: None,
            trust: None,
        };
        Disk::create(&self.directory, stored)
            .await
            .map_err(ProviderError::failed)
    }
}

#[async_trait]
impl Provider for SimulatedProvider {
    async fn ensure(&self, request: &MachineRequest) -> Result<Instance, ProviderError> {
        let machines = self.machines().await?;
        let known = machines.lock().get_mut(&request.id).map(Powered::state);
        // Another shard's operator may have run it until now.
        let known = known.or_else(|| {
            let powered = self.power_on(Disk::open(&self.directory, &request.id)?);
            machines.lock().insert(request.id.clone(), powered);
            Some(InstanceState::Running)
        });
        let state = match known {
            Some(state) => state,
            None if request.provisioned => InstanceState::Failed(format!(
                "its file in {} is gone or unreadable",
                self.directory.display()
            )),
            None => {
                let powered = self.power_on(self.create(request).await?);
                machines.lock().insert(request.id.clone(), powered);
                InstanceState::Running
            }
        };
        // No IP address: the API server would dial it for logs and exec, and reach someone else.
        let node_name = request.id.name.clone();
        Ok(Instance {
            provider_id: provider_id(&request.id),
            node_name,
            addresses: Vec::new(),
            state,
        })
    }

    async fn delete(&self, id: &MachineId) -> Result<Removal, ProviderError> {
        let powered = self.machines().await?.lock().remove(id);
        if let Some(mut powered) = powered {
            powered.task.shutdown().await;
            powered.disk.detach();
        }
        Disk::erase(&self.directory, id).map_err(ProviderError::failed)?;
        Ok(Removal::Gone)
    }

    async fn list(&self) -> Result<Vec<MachineId>, ProviderError> {
        Ok(self.machines().await?.lock().keys().cloned().collect())
    }

    fn release(&self, id: &MachineId) {
        let machines = self.machines.get();
        if let Some(powered) = machines.and_then(|machines| machines.lock().remove(id)) {
            powered.disk.detach();
        }
    }
}

pub(crate) async fn stored(home: &Home) -> Result<Vec<MachineId>, crate::home::Error> {
    let disks = Disk::all(&home.path().join(DIRECTORY)).await?;
    Ok(disks.iter().map(|disk| disk.read().id).collect())
}

fn provider_id(id: &MachineId) -> String {
    format!("simulated://{}/{}", id.namespace, id.name)
}

fn shape(instance_type: &str) -> Result<Shape, String> {
    shapes::lookup(instance_type).ok_or_else(|| {
        let known: Vec<_> = shapes::all().map(|(name, _)| name).collect();
        format!(
            "instance type {instance_type:?} is unknown; set the NodePool's spec.platform.local.instanceType to one of {}",
            known.join(", ")
        )
    })
}
