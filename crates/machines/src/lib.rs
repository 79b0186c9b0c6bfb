//! Built-in controllers for Cluster API's MachineDeployment, MachineSet, Machine and
//! MachineHealthCheck, and the approver of kubelets' certificate requests.
//!
//! Each controller hands cached objects to a pure planner and writes what differs. Hosts come from
//! a [`Provider`]. Where Cluster API itself is installed, hostel is its provider instead.

mod cluster;
mod csr;
mod deployment;
#[cfg(test)]
mod fixtures;
#[doc(hidden)]
pub mod fuzzing;
mod health;
mod host;
mod machine;
mod objects;
mod provider;
#[cfg(test)]
mod released;
mod set;
#[doc(hidden)]
pub mod simulation;
mod summary;
mod unsupported;
mod world;

use hostel_reconcile::{Connection, Guests};
pub use provider::{
    Instance, InstanceState, MachineId, MachineRequest, Provider, ProviderError, Providers, Removal,
};

/// Runs all of the controllers until dropped.
pub async fn run(management: Connection, guests: Guests, providers: Providers) {
    let world = world::World::synced(management, guests).await;
    let hosts = host::Hosts::new(&world, providers, host::Driver::BuiltIn);
    let obstacles = csr::Obstacles::new(Some(hosts.reported.clone()));
    tokio::join!(
        deployment::run(&world),
        set::run(&world),
        machine::run(&world, &hosts, &obstacles),
        hosts.run(),
        health::run(&world),
        csr::run(&world, &obstacles),
    );
}

/// Runs only what Cluster API leaves to its providers, until dropped: Clusters with their control
/// planes and kubeconfigs, hosts, and node certificates.
pub async fn serve_cluster_api(management: Connection, guests: Guests, providers: Providers) {
    let world = world::World::synced(management, guests).await;
    let hosts = host::Hosts::new(&world, providers, host::Driver::ClusterApi);
    let obstacles = csr::Obstacles::new(None);
    tokio::join!(
        cluster::run(&world),
        hosts.run(),
        csr::run(&world, &obstacles)
    );
}
