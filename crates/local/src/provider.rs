//! Serves LocalMachines, each with a sandbox that runs the agent.

use std::{net::Ipv4Addr, path::PathBuf, sync::Arc};

use async_trait::async_trait;
use hostel_api::{
    capi::{AddressType, MachineAddress},
    infra::LocalMachineSpec,
    node_spec::{MachineIdentity, V1},
};
use hostel_linux::{Attempt, Error, boot};
use hostel_machines::{
    Instance, InstanceState, MachineId, MachineRequest, Provider, ProviderError, Removal,
};
use hostel_packages::Toolchain;
use hostel_reconcile::quote;

use crate::{
    home::{self, Home},
    images,
    network::Network,
    node_error::NodeError,
    sandbox::{Sandbox, Spec},
    supervisor::{Exit, Supervisor, Unit, UnitState},
};

const OWNER_VERSION: u32 = 1;

pub struct LocalProvider {
    home: Home,
    toolchain: Toolchain,
    simulated: Arc<dyn Provider>,
    /// Read at the start: once the file is replaced, the kernel reports it as deleted.
    hostel: PathBuf,
}

impl LocalProvider {
    /// Machines with `simulated: true` are handed on to `simulated`.
    pub fn new(home: Home, toolchain: Toolchain, simulated: Arc<dyn Provider>) -> Self {
        let hostel = std::env::current_exe().unwrap_or_else(|_| "hostel".into());
        Self {
            home,
            toolchain,
            simulated,
            hostel,
        }
    }

    async fn ensure_real(
        &self,
        request: &MachineRequest,
        spec: LocalMachineSpec,
    ) -> Result<Instance, NodeError> {
        let id = &request.id;
        let sandbox = sandbox_of(&self.home, id);
        let network = Network::load(&self.home)?.ok_or(NodeError::NoNetwork)?;
        let supervisor = self.supervisor().await?;
        if spec.vm.is_some() {
            supervisor
                .ensure(&network.dhcp_unit(&self.toolchain)?)
                .await?;
        }
        let is_ours = match owner(&sandbox)? {
            Some(owner) if owner != *id => return Err(NodeError::NameInUse(id.name.clone())),
            owner => owner.is_some(),
        };
        let running = supervisor
            .state(&sandbox.unit_name())
            .await?
            .filter(|_| is_ours);
        let (address, state) = match running {
            Some(unit) => {
                sandbox.share_program_dirs(&self.toolchain)?;
                (sandbox.address()?, state_of(&unit))
            }
            // Only the supervisor's record is lost, so the node boots again from its disk.
            None if request.provisioned && is_ours && sandbox.root().exists() => {
                let unit = sandbox.unit(&self.hostel, &self.toolchain);
                let unit = supervisor.ensure(&unit).await?;
                (sandbox.address()?, state_of(&unit))
            }
            None if request.provisioned => (
                None,
                InstanceState::Failed("its disk is gone from this machine".to_owned()),
            ),
            None => {
                let address = self.build(&sandbox, request, spec).await?;
                let unit = supervisor
                    .ensure(&sandbox.unit(&self.hostel, &self.toolchain))
                    .await?;
                (Some(address), state_of(&unit))
            }
        };
        Ok(Instance {
            provider_id: provider_id(id),
            node_name: id.name.clone(),
            addresses: address
                .map(|address| MachineAddress::new(AddressType::InternalIP, address))
                .into_iter()
                .collect(),
            state,
        })
    }

    async fn build(
        &self,
        sandbox: &Sandbox,
        request: &MachineRequest,
        spec: LocalMachineSpec,
    ) -> Result<Ipv4Addr, NodeError> {
        let id = &request.id;
        if request.user_data.is_empty() {
            return Err(NodeError::NoUserData);
        }
        // First, so that the orphan sweep finds whatever a crash leaves of the rest.
        home::write_state(&owner_path(sandbox), OWNER_VERSION, id)?;
        let address = sandbox
            .create(Spec {
                hostname: id.name.clone(),
                command: vec!["node".to_owned(), "agent".to_owned()],
                images: Some(images::directory(&self.home, &id.namespace)),
                vm: spec.vm.clone(),
                ..Spec::default()
            })
            .await?;
        let identity = MachineIdentity {
            version: V1,
            node_name: id.name.clone(),
            address: address.into(),
            provider_id: provider_id(id),
            instance_type: spec.instance_type,
            shares_kernel: spec.vm.is_none(),
            labels: Default::default(),
        };
        let identity = serde_json::to_vec(&identity).to("encode the machine's identity")?;
        home::write_atomic(&sandbox.drive().join(boot::IDENTITY), &identity, 0o644)?;
        home::write_atomic(
            &sandbox.drive().join(boot::USER_DATA),
            &request.user_data,
            0o600,
        )?;
        Ok(address)
    }

