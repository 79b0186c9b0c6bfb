//! Names the fields of Cluster API that these controllers store but do not act on.

use hostel_api::capi::{MachineSpec, OtherFields};
use hostel_api::conditions::Conditions;

const CONDITION: &str = "UnsupportedFields";

pub fn under(path: &str, fields: &OtherFields) -> Vec<String> {
    fields
        .keys()
        .map(|field| format!("{path}.{field}"))
        .collect()
}

pub fn in_machine(path: &str, spec: &MachineSpec) -> Vec<String> {
    [
        under(path, &spec.other),
        under(&format!("{path}.bootstrap"), &spec.bootstrap.other),
    ]
    .concat()
}

/// The condition is there only while there are such fields.
pub fn report(conditions: &mut Conditions, fields: &[Vec<String>]) {
    match fields.concat().as_slice() {
        [] => conditions.remove(CONDITION),
        fields => conditions.set(
            CONDITION,
            true,
            "Ignored",
            format!("hostel ignores {}", fields.join(", ")),
        ),
    }
}
