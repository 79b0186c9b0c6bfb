//! Converts Ignition 2.x, in which many MachineConfigs are still written, to 3.x.

use serde_json::{Value, json};

use crate::error::{Error, Result};

pub(super) const VERSIONS: [&str; 5] = ["2.0.0", "2.1.0", "2.2.0", "2.3.0", "2.4.0"];

fn items<'a>(
    config: &'a mut Value,
    pointer: &str,
) -> impl Iterator<Item = &'a mut serde_json::Map<String, Value>> + use<'a> {
    let list = config.pointer_mut(pointer).and_then(Value::as_array_mut);
    list.into_iter().flatten().filter_map(Value::as_object_mut)
}

/// What has no counterpart stays, and is then reported or refused like any field that 3.x lacks.
pub(super) fn convert(config: &mut Value, path: &str) -> Result<()> {
    for list in ["files", "directories", "links"] {
        for (index, node) in items(config, &format!("/storage/{list}")).enumerate() {
            if node.remove("filesystem").is_some_and(|name| name != "root") {
                let problem =
                    "must be root; for other file systems, write the document for Ignition 3";
                return Err(Error::at(
                    format!("{path}.storage.{list}[{index}].filesystem"),
                    problem,
                ));
            }
            if node.remove("append") == Some(json!(true)) {
                let contents = node.remove("contents");
                node.insert("append".to_owned(), json!(contents.as_slice()));
            }
        }
    }
    for unit in items(config, "/systemd/units") {
        if unit.remove("enable") == Some(json!(true)) {
            unit.entry("enabled").or_insert(json!(true));
        }
    }
    Ok(())
}
