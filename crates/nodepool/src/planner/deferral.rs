//! Disks, file systems, groups and the kernel type, in pools for which the first release only
//! reported them. Acting on them may wipe a disk, so they wait for `hostel.dev/refresh`. No other
//! edit ends the wait, since whoever makes it need not know of them.

use hostel_api::conditions;

use super::choice::Choice;
use crate::{condition::UNSUPPORTED_FIELDS, owner::annotation, revision::PackedRevision};

/// Annotation on a pool whose fields wait.
pub(super) const DEFERRED: &str = "hostel.dev/disks-deferred";
/// What the condition says meanwhile. It is the record too, in case the annotation is lost.
pub(super) const NOTICE: &str = "disks, file systems, groups and kernelType, until the pool gets the annotation hostel.dev/refresh";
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

    /// The configuration's revision without these fields, if it has any.
    fn without_them(&self) -> Option<&'a PackedRevision> {
        self.inputs.config.as_ref().ok()?.earlier.as_ref()
    }

    /// Whether they wait. A configuration that is briefly broken does not end that.
    pub fn defers(&self) -> bool {
        let pool = self.scope.pool;
        let has_none = self.inputs.revision().is_some() && self.without_them().is_none();
        if has_none || pool.refresh().is_some() {
            return false;
        }
        let status = pool.status.as_ref();
        let said = status.and_then(|it| conditions::find(&it.conditions, UNSUPPORTED_FIELDS));
        annotation(&pool.metadata, DEFERRED).is_some()
            || match said.map(|it| it.message.as_str()) {
                Some(said) if said.starts_with(FIRST_RELEASE) => {
                    FIELDS.iter().any(|it| said.contains(it))
                }
                Some(said) => said.contains(NOTICE),
                // The status was lost, as in a restore.
                None => (self.without_them())
                    .is_some_and(|it| self.running_revision().as_ref() == Some(&it.id)),
            }
    }

    /// The revision to take in place of the configuration's.
    pub fn deferred(&self) -> Option<&'a PackedRevision> {
        self.without_them().filter(|_| self.defers())
    }
}
