//! The provider of machines that users start and stop themselves.

use async_trait::async_trait;
use hostel_api::capi::{AddressType, Machine, MachineAddress};
use hostel_api::infra::{UserMachine, UserMachineSpec};
use kube::Resource;

use crate::provider::{
    Instance, InstanceState, MachineId, MachineRequest, Provider, ProviderError, Removal,
};

pub struct UserProvided;

/// What the UserMachine of a Machine that has joined said. It has no template to be copied from again.
pub fn spec_of(machine: &Machine) -> Option<UserMachineSpec> {
    let is_users = machine.spec.infrastructure_ref.kind == UserMachine::kind(&());
    let mut addresses = machine.addresses().iter();
    let address = addresses.find(|it| it.type_ == AddressType::InternalIP);
    Some(UserMachineSpec {
        node_name: machine.node_name().filter(|_| is_users)?.to_owned(),
        address: address.and_then(|it| it.address.parse().ok()),
        provider_id: None,
    })
}

#[async_trait]
impl Provider for UserProvided {
    async fn ensure(&self, request: &MachineRequest) -> Result<Instance, ProviderError> {
        let UserMachineSpec {
            node_name, address, ..
        } = request.parse_spec()?;
        Ok(Instance {
            provider_id: UserMachine::provider_id(&request.id.namespace, &request.id.name),
            node_name,
            addresses: address
                .map(|ip| MachineAddress::new(AddressType::InternalIP, ip))
                .into_iter()
                .collect(),
            state: InstanceState::Running,
        })
    }

    async fn delete(&self, _: &MachineId) -> Result<Removal, ProviderError> {
        Ok(Removal::Gone)
    }

    async fn list(&self) -> Result<Vec<MachineId>, ProviderError> {
        Ok(Vec::new())
    }
}
