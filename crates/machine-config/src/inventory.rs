//! What a payload has put on a machine. It stays there, so that the next payload can take back what
//! it lacks, even where Ignition applied the first and the agent never saw it.

use std::collections::{BTreeMap, BTreeSet};

use hostel_api::{names::digest, node_spec::V1};
use serde::{Deserialize, Serialize};

use crate::{
    AGENT_SERVICE,
    fields::canonical_json,
    system::{Entry, System, User},
};

pub const INVENTORY_PATH: &str = "/etc/hostel/inventory.json";

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Inventory {
    pub version: V1,
    /// Files and links, hostel's own aside.
    pub paths: BTreeSet<String>,
    pub users: BTreeMap<String, User>,
    /// The agent's own is left out.
    pub units: BTreeMap<String, UnitState>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct UnitState {
    /// False for a masked unit too. `None` leaves it as the machine has it.
    pub enabled: Option<bool>,
    pub masked: bool,
    /// Otherwise the unit is the machine's, and the payload only adjusts it.
    pub has_contents: bool,
    /// Of its contents and drop-ins.
    digest: String,
}

impl Inventory {
    pub(crate) fn of(system: &System, entries: &BTreeMap<String, Entry>) -> Self {
        let is_users = |(path, entry): &(&String, &Entry)| {
            !entry.is_directory() && !path.starts_with("/etc/hostel/")
        };
        let units = system
            .units
            .iter()
            .filter(|(name, _)| *name != AGENT_SERVICE);
        let units = units.map(|(name, unit)| {
            let masked = unit.mask == Some(true);
            let state = UnitState {
                enabled: if masked { Some(false) } else { unit.enabled },
                masked,
                has_contents: unit.contents.is_some(),
                digest: digest(&canonical_json(&(&unit.contents, &unit.dropins)), 16),
            };
            (name.clone(), state)
        });
        Self {
            version: V1,
            paths: entries
                .iter()
                .filter(is_users)
                .map(|(path, _)| path.clone())
                .collect(),
            users: system.users.clone(),
            units: units.collect(),
        }
    }
}
