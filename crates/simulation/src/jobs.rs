//! Who acts, and which changes give them something to do.

use crate::fixtures::CLUSTER;
use hostel_api::capi::MachineSet;
use hostel_machines::simulation::{built_in_task, controller_name};

use crate::kinds::{Object, pool_of};
use crate::view::News;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Role {
    Cluster,
    Pool,
    InPlace,
    Deployment,
    Set,
    Machine,
    Host,
    Health,
    Scaler,
    Autoscaler,
    /// A node's kubelet and agent.
    Node,
    Scheduler,
    /// The garbage collector, and the sweep of hosts.
    Collector,
}

/// The others read the store itself, and are in no operator's process.
pub const CONTROLLERS: [Role; 10] = {
    use Role::*;
    [
        Cluster, Pool, InPlace, Deployment, Set, Machine, Host, Health, Scaler, Autoscaler,
    ]
};

/// A role and the name of the object that it looks at.
pub type Job = (Role, String);

impl Role {
    /// Of three processes, each runs one of `--controllers nodepool`, `machines` and `scaler`.
    pub fn process(self, processes: usize) -> usize {
        match self {
            _ if processes == 1 => 0,
            Self::Cluster | Self::Pool | Self::InPlace => 0,
            Self::Scaler | Self::Autoscaler => 1,
            _ => 2,
        }
    }
}

/// The controllers' jobs that a change concerns.
pub fn concerned((old, new): &News) -> Vec<(Role, &str)> {
    use Role::*;
    let (name, pool) = (
        new.object.name(),
        pool_of(new.object.meta()).unwrap_or_default(),
    );
    let mut jobs = match &new.object {
        Object::HostedCluster(_) | Object::Namespace(_) => vec![(Cluster, CLUSTER)],
        Object::NodePool(_) => vec![(Pool, name), (Scaler, "")],
        Object::ConfigMap(_) | Object::LocalMachineTemplate(_) => vec![(Pool, pool)],
        Object::Secret(_) => vec![(Cluster, CLUSTER), (Pool, pool), (InPlace, pool)],
        Object::LocalMachine(_) | Object::Pod(_) => vec![],
        Object::MachineDeployment(_) => vec![(Pool, pool), (Deployment, name), (Health, pool)],
        Object::MachineSet(_) => vec![
            (Pool, pool),
            (InPlace, pool),
            (Deployment, pool),
            (Set, name),
        ],
        Object::MachineHealthCheck(_) => vec![(Pool, pool), (Health, name)],
        Object::Node(_) => vec![
            (Machine, name),
            (InPlace, pool),
            (Health, pool),
            (Scaler, ""),
        ],
        Object::AppWrapper(_) => vec![(Scaler, "")],
        Object::Machine(machine) => {
            let mut jobs = vec![
                (Pool, pool),
                (InPlace, pool),
                (Deployment, pool),
                (Health, pool),
            ];
            jobs.push((Machine, name));
            jobs.extend(controller_name::<MachineSet>(&**machine).map(|set| (Set, set)));
            match old {
                Some(Object::Machine(old)) if !new.gone => {
                    jobs.extend(
                        (built_in_task(old) != built_in_task(machine)).then_some((Host, name)),
                    );
                }
                _ => jobs.extend([(Host, name), (Scaler, "")]),
            }
            jobs
        }
    };
    jobs.push((Autoscaler, ""));
    jobs
}
