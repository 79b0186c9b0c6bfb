//! A provider that holds the controllers to the trait's contract, and registers Nodes as a kubelet would.
//!
//! The user data says how a host behaves: `works`, `silent` (never joins), `hangs` or `full`.

use std::collections::{BTreeMap, BTreeSet};

use async_trait::async_trait;
use hostel_api::capi::{AddressType, MachineAddress};
use hostel_api::infra::LocalMachineSpec;
use hostel_machines::{
    Instance, InstanceState, MachineId, MachineRequest, Provider, ProviderError, Removal,
};
use hostel_reconcile::Connection;
use k8s_openapi::api::core::v1::Node;
use parking_lot::Mutex;
use serde_json::json;

pub const ADDRESS: &str = "192.0.2.7";

#[derive(Default)]
pub struct State {
    pub hosts: BTreeSet<MachineId>,
    /// The most hosts that each namespace has had at once.
    pub peak: BTreeMap<String, usize>,
    pub ensured: Vec<MachineId>,
    pub violations: Vec<(MachineId, &'static str)>,
    deleted: BTreeSet<MachineId>,
    busy: BTreeSet<MachineId>,
}

pub struct Fake {
    guest: Connection,
    pub state: Mutex<State>,
}

/// Marks a call in flight.
struct Call<'a>(&'a Fake, MachineId);

impl Drop for Call<'_> {
    fn drop(&mut self) {
        self.0.state.lock().busy.remove(&self.1);
    }
}

impl Fake {
    pub fn new(guest: Connection) -> Self {
        Self {
            guest,
            state: Mutex::default(),
        }
    }

    fn begin(&self, id: &MachineId) -> Call<'_> {
        let mut state = self.state.lock();
        if !state.busy.insert(id.clone()) {
            state.violations.push((id.clone(), "two calls at once"));
        }
        Call(self, id.clone())
    }

    fn start(&self, request: &MachineRequest) {
        let (id, mut state) = (&request.id, self.state.lock());
        state.ensured.push(id.clone());
        let new = state.hosts.insert(id.clone());
        let broken = [
            (
                state.deleted.contains(id),
                "ensured after its deletion began",
            ),
            (
                new && request.provisioned,
                "said to be provisioned, but unknown",
            ),
            (
                new && request.user_data.is_empty(),
                "started without user data",
            ),
        ];
        state.violations.extend(
            broken
                .iter()
                .filter(|(broken, _)| *broken)
                .map(|(_, rule)| (id.clone(), *rule)),
        );
        let count = state
            .hosts
            .iter()
            .filter(|host| host.namespace == id.namespace)
            .count();
        let peak = state.peak.entry(id.namespace.clone()).or_default();
        *peak = count.max(*peak);
    }
}

#[async_trait]
impl Provider for Fake {
    async fn ensure(&self, request: &MachineRequest) -> Result<Instance, ProviderError> {
        let _call = self.begin(&request.id);
        request.parse_spec::<LocalMachineSpec>()?;
        match request.user_data.as_slice() {
            b"hangs" => std::future::pending().await,
            b"full" => return Err(ProviderError::NoCapacity("the rack is full".to_owned())),
            _ => {}
        }
        let (name, provider_id) = (&request.id.name, format!("fake://{}", request.id.uid));
        self.start(request);
        if !request.provisioned && request.user_data == b"works" {
            let node = json!({
                "metadata": {"name": name},
                "spec": {"providerID": provider_id},
                "status": {"conditions": [{"type": "Ready", "status": "True"}]},
            });
            // An operator that died before it recorded the host asks again.
            let created = self
                .guest
                .create::<Node>(&serde_json::from_value(node).unwrap())
                .await;
            assert!(
                created
                    .as_ref()
                    .err()
                    .is_none_or(|error| error.is_conflict()),
                "{created:?}"
            );
        }
        let addresses = vec![MachineAddress::new(AddressType::InternalIP, ADDRESS)];
        Ok(Instance {
            provider_id,
            node_name: name.clone(),
            addresses,
            state: InstanceState::Running,
        })
    }

    /// Takes two calls, like a cloud.
    async fn delete(&self, id: &MachineId) -> Result<Removal, ProviderError> {
        let _call = self.begin(id);
        let mut state = self.state.lock();
        if state.deleted.insert(id.clone()) {
            return Ok(Removal::InProgress);
        }
        state.hosts.remove(id);
        Ok(Removal::Gone)
    }

    async fn list(&self) -> Result<Vec<MachineId>, ProviderError> {
        Ok(self.state.lock().hosts.iter().cloned().collect())
    }
}
