//! Checks a platform's options, and builds its machine template from them.

use hostel_api::capi::ObjectRef;
use hostel_api::hosted_cluster::HostedCluster;
use hostel_api::names;
use hostel_api::node_pool::{NodePool, PlatformType};
use hostel_reconcile::Writes;
use kube::{Resource, ResourceExt};
use serde_json::Value;

use super::{Scope, aws::Aws, local::Local};
use crate::checks::Finding;
use crate::condition::VALID_PLATFORM_CONFIG;
use crate::config::Config;
use crate::owned::Owned;

pub(crate) trait Platform {
    /// What is right and wrong with the platform's options.
    fn findings(&self) -> Vec<Finding>;

    /// What the pool asks for and this platform does not do.
    fn unsupported(&self, config: Option<&Config>) -> Vec<String>;

    /// The template that the pool asks for, or `None` if users bring the machines.
    fn template(&self) -> Option<ObjectRef>;

    fn write_template(&self, scope: Scope, writes: &mut Writes);

    /// Whether an autoscaler can tell what a node offers when there is none and the instance
    /// type is not a known one.
    fn describes_nodes(&self, _: &Owned) -> bool {
        true
    }

    /// Whether machines may be taken away at any time.
    fn is_interruptible(&self) -> bool {
        false
    }
}

pub(crate) fn of<'a>(cluster: &'a HostedCluster, pool: &'a NodePool) -> Box<dyn Platform + 'a> {
    match pool.spec.platform.type_ {
        PlatformType::Local => Box::new(Local::new(pool)),
        PlatformType::Aws => Box::new(Aws::new(cluster, pool)),
        PlatformType::None => Box::new(UserProvided(pool)),
    }
}

/// Names a template after its `identity`: the settings that make one machine unlike another.
///
/// Absent settings are left out, so a release that knows a new one renames nothing. A change to
/// this encoding would replace every machine.
pub(super) fn template_ref<K>(pool: &NodePool, identity: &[(&str, Value)]) -> ObjectRef
where
    K: Resource<DynamicType = ()>,
{
    let given = identity.iter().filter(|(_, value)| !value.is_null());
    let lines: String = given
        .map(|(name, value)| format!("{name}={value}\n"))
        .collect();
    let hash = names::digest(format!("hostel template 1\n{lines}").as_bytes(), 8);
    ObjectRef {
        api_group: K::group(&()).into_owned(),
        kind: K::kind(&()).into_owned(),
        name: format!("{}-{hash}", pool.name_any()),
    }
}

/// Platform None: the pool offers user data, and its user starts the machines.
struct UserProvided<'a>(&'a NodePool);

impl Platform for UserProvided<'_> {
    fn findings(&self) -> Vec<Finding> {
        vec![Finding::fine(VALID_PLATFORM_CONFIG, "")]
    }

    fn unsupported(&self, _: Option<&Config>) -> Vec<String> {
        let spec = &self.0.spec;
        [
            ("spec.autoScaling", spec.auto_scaling.is_some()),
            ("spec.management.autoRepair", spec.management.auto_repair),
        ]
        .into_iter()
        .filter(|(_, set)| *set)
        .map(|(field, _)| format!("{field} (hostel cannot make machines on platform None)"))
        .collect()
    }

    fn template(&self) -> Option<ObjectRef> {
        None
    }

    fn write_template(&self, _: Scope, _: &mut Writes) {}
}
