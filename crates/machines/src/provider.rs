//! The one interface between Machines and whatever runs them.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use async_trait::async_trait;
use hostel_api::capi::condition;
use hostel_api::capi::{AddressType, MachineAddress};
use kube::Resource;
use kube::core::ApiResource;

/// Starts and stops hosts. Calls for different Machines run concurrently, calls for one never do.
#[async_trait]
pub trait Provider: Send + Sync {
    /// Makes the host exist, and reports on it. Called again at intervals and after a restart of
    /// the operator, so it must never make a second host for the same `request.id`.
    async fn ensure(&self, request: &MachineRequest) -> Result<Instance, ProviderError>;

    /// Removes the host and all that belongs to it. Called until it answers [`Removal::Gone`],
    /// also for Machines that never had a host.
    async fn delete(&self, id: &MachineId) -> Result<Removal, ProviderError>;

    /// Every host that this provider holds for this management cluster. Those without a Machine
    /// are deleted.
    async fn list(&self) -> Result<Vec<MachineId>, ProviderError>;

    /// Whether a host's pods may be able to read its user data, which must then serve for one boot only.
    fn shows_user_data_to_pods(&self) -> bool {
        false
    }

    /// Leaves the host to another shard's operator, whose `ensure` must find it.
    fn release(&self, _id: &MachineId) {}
}

/// The Machine that a host belongs to. `name` is a valid node name.
#[derive(
    Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize, serde::Deserialize,
)]
pub struct MachineId {
    pub namespace: String,
    pub name: String,
    pub uid: String,
}

impl fmt::Display for MachineId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.namespace, self.name)
    }
}

#[derive(Clone)]
pub struct MachineRequest {
    pub id: MachineId,
    /// The `spec` of the Machine's infrastructure object.
    pub spec: serde_json::Value,
    /// What the host boots from. Empty once it is `provisioned`.
    pub user_data: Vec<u8>,
    /// Whether an earlier call reported this host. If it has vanished since, the answer is
    /// [`InstanceState::Failed`], not a new host.
    pub provisioned: bool,
}

impl MachineRequest {
    /// `spec` as the provider's own type.
    pub fn parse_spec<T: serde::de::DeserializeOwned>(&self) -> Result<T, ProviderError> {
        T::deserialize(&self.spec).map_err(|error| ProviderError::Invalid(error.to_string()))
    }
}

/// Leaves out the user data, which holds a token.
impl fmt::Debug for MachineRequest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MachineRequest")
            .field("id", &self.id)
            .field("spec", &self.spec)
            .finish_non_exhaustive()
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Instance {
    /// Equal to the Node's `spec.providerID`.
    pub provider_id: String,
    /// The only name under which the host may join.
    pub node_name: String,
    /// What the kubelet's serving certificate may name, besides `node_name`.
    pub addresses: Vec<MachineAddress>,
    pub state: InstanceState,
}

impl Instance {
    /// `addresses`, led by the node name.
    pub(crate) fn all_addresses(&self) -> Vec<MachineAddress> {
        let name = MachineAddress::new(AddressType::Hostname, &self.node_name);
        let rest = self
            .addresses
            .iter()
            .filter(|address| **address != name)
            .cloned();
        std::iter::once(name.clone()).chain(rest).collect()
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum InstanceState {
    /// Not up yet, and why. The provider is asked again soon.
    Starting(String),
    Running,
    /// Stopped or vanished, and why.
    Failed(String),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Removal {
    Gone,
    InProgress,
}

/// The text is shown on the Machine, so it must hold no secret.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ProviderError {
    /// The request can never succeed as it is.
    #[error("{0}")]
    Invalid(String),
    /// There is no room for the host now.
    #[error("{0}")]
    NoCapacity(String),
    /// A limit of the account is reached.
    #[error("{0}")]
    Quota(String),
    /// The provider is asked too often.
    #[error("{0}")]
    Throttled(String),
    /// The credentials are refused, or may not do this.
    #[error("{0}")]
    NotAllowed(String),
    /// Something that the request names does not exist.
    #[error("{0}")]
    Gone(String),
    /// Anything else; a retry may help.
    #[error("{0}")]
    Failed(String),
}

impl ProviderError {
    /// The reason of the Machine's condition.
    pub fn reason(&self) -> &'static str {
        match self {
            Self::Invalid(_) => condition::INVALID_HOST,
            Self::NoCapacity(_) => condition::NO_CAPACITY,
            Self::Quota(_) => condition::NO_QUOTA,
            Self::Throttled(_) => "Throttled",
            Self::NotAllowed(_) => "NotAllowed",
            Self::Gone(_) => "ResourceGone",
            Self::Failed(_) => "ProviderError",
        }
    }

    pub fn failed(error: impl fmt::Display) -> Self {
        Self::Failed(format!("{error:#}"))
    }
}

/// Which provider serves which infrastructure kind.
#[derive(Clone, Default)]
pub struct Providers(pub(crate) BTreeMap<(String, String), Registered>);

#[derive(Clone)]
pub(crate) struct Registered {
    pub machine: ApiResource,
    pub provider: Arc<dyn Provider>,
    /// hostel starts these hosts, so they need user data and their objects get a status.
    pub managed: bool,
}

impl Providers {
    /// Serves Machines whose infrastructure is a `K`. Their templates are `<K>Template`s.
    pub fn with<K: Resource<DynamicType = ()>>(self, provider: Arc<dyn Provider>) -> Self {
        self.register::<K>(provider, true)
    }

    pub(crate) fn register<K: Resource<DynamicType = ()>>(
        mut self,
        provider: Arc<dyn Provider>,
        managed: bool,
    ) -> Self {
        let machine = ApiResource::erase::<K>(&());
        self.0.insert(
            (machine.group.clone(), machine.kind.clone()),
            Registered {
                machine,
                provider,
                managed,
            },
        );
        self
    }
}
