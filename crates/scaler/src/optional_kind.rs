//! A kind whose definition may be installed, or removed, at any time.

use std::sync::{Arc, OnceLock};

use hostel_reconcile::{Cache, Connection, Filter, Object, ObjectKey};
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::{
    CustomResourceDefinition, CustomResourceDefinitionStatus,
};
use kube::{Resource, api::ObjectMeta};
use serde::{Deserialize, Serialize};

pub(crate) type Wake = Arc<dyn Fn() + Send + Sync>;

pub(crate) struct OptionalKind<K> {
    connection: Connection,
    wake: Wake,
    definition: Cache<Definition>,
    objects: OnceLock<Cache<K>>,
}

impl<K: Object> OptionalKind<K> {
    pub fn new(connection: &Connection, wake: &Wake) -> Self {
        let name = format!("{}.{}", K::plural(&()), K::group(&()));
        Self {
            definition: waking(connection.cache_where(Filter::name(&name)), wake),
            connection: connection.clone(),
            wake: wake.clone(),
            objects: OnceLock::new(),
        }
    }

    /// AppWrapper v1beta2 has the same definition's name as v1beta1, so the version counts.
    pub fn is_served(&self) -> bool {
        self.definition
            .all()
            .iter()
            .any(|it| it.serves(&K::version(&())))
    }

    fn objects(&self) -> &Cache<K> {
        self.objects
            .get_or_init(|| waking(self.connection.cache(), &self.wake))
    }

    pub fn is_known(&self) -> bool {
        self.definition.is_live() && (!self.is_served() || self.objects().is_live())
    }

    pub fn is_malformed(&self, key: &ObjectKey) -> bool {
        self.is_served() && self.objects().malformed(key).is_some()
    }

    /// `None` while an object's absence would prove nothing.
    pub fn all(&self) -> Option<Vec<Arc<K>>> {
        self.is_known().then(|| {
            if self.is_served() {
                self.objects().all()
            } else {
                Vec::new()
            }
        })
    }
}

pub(crate) fn waking<K: Object>(cache: Cache<K>, wake: &Wake) -> Cache<K> {
    let wake = wake.clone();
    cache.on_touch(move |_| wake());
    cache
}

/// The schemas are left out: parsed, they would be the largest thing that an idle cluster costs.
#[derive(Clone, Resource, Serialize, Deserialize)]
#[resource(inherit = CustomResourceDefinition)]
struct Definition {
    metadata: ObjectMeta,
    spec: Spec,
    status: Option<CustomResourceDefinitionStatus>,
}

#[derive(Clone, Serialize, Deserialize)]
struct Spec {
    versions: Vec<Version>,
}

#[derive(Clone, Serialize, Deserialize)]
struct Version {
    name: String,
    served: bool,
}

impl Definition {
    fn serves(&self, version: &str) -> bool {
        let mut conditions = (self.status.iter()).flat_map(|it| it.conditions.iter().flatten());
        conditions.any(|it| it.type_ == "Established" && it.status == "True")
            && (self.spec.versions.iter()).any(|it| it.served && it.name == version)
    }
}
