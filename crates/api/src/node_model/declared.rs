//! What only the user can tell about a node's hardware.

use std::collections::BTreeMap;

use kube::ResourceExt;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::resources::is_device;
use crate::{name_syntax::is_qualified_name, node_pool::NodePool, schema::rules};

/// Annotation on a pool, such as `example.com/fuse=2,example.com/nic=1`.
const DEVICES: &str = "hostel.dev/devices";
const NUMA_NODES: &str = "hostel.dev/numa-nodes";
const MAX_NUMA_NODES: i32 = 64;

/// What a node has beyond the CPUs, memory and GPUs of its instance type.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Declared {
    /// The number of NUMA zones, which share the hardware evenly.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(transform = rules().between(1, MAX_NUMA_NODES.into()))]
    pub numa_nodes: Option<i32>,
    /// The extended resources that its device plug-ins will offer, such as example.com/fuse.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    #[schemars(transform = rules().set("maxProperties", 32))]
    pub devices: BTreeMap<String, i64>,
}

impl Declared {
    /// Without the annotations that cannot be read.
    pub fn on(pool: &NodePool) -> Self {
        Self::read(pool).0
    }

    /// Also returns what is wrong with each of those.
    pub fn read(pool: &NodePool) -> (Self, Vec<String>) {
        let text = |key| pool.annotations().get(key).map(|text| text.trim());
        let zones = text(NUMA_NODES).map(|text| {
            text.parse()
                .ok()
                .filter(|it| (1..=MAX_NUMA_NODES).contains(it))
        });
        let device = |entry: &str| {
            let (name, count) = entry.split_once('=')?;
            Some((name.trim().to_owned(), count.trim().parse().ok()?))
        };
        let entries = text(DEVICES).unwrap_or_default().split([',', '\n']);
        let devices: Option<_> = entries
            .filter(|it| !it.trim().is_empty())
            .map(device)
            .collect();
        let declared = devices
            .map(|devices| Self {
                numa_nodes: None,
                devices,
            })
            .filter(Self::is_valid);
        let problems = [
            (zones == Some(None)).then(|| format!("annotation {NUMA_NODES} (write a number from 1 to {MAX_NUMA_NODES})")),
            declared.is_none().then(|| format!("annotation {DEVICES} (write extended resources and their counts, such as example.com/fuse=2,example.com/nic=1)")),
        ];
        (
            Self {
                numa_nodes: zones.flatten(),
                ..declared.unwrap_or_default()
            },
            problems.into_iter().flatten().collect(),
        )
    }

    pub fn is_valid(&self) -> bool {
        (self.devices.iter())
            .all(|(name, count)| is_device(name) && is_qualified_name(name) && *count >= 0)
    }

    /// This, with what `other` says in place of what both do.
    pub fn overridden_by(mut self, other: &Self) -> Self {
        self.numa_nodes = other.numa_nodes.or(self.numa_nodes);
        self.devices.extend(other.devices.clone());
        self
    }

    pub fn annotations(&self) -> impl Iterator<Item = (String, String)> + use<> {
        let devices = Vec::from_iter(
            self.devices
                .iter()
                .map(|(name, count)| format!("{name}={count}")),
        );
        let devices = (!devices.is_empty()).then(|| (DEVICES.to_owned(), devices.join(",")));
        let zones = self
            .numa_nodes
            .map(|count| (NUMA_NODES.to_owned(), count.to_string()));
        devices.into_iter().chain(zones)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(annotations: &[(&str, &str)]) -> (Declared, Vec<String>) {
        let mut pool = NodePool::default();
        (pool.annotations_mut()).extend(
            annotations
                .iter()
                .map(|it| (it.0.to_owned(), it.1.to_owned())),
        );
        Declared::read(&pool)
    }

    #[test]
    fn annotations_are_read_as_people_type_them_and_a_mistake_costs_only_its_own() {
        let clean = [(DEVICES, "a.io/x=1,a.io/y=2"), (NUMA_NODES, "2")];
        let (both, problems) =
            read(&[(DEVICES, " a.io/y = 2,\r\na.io/x=1,\n"), (NUMA_NODES, " 2")]);
        assert_eq!(problems, [""; 0]);
        assert!(
            both.annotations()
                .eq(clean.map(|it| (it.0.to_owned(), it.1.to_owned())))
        );
        for wrong in [
            (DEVICES, "cpu=9"),
            (DEVICES, "a.io/x"),
            (DEVICES, "a.io/x=-1"),
            (NUMA_NODES, "0"),
            (NUMA_NODES, "two"),
        ] {
            let (rest, problems) = read(&[clean[0], clean[1], wrong]);
            assert!(
                problems[0].contains(wrong.0) && rest.annotations().count() == 1,
                "{wrong:?}"
            );
        }
    }
}
