//! The provider of machines that users start and stop themselves.

use async_trait::async_trait;
use hostel_api::capi::{AddressType, MachineAddress};
use hostel_api::infra::{UserMachine, UserMachineSpec};

use crate::provider::{
    Instance, InstanceState, MachineId, MachineRequest, Provider, ProviderError, Removal,
};

pub struct Brought;

#[async_trait]
impl Provider for Brought {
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
