//! The HostedCluster controller.
//!
//! [`Settings`] and a runtime's [`Site`] give [`Keys`], and with them the [`components`] that a
//! [`Runtime`] runs. The local management plane is built from the same pieces.

mod add_ons;
mod advice;
mod api_server;
mod checks;
mod components;
mod controller;
mod files;
#[cfg(test)]
mod fixtures;
mod keys;
mod kubeconfig;
mod objects;
mod options;
mod pki;
mod plane;
pub mod planner;
mod pods;
pub mod reconcile;
mod release;
#[cfg(test)]
mod released;
mod restarts;
mod runtime;
mod settings;
mod sleep;
pub mod store;
pub mod waves;

pub use advice::advise;
pub use api_server::{becomes_ready, install_crds};
pub use components::components;
pub use controller::run;
pub use files::Files;
pub use keys::Keys;
pub use kubeconfig::{ADMIN_GROUP, ADMIN_USER};
pub use pki::{Credential, Identity, MIN_CERTIFICATE_LIFETIME, PkiError};
pub use plane::Plane;
pub use planner::IgnitionEndpoint;
pub use pods::{PodOptions, PodRuntime, data_in_claims};
pub use release::skew_problem;
pub use restarts::{Restart, restarts};
pub use runtime::{
    AddOnImages, Address, Component, ComponentState, Endpoint, Member, Membership, Role, Runtime,
    RuntimeError, Site, StoredData, Verdict, refusal_in,
};
pub use settings::{PodNetwork, Settings};
pub use sleep::WAKER_SOURCE;

const CONTROLLER: &str = "control-plane";
