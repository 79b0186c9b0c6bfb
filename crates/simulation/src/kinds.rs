//! The kinds that the store holds. They stay typed, since JSON would take most of a history's time.

use std::sync::Arc;

use hostel_api::capi::{Machine, MachineDeployment, MachineHealthCheck, MachineSet};
use hostel_api::hosted_cluster::HostedCluster;
use hostel_api::infra::{LocalMachine, LocalMachineTemplate};
use hostel_api::keys;
use hostel_api::node_pool::NodePool;
use hostel_reconcile::AnyObject;
use hostel_scaler::simulation::AppWrapper;
use k8s_openapi::api::core::v1::{ConfigMap, Namespace, Node, Pod, Secret};
use kube::Resource;
use kube::api::ObjectMeta;
use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;

use crate::store::patched;

pub trait Kind: Resource<DynamicType = ()> + Clone + Serialize + DeserializeOwned {
    const INDEX: usize;

    fn into_object(self) -> Object;
    fn within(object: &Object) -> Option<&Arc<Self>>;
}

macro_rules! kinds {
    ($($kind:ident),*) => {
        #[derive(Clone)]
        pub enum Object {
            $($kind(Arc<$kind>)),*
        }

        enum Index {
            $($kind),*
        }

        pub const KINDS: &[&str] = &[$(stringify!($kind)),*];

        impl Object {
            pub fn index(&self) -> usize {
                match self {
                    $(Self::$kind(_) => Index::$kind as usize),*
                }
            }

            pub fn of(object: &AnyObject) -> Self {
                None$(.or_else(|| object.downcast().map(Self::$kind)))*
                    .unwrap_or_else(|| panic!("the store cannot hold {object}"))
            }

            /// After a JSON merge patch.
            pub fn patched(&self, patch: &Value) -> Self {
                match self {
                    $(Self::$kind(object) => patched(&**object, patch).into_object()),*
                }
            }

            pub fn meta(&self) -> &ObjectMeta {
                match self {
                    $(Self::$kind(object) => &object.metadata),*
                }
            }

            pub fn meta_mut(&mut self) -> &mut ObjectMeta {
                match self {
                    $(Self::$kind(object) => &mut Arc::make_mut(object).metadata),*
                }
            }
        }

        $(impl Kind for $kind {
            const INDEX: usize = Index::$kind as usize;

            fn into_object(self) -> Object {
                Object::$kind(Arc::new(self))
            }

            fn within(object: &Object) -> Option<&Arc<Self>> {
                match object {
                    Object::$kind(object) => Some(object),
                    _ => None,
                }
            }
        })*
    };
}

kinds!(
    HostedCluster,
    Namespace,
    NodePool,
    ConfigMap,
    Secret,
    LocalMachineTemplate,
    LocalMachine,
    MachineDeployment,
    MachineSet,
    MachineHealthCheck,
    Machine,
    Node,
    Pod,
    AppWrapper
);

impl Object {
    pub fn name(&self) -> &str {
        name_of(self.meta())
    }

    /// For the kinds whose generation a planner reads.
    pub fn has_other_spec(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::HostedCluster(a), Self::HostedCluster(b)) => a.spec != b.spec,
            (Self::NodePool(a), Self::NodePool(b)) => a.spec != b.spec,
            (Self::MachineDeployment(a), Self::MachineDeployment(b)) => a.spec != b.spec,
            (Self::MachineSet(a), Self::MachineSet(b)) => a.spec != b.spec,
            (Self::MachineHealthCheck(a), Self::MachineHealthCheck(b)) => a.spec != b.spec,
            (Self::Machine(a), Self::Machine(b)) => a.spec != b.spec,
            _ => false,
        }
    }
}

impl std::fmt::Display for Object {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} {}", KINDS[self.index()], self.name())?;
        let replicas = match self {
            Self::NodePool(it) => it.spec.replicas,
            Self::MachineDeployment(it) => it.spec.replicas,
            Self::MachineSet(it) => it.spec.replicas,
            _ => None,
        };
        replicas.map_or(Ok(()), |count| write!(f, " of {count}"))
    }
}

pub fn name_of(meta: &ObjectMeta) -> &str {
    meta.name.as_deref().unwrap()
}

/// The name of the pool that an object is annotated for.
pub fn pool_of(meta: &ObjectMeta) -> Option<&str> {
    let owner = meta.annotations.as_ref()?.get(keys::NODE_POOL)?;
    Some(owner.split_once('/')?.1)
}
