//! Decides which Machines a MachineSet takes back from an earlier set of its name.

use std::sync::Arc;

use hostel_api::capi::{Machine, MachineSet, SET_NAME_LABEL};

use crate::objects::{adoptions, is_paused};

/// Each Machine as it is and as it should be; `machines` are all of the namespace. While there are
/// any, the set must not be planned, or it would make a second Machine for each.
pub fn plan<'a>(set: &MachineSet, machines: &'a [Arc<Machine>]) -> Vec<(&'a Machine, Machine)> {
    if is_paused(set) {
        return Vec::new();
    }
    adoptions(set, SET_NAME_LABEL, machines)
}
