//! What exists for one pool in its control plane namespace.

use std::sync::Arc;

use hostel_api::capi::{Machine, MachineDeployment, MachineHealthCheck, MachineSet, MachineSpec};
use hostel_reconcile::{AnyObject, Object};
use k8s_openapi::api::core::v1::{ConfigMap, Secret};

#[derive(Clone, Default)]
pub struct Owned {
    pub secrets: Vec<Arc<Secret>>,
    pub config_maps: Vec<Arc<ConfigMap>>,
    /// Of the kind that the pool's platform has.
    pub templates: Vec<AnyObject>,
    pub deployments: Vec<Arc<MachineDeployment>>,
    pub sets: Vec<Arc<MachineSet>>,
    pub health_checks: Vec<Arc<MachineHealthCheck>>,
    pub machines: Vec<Arc<Machine>>,
}

impl Owned {
    pub(crate) fn template<K: Object>(&self, name: &str) -> Option<Arc<K>> {
        self.templates
            .iter()
            .find(|it| it.name() == name)?
            .downcast()
    }
}

/// The name of the user-data Secret that a Machine, or the Machines of a template, boot from.
pub(crate) fn boots_from(spec: &MachineSpec) -> Option<String> {
    spec.bootstrap.data_secret_name.clone()
}
