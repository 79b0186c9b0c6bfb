//! The processes of one control plane and etcd's data. They check what they are asked to do.

use std::collections::BTreeMap;
use std::sync::Arc;

use hostel_api::conditions;
use hostel_api::hosted_cluster::HostedCluster;
use hostel_api::version::KubeVersion;
use hostel_control_plane::{Component, ComponentState, Plane, Role};
use hostel_machines::simulation::is_deleting;
use k8s_openapi::api::core::v1::Secret;

use crate::checks::Check;
use crate::fixtures::CLUSTER;
use crate::world::World;

#[derive(Default)]
pub struct ControlPlane {
    pub processes: BTreeMap<Role, Process>,
    pub has_data: bool,
    /// As it was when the Secret was first written, and as a backup has it.
    pub first_keys: Option<Arc<Secret>>,
}

pub struct Process {
    version: KubeVersion,
    pub is_ready: bool,
}

impl ControlPlane {
    pub fn serves(&self) -> bool {
        [Role::Etcd, Role::ApiServer]
            .iter()
            .all(|role| self.processes.get(role).is_some_and(|it| it.is_ready))
    }
}

impl World {
    pub fn run_component(&mut self, plane: &Plane, component: &Component) -> ComponentState {
        let (role, version) = (component.role, component.version);
        if role == Role::Etcd && !self.control_plane.has_data {
            if !plane.may_start_empty {
                self.count("effect: etcd is kept from starting empty");
                return ComponentState::DataLost("its directory is empty".to_owned());
            } else if self.is_published() {
                self.violate(Check::NothingLost, "etcd has started empty".to_owned());
            }
            self.control_plane.has_data = true;
        }
        let processes = &self.control_plane.processes;
        let api_server = processes.get(&Role::ApiServer).map(|it| it.version);
        if role > Role::Tunnel && api_server < Some(version) {
            self.violate(Check::Skew, format!("{role} is newer than the API server"));
        }
        let fresh = || Process {
            version,
            is_ready: false,
        };
        let process = self
            .control_plane
            .processes
            .entry(role)
            .or_insert_with(fresh);
        if process.version == version {
            process.is_ready |= self.random.one_in(2);
            return if process.is_ready {
                ComponentState::Running
            } else {
                ComponentState::Starting
            };
        }
        let earlier = std::mem::replace(process, fresh()).version;
        self.count("effect: component upgraded");
        if !self.ledger.foresees_restart {
            self.violate(
                Check::AsPlanned,
                format!("no plan said that {role} would restart"),
            );
        } else if version.minor < earlier.minor {
            self.violate(Check::Skew, format!("{role} has gone back to {version}"));
        }
        ComponentState::Starting
    }

    pub fn remove_control_plane(&mut self) {
        if self.cluster().is_some_and(|it| !is_deleting(&*it)) {
            self.violate(
                Check::NothingLost,
                "the data of a cluster that stays was removed".to_owned(),
            );
        }
        self.control_plane = ControlPlane::default();
    }

    /// Certificates may be renewed, but never what signs them or encrypts Secrets.
    pub fn check_keys(&mut self, keys: &Arc<Secret>) {
        let first = self
            .control_plane
            .first_keys
            .get_or_insert_with(|| keys.clone())
            .clone();
        let is_lasting = |name: &str| {
            ["-ca.", "service-account", "encryption"]
                .iter()
                .any(|it| name.contains(it))
        };
        let lasting = |secret: &Secret| {
            Vec::from_iter(
                secret
                    .data
                    .clone()
                    .into_iter()
                    .flatten()
                    .filter(|it| is_lasting(&it.0)),
            )
        };
        if lasting(&first).is_empty() || lasting(&first) != lasting(keys) {
            self.violate(Check::NothingLost, "the cluster has other keys".to_owned());
        }
    }

    pub fn cluster(&self) -> Option<Arc<HostedCluster>> {
        self.store.objects.get(CLUSTER)
    }

    pub fn is_published(&self) -> bool {
        self.cluster()
            .is_some_and(|it| it.status.iter().any(|it| it.kubeconfig.is_some()))
    }

    /// What keeps a cluster at rest from being as its user asked.
    pub fn lack_of_control_plane(&self) -> Option<String> {
        let Some(cluster) = self.cluster() else {
            return self
                .control_plane
                .has_data
                .then(|| "data outlives its cluster".to_owned());
        };
        let status = cluster.status.clone().unwrap_or_default();
        let mut processes = self.control_plane.processes.iter();
        let behind = processes
            .find(|(_, it)| !it.is_ready || it.version.to_string() != cluster.spec.release.image);
        match behind {
            Some((role, _)) => Some(format!("{role} is not what the cluster asks for")),
            None => (!conditions::is_true(&status.conditions, "Available"))
                .then(|| format!("the cluster is not Available: {:?}", status.conditions)),
        }
    }
}
