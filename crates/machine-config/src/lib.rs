//! From a pool's configuration documents to the Ignition payload of its nodes. No I/O.
//!
//! [`merge`] turns documents and cluster settings into a [`NodeConfig`], whose encoding decides
//! whether nodes roll. [`render`] adds what may change without a rollout and gives a [`Payload`],
//! which a machine finds through its [`UserData`].

mod config;
mod diff;
mod document;
mod error;
mod fields;
mod ignition;
mod inventory;
mod invitation;
mod kernel;
mod kubelet;
mod limits;
mod merge;
mod mirrors;
mod paths;
mod payload;
mod proxy;
mod software;
mod system;
mod units;
mod user_data;

pub use config::NodeConfig;
pub use diff::Change;
pub use document::{Kind, Source};
pub use error::Error;
pub use fields::check_metadata;
pub use inventory::{INVENTORY_PATH, Inventory, UnitState};
pub use invitation::{Invitation, InvitationError};
pub use limits::MAX_PAYLOAD_BYTES;
pub use merge::{ClusterSettings, Merged, merge};
pub use mirrors::Mirror;
pub use paths::{MIRRORS_DIR, PULL_SECRET_PATH};
pub use payload::{ClusterFacts, Payload, render};
pub use proxy::Proxy;
pub use software::{
    AGENT_SERVICE, Download, PROGRAMS_PATH, PROGRAMS_URL_PATH, Software, agent_unit,
};
pub use system::{Account, Contents, Entry, EntryKind, User};
pub use user_data::UserData;
