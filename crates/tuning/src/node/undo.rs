//! What the machine had before it was tuned. It is on disk before anything is changed, so that
//! an agent that restarts can still put it back.

use std::io;

use hostel_api::node_spec::V1;
use indexmap::IndexMap;
use serde::{Deserialize, Serialize};

use super::system::{Kernel, System};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Undo {
    version: V1,
    /// Path and first value of each kernel file that was changed, oldest first.
    #[serde(with = "indexmap::map::serde_seq")]
    pub originals: IndexMap<String, String>,
}

impl Undo {
    fn path(system: &dyn System) -> &'static str {
        // A real reboot resets the settings, and empties /run. A network namespace may outlive one.
        if system.kernel() == Kernel::Shared {
            "/var/lib/hostel/tuning.json"
        } else {
            "/run/hostel/tuning.json"
        }
    }

    pub fn load(system: &dyn System) -> io::Result<Self> {
        let path = Self::path(system);
        match system.read(path) {
            Ok(text) => serde_json::from_str(&text)
                .map_err(|error| io::Error::other(format!("{path}: {error}"))),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Self::default()),
            Err(error) => Err(error),
        }
    }

    pub fn save(&self, system: &dyn System) -> io::Result<()> {
        system.store(Self::path(system), Some(&serde_json::to_string(self)?))
    }
}

#[cfg(test)]
mod released {
    use hostel_testkit::released::{opens_whole_until_later, text};

    use super::*;

    #[test]
    fn the_undo_file_opens_whole() {
        let undo: Undo = opens_whole_until_later(&text("node/var/lib/hostel/tuning.json"));
        assert!(undo.originals.contains_key("/proc/sys/net/core/somaxconn"));
    }
}
