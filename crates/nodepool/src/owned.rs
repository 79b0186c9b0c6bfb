//! What exists for one pool in its control plane namespace.

use std::sync::Arc;

use hostel_api::aws_machine::AWSMachineTemplate;
use hostel_api::capi::{Machine, MachineDeployment, MachineHealthCheck, MachineSet, MachineSpec};
use hostel_api::infra::LocalMachineTemplate;
use k8s_openapi::api::core::v1::{ConfigMap, Secret};

#[derive(Clone, Default)]
pub struct Owned {
    pub secrets: Vec<Arc<Secret>>,
    pub config_maps: Vec<Arc<ConfigMap>>,
    pub local_templates: Vec<Arc<LocalMachineTemplate>>,
    pub aws_templates: Vec<Arc<AWSMachineTemplate>>,
    pub deployments: Vec<Arc<MachineDeployment>>,
    pub sets: Vec<Arc<MachineSet>>,
    pub health_checks: Vec<Arc<MachineHealthCheck>>,
    pub machines: Vec<Arc<Machine>>,
}

/// The name of the user-data Secret that a Machine, or the Machines of a template, boot from.
pub(crate) fn boots_from(spec: &MachineSpec) -> Option<String> {
    spec.bootstrap.data_secret_name.clone()
}
