//! Puts the operator into a cluster, or upgrades it there.

mod apply;
pub mod definitions;
pub mod ignition;
pub mod live;
mod options;
pub mod parts;
pub mod policies;
pub mod rollout;
pub mod settings;
pub mod shards;

pub use self::{
    apply::Installed,
    options::{Controller, MachineControllers, Options, namespace},
};

pub const DEFAULT_NAMESPACE: &str = "hostel";
