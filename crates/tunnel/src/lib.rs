//! The API server's way to kubelets, pods and Services: connections that the nodes dialled out.
//!
//! A [`Server`] is a component of its own, so that a new hostel restarts no API server. API
//! servers and nodes may each land on any replica, because replicas ask each other for nodes.

mod agent;
mod files;
#[doc(hidden)]
pub mod fuzzing;
mod members;
mod nodes;
mod route;
mod server;
mod setup;
#[cfg(test)]
mod tests;
mod tls;
mod wire;

pub use agent::run_agent;
pub use files::{KeyFileError, KeyFiles};
pub use members::Members;
pub use server::Server;
pub use setup::{announce, egress_configuration};
pub use tls::{Tls, TlsError};

/// The subject of the tunnel's own certificate.
pub const SERVER: &str = "system:hostel-tunnel";
/// The host that agents and other replicas expect in that certificate, whatever address they dial.
pub const SERVER_NAME: &str = "tunnel.hostel.invalid";
/// The subject of the certificate that the API server shows to the tunnel.
pub const CLIENT: &str = "system:hostel-tunnel-client";
