//! Disks, file systems, groups and the kernel type, in pools for which the first release only
//! reported them. Acting on them would roll such a pool unasked, and may wipe a disk, so they wait
//! until it leaves the revision that it was found with. The condition that says so is the record.

use hostel_api::conditions;

use super::choice::Choice;
use crate::{condition::UNSUPPORTED_FIELDS, revision::PackedRevision};

/// How the first release began the condition's message. Later ones begin it otherwise.
const FIRST_RELEASE: &str = "these have no effect: ";
/// The last marks a message that was cut short, and may have named any of them.
const FIELDS: [&str; 7] = [
    "spec.kernelType",
    "storage.disks",
    "storage.filesystems",
    "storage.raid",
    "passwd.groups",
    "passwd.users[",
    "...",
];

impl<'a> Choice<'a> {
    fn running_revision(&self) -> Option<String> {
        let running = self.running()?;
        let id = running.blueprint.map(|it| it.revision);
        id.or(running.revision.map(|it| it.id))
    }

    /// The running revision, if the configuration comes to it without these fields.
    fn without_them(&self) -> Option<&'a PackedRevision> {
        let earlier = self.inputs.config.as_ref().ok()?.earlier.as_ref()?;
        (self.running_revision()? == earlier.id).then_some(earlier)
    }

    /// What the condition says while they wait. A configuration that is briefly broken does not end that.
    pub fn deferral(&self) -> Option<String> {
        let system = self.scope.pool.node_system();
        let status = self.scope.pool.status.as_ref();
        let said = status.and_then(|it| conditions::find(&it.conditions, UNSUPPORTED_FIELDS));
        let said = said.map(|it| it.message.as_str());
        if said == Some("") || !(system.runs_ignition || system.chooses_kernel) {
            return None;
        }
        let notice = format!(
            "disks, file systems, groups and kernelType, until the pool leaves revision {} (the annotation hostel.dev/refresh starts that rollout)",
            self.running_revision()?
        );
        let waits = match said {
            Some(said) if said.starts_with(FIRST_RELEASE) => {
                FIELDS.iter().any(|it| said.contains(it))
            }
            Some(said) => said.contains(&notice),
            // The status was lost, as in a restore.
            None => self.without_them().is_some(),
        };
        waits.then_some(notice)
    }

    /// The revision to keep in place of the configuration's.
    pub fn deferred(&self) -> Option<&'a PackedRevision> {
        self.without_them().filter(|_| self.deferral().is_some())
    }
}
