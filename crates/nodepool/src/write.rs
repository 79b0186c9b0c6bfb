//! The writes that a plan asks for, as data.

use std::sync::Arc;

use hostel_api::aws_machine::AWSMachineTemplate;
use hostel_api::capi::{Machine, MachineDeployment, MachineHealthCheck, MachineSet};
use hostel_api::infra::LocalMachineTemplate;
use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kube::Resource;

/// One write to an object of kind `K`.
pub enum Change<K> {
    Create(Arc<K>),
    Update { live: Arc<K>, wanted: Arc<K> },
    Delete(Arc<K>),
}

impl<K: Resource + Clone + PartialEq> Change<K> {
    /// What it takes for the object to exist with `edit` done to it; `None` if it already does.
    ///
    /// Editing the live object, not building a new one, leaves alone what others have put there.
    pub fn ensure(
        live: Option<&Arc<K>>,
        new: impl FnOnce() -> ObjectMeta,
        edit: impl FnOnce(&mut K),
    ) -> Option<Self>
    where
        K: Default,
    {
        if let Some(live) = live {
            return Self::edit(live, edit);
        }
        let mut object = K::default();
        *object.meta_mut() = new();
        edit(&mut object);
        Some(Self::Create(Arc::new(object)))
    }

    pub fn edit(live: &Arc<K>, edit: impl FnOnce(&mut K)) -> Option<Self> {
        let mut wanted = K::clone(live);
        edit(&mut wanted);
        (wanted != **live).then(|| Self::Update {
            live: live.clone(),
            wanted: Arc::new(wanted),
        })
    }

    /// `None` if the object is already on its way out.
    pub fn delete(live: &Arc<K>) -> Option<Self> {
        live.meta()
            .deletion_timestamp
            .is_none()
            .then(|| Self::Delete(live.clone()))
    }
}

impl<K: Resource<DynamicType = ()>> std::fmt::Display for Change<K> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let (verb, object) = match self {
            Self::Create(object) => ("create", object),
            Self::Update { live, .. } => ("update", live),
            Self::Delete(object) => ("delete", object),
        };
        let name = object.meta().name.as_deref().unwrap_or_default();
        write!(f, "{verb} {} {name}", K::kind(&()))
    }
}

macro_rules! writes {
    ($($kind:ident),*) => {
        /// A [`Change`] of any kind that a pool owns.
        pub enum Write {
            $($kind(Change<$kind>)),*
        }

        $(impl From<Change<$kind>> for Write {
            fn from(change: Change<$kind>) -> Self {
                Self::$kind(change)
            }
        })*

        impl std::fmt::Display for Write {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                match self {
                    $(Self::$kind(change) => change.fmt(f)),*
                }
            }
        }
    };
}

writes!(
    Secret,
    ConfigMap,
    LocalMachineTemplate,
    AWSMachineTemplate,
    MachineDeployment,
    MachineSet,
    MachineHealthCheck,
    Machine
);

/// A list of writes that skips those with nothing to do.
#[derive(Default)]
pub struct Writes(pub Vec<Write>);

impl Writes {
    pub fn push(&mut self, change: Option<impl Into<Write>>) {
        self.0.extend(change.map(Into::into));
    }

    pub fn delete<'a, K>(&mut self, objects: impl IntoIterator<Item = &'a Arc<K>>)
    where
        K: Resource + Clone + PartialEq + 'a,
        Write: From<Change<K>>,
    {
        for object in objects {
            self.push(Change::delete(object));
        }
    }
}

pub(crate) fn named<'a, K: Resource>(objects: &'a [Arc<K>], name: &str) -> Option<&'a Arc<K>> {
    objects
        .iter()
        .find(|object| object.meta().name.as_deref() == Some(name))
}
