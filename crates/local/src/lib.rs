//! Control planes and nodes on this machine.
pub mod add_ons;
mod etcd_data;
#[doc(hidden)]
pub mod fuzzing;
pub mod home;
mod image_archive;
mod images;
pub mod network;
mod node_error;
mod provider;
#[cfg(test)]
mod released;
pub mod sandbox;
mod shared_port;
pub mod simulated;
pub mod supervisor;
mod trial;

pub use images::{forget_images, load_image, load_own_image};
pub use node_error::NodeError;
pub use provider::{LocalProvider, hosts};
pub mod management;
pub mod runtime;
