//! Only a component can tell whether it takes the user's settings. So a second copy gets them
//! first, and the running one is left alone until that copy has started.

use hostel_reconcile::Write;

use super::{Desired, Observed, Stop, keys};
use crate::{Component, Keys, Role, RuntimeError, Settings, Verdict, components};

/// The entry of the keys with a digest of the settings that `role` last took.
fn entry(role: Role) -> String {
    format!("accepted-{role}")
}

pub(super) fn accept(keys: &mut Keys, settings: &Settings, role: Role) {
    let digest = settings.options.digest(role, settings.version);
    keys.entries
        .extend(digest.map(|digest| (entry(role), digest)));
}

impl Desired {
    pub(super) fn needs_trial(&self, role: Role) -> bool {
        let digest = self.settings.options.digest(role, self.settings.version);
        digest.is_some_and(|digest| digest != self.keys.text(&entry(role)))
            && self.components.iter().any(|it| it.role == role)
    }

    pub fn trial(&self, role: Role) -> Option<Component> {
        let all = components(&self.settings, &self.site.for_trial(role), &self.keys);
        let component = all.into_iter().find(|it| it.role == role)?;
        Some(Component {
            membership: None,
            ..component
        })
    }

    /// The write after which `role` is given its settings.
    pub fn judge_trial(
        &self,
        observed: &Observed,
        role: Role,
        verdict: Verdict,
    ) -> Result<Write, Stop> {
        let sources = self.settings.options.sources(role);
        match verdict {
            Verdict::Pending => {
                Err(RuntimeError::Waiting(format!("{role} is trying {sources}")).into())
            }
            Verdict::Refused(why) => Err(Stop::Invalid(format!(
                "{sources}: {role} refuses this, and runs on as it was: {why}"
            ))),
            Verdict::Accepted => {
                let mut keys = self.keys.clone();
                accept(&mut keys, &self.settings, role);
                Ok(keys::store(observed, &keys))
            }
        }
    }
}
