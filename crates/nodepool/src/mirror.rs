//! Copies of a pool's ConfigMaps in the control plane namespace, where tuning controllers look.

use std::collections::BTreeSet;
use std::sync::Arc;

use hostel_api::{keys, names};
use hostel_reconcile::{Write, Writes, named};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::ResourceExt;

use crate::owner::{PoolRef, label, set_label};

const MIRRORED_LABEL: &str = "hypershift.openshift.io/mirrored-config";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    Kubelet,
    ContainerRuntime,
    Tuned,
    PerformanceProfile,
}

impl Role {
    pub const CONFIG: [Self; 2] = [Self::Kubelet, Self::ContainerRuntime];
    pub const TUNING: [Self; 2] = [Self::Tuned, Self::PerformanceProfile];

    fn label(self) -> &'static str {
        match self {
            Self::Kubelet => keys::KUBELET_CONFIG,
            Self::ContainerRuntime => "hypershift.openshift.io/containerruntimeconfig-config",
            Self::Tuned => keys::TUNED_CONFIG,
            Self::PerformanceProfile => keys::PERFORMANCE_CONFIG,
        }
    }

    pub fn key(self) -> &'static str {
        if Self::TUNING.contains(&self) {
            "tuning"
        } else {
            "config"
        }
    }

    /// Whether `map` is a copy in this role. Generated ConfigMaps may carry the same label.
    pub fn marks(self, map: &ConfigMap) -> bool {
        let has = |key| label(&map.metadata, key) == Some("true");
        has(self.label()) && (Self::TUNING.contains(&self) || has(MIRRORED_LABEL))
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct ConfigCopy {
    pub role: Role,
    /// Upstream's name for it.
    pub name: String,
    /// For when that is taken: `a-b` of pool `c` and `a` of pool `b-c` share theirs.
    spare_name: String,
    pub text: String,
}

impl ConfigCopy {
    pub fn new(role: Role, source: &str, pool: &str, text: String) -> Self {
        let name = match role {
            Role::Tuned => format!("tuned-{pool}"),
            _ => names::shorten(source, pool, 63),
        };
        let unique = names::digest(format!("{}/{source}/{pool}", role.label()).as_bytes(), 8);
        Self {
            role,
            spare_name: format!("{name}-{unique}"),
            name,
            text,
        }
    }
}

/// A pool's place in its control plane namespace.
pub(crate) struct Mirror<'a> {
    pub pool: &'a PoolRef,
    pub namespace: &'a str,
    /// The ConfigMaps that carry the pool's label.
    pub live: &'a [Arc<ConfigMap>],
    /// Names in use in the namespace, by this pool or another. Grows with each new copy.
    pub taken: BTreeSet<String>,
}

impl Mirror<'_> {
    /// Makes the copies in `roles` be exactly `wanted`.
    pub fn reflect(&mut self, roles: [Role; 2], wanted: &[ConfigCopy], writes: &mut Writes) {
        let mut kept = Vec::new();
        for copy in wanted {
            let ours = |name: &str| named(self.live, name).filter(|map| copy.role.marks(map));
            let live = ours(&copy.spare_name).or_else(|| ours(&copy.name));
            let name = match live {
                Some(live) => live.name_any(),
                None if self.taken.insert(copy.name.clone()) => copy.name.clone(),
                None => copy.spare_name.clone(),
            };
            let new = || self.pool.child(self.namespace, &name);
            writes.push(
                Write::ensure(live, new, |map| {
                    set_label(&mut map.metadata, keys::NODE_POOL, &self.pool.name);
                    set_label(&mut map.metadata, copy.role.label(), "true");
                    if Role::CONFIG.contains(&copy.role) {
                        set_label(&mut map.metadata, MIRRORED_LABEL, "true");
                    }
                    map.data = Some([(copy.role.key().to_owned(), copy.text.clone())].into());
                })
                .map(Write::unconditional),
            );
            kept.push(name);
        }
        writes.delete(self.live.iter().filter(|map| {
            roles.iter().any(|role| role.marks(map)) && !kept.contains(&map.name_any())
        }));
    }
}
