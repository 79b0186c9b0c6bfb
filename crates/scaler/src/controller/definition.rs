//! What the scaler reads of a CustomResourceDefinition. The schemas are left out: parsed, they
//! would be the largest thing that an idle cluster costs.

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::{
    CustomResourceDefinition, CustomResourceDefinitionStatus,
};
use kube::{Resource, api::ObjectMeta};
use serde::{Deserialize, Serialize};

#[derive(Clone, Resource, Serialize, Deserialize)]
#[resource(inherit = CustomResourceDefinition)]
pub(super) struct Definition {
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
    pub fn serves(&self, version: &str) -> bool {
        let mut conditions = (self.status.iter()).flat_map(|it| it.conditions.iter().flatten());
        conditions.any(|it| it.type_ == "Established" && it.status == "True")
            && (self.spec.versions.iter()).any(|it| it.served && it.name == version)
    }
}