    async fn delete_real(&self, id: &MachineId) -> Result<(), NodeError> {
        let sandbox = sandbox_of(&self.home, id);
        // A node whose directory was deleted has no owner, but its unit is left.
        let has_unit = || matches!(Unit::load(&self.home, &sandbox.unit_name()), Ok(Some(_)));
        if !owner(&sandbox)?.map_or_else(has_unit, |owner| owner == *id) {
            return Ok(());
        }
        self.supervisor()
            .await?
            .remove(&sandbox.unit_name())
            .await?;
        sandbox.power_off().await?;
        // The disk goes before the note of its owner does, so that an interruption is resumed.
        for directory in [sandbox.root(), sandbox.directory()] {
            Error::unless_missing(
                tokio::fs::remove_dir_all(&directory)
                    .await
                    .on("remove", &directory),
            )?;
        }
        Ok(())
    }

    async fn supervisor(&self) -> Result<Supervisor, NodeError> {
        Supervisor::connect(&self.home)
            .await?
            .ok_or(NodeError::NotUp)
    }
}

#[async_trait]
impl Provider for LocalProvider {
    async fn ensure(&self, request: &MachineRequest) -> Result<Instance, ProviderError> {
        let spec: LocalMachineSpec = request.parse_spec()?;
        if spec.simulated {
            return self.simulated.ensure(request).await;
        }
        self.ensure_real(request, spec)
            .await
            .map_err(|error| match error {
                NodeError::SubnetFull(_) => ProviderError::NoCapacity(error.to_string()),
                _ => ProviderError::failed(error),
            })
    }

    async fn delete(&self, id: &MachineId) -> Result<Removal, ProviderError> {
        self.delete_real(id).await.map_err(ProviderError::failed)?;
        self.simulated.delete(id).await
    }

    async fn list(&self) -> Result<Vec<MachineId>, ProviderError> {
        let mut ids = self.simulated.list().await?;
        ids.extend(
            machines(&self.home)
                .map_err(ProviderError::failed)?
                .into_iter()
                .map(|(id, _)| id),
        );
        Ok(ids)
    }

    fn release(&self, id: &MachineId) {
        self.simulated.release(id);
    }
}

/// Every host of `home`, real or simulated, whether or not it has a Machine.
pub async fn hosts(home: &Home) -> Result<Vec<MachineId>, NodeError> {
    let mut ids = crate::simulated::stored(home).await?;
    ids.extend(machines(home)?.into_iter().map(|(id, _)| id));
    Ok(ids)
}

/// The real nodes of the cluster whose Machines are in `namespace`.
pub(crate) fn machines_in(
    home: &Home,
    namespace: &str,
) -> Result<Vec<(MachineId, Sandbox)>, NodeError> {
    Ok(machines(home)?
        .into_iter()
        .filter(|(id, _)| id.namespace == namespace)
        .collect())
}

/// One whose note cannot be read is left out, so that it stalls no other.
fn machines(home: &Home) -> Result<Vec<(MachineId, Sandbox)>, NodeError> {
    Ok(Sandbox::all(home)?
        .into_iter()
        .filter_map(|sandbox| Some((owner(&sandbox).ok()??, sandbox)))
        .collect())
}

fn sandbox_of(home: &Home, id: &MachineId) -> Sandbox {
    // A namespace has no dot, so no two Machines get the same name.
    Sandbox::named(home, &format!("{}.{}", id.namespace, id.name))
}

fn provider_id(id: &MachineId) -> String {
    format!("local://{id}")
}

fn owner_path(sandbox: &Sandbox) -> PathBuf {
    sandbox.directory().join("owner.json")
}

fn owner(sandbox: &Sandbox) -> Result<Option<MachineId>, NodeError> {
    Ok(home::read_state(&owner_path(sandbox), OWNER_VERSION)?)
}

fn state_of(unit: &UnitState) -> InstanceState {
    let last_line = unit.log_tail.lines().next_back().unwrap_or_default();
    match &unit.last_exit {
        _ if unit.running => match last_line.split_once(boot::STALLED) {
            Some((_, why)) => InstanceState::Starting(format!("{}{}", boot::STALLED, quote(why))),
            None => InstanceState::Running,
        },
        Some(Exit::Code(code)) if *code == i32::from(boot::REBOOT) => InstanceState::Running,
        None | Some(Exit::Code(0)) => InstanceState::Starting("the node is stopped".to_owned()),
        // The supervisor tries again, as it does while the disk is full.
        Some(exit) if unit.wanted => InstanceState::Starting(format!("the node {exit}")),
        Some(exit) => {
            // Only hostel's own last words: the rest of the log is not for a Machine's status.
            let mut last_lines = unit.log_tail.lines().rev().take(3);
            let reason = last_lines
                .find_map(|line| line.strip_prefix("error: "))
                .map(|reason| format!(": {}", quote(reason)));
            InstanceState::Failed(format!(
                "the node died ({exit}){}; see {}",
                reason.unwrap_or_default(),
                unit.log.display()
            ))
        }
    }
}

#[cfg(test)]
mod released {
    use super::*;
    use crate::released::{assert_opens, home};

    #[test]
    fn a_sandboxs_owner_opens_whole() {
        let found = Sandbox::all(&home()).unwrap().remove(0);
        let by_owner = sandbox_of(&home(), &owner(&found).unwrap().unwrap());
        assert_opens::<MachineId>(&owner_path(&by_owner), OWNER_VERSION);
    }
}
