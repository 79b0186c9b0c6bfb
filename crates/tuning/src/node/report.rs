//! What became of each setting, and the Profile status that says so.

use hostel_api::conditions::{AS_EXPECTED, Conditions};
use hostel_api::tuned::{Profile, ProfileStatus, SettingReport, SettingState};
use jiff::Timestamp;

use crate::text::{printable, some_of};

pub(crate) const APPLIED: &str = "Applied";
pub(crate) const DEGRADED: &str = "Degraded";
/// The limits of the Profile's schema.
const MAX_REPORTS: usize = 1024;
const MAX_TEXT: usize = 512;

/// A state, and the reason if one is worth giving.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct SettingOutcome(pub SettingState, pub Option<String>);

impl SettingOutcome {
    pub const APPLIED: Self = Self(SettingState::Applied, None);

    pub fn applied(remark: impl ToString) -> Self {
        Self(SettingState::Applied, Some(remark.to_string()))
    }

    pub fn awaiting_reboot(reason: impl ToString) -> Self {
        Self(SettingState::AwaitingReboot, Some(reason.to_string()))
    }

    pub fn refused(reason: impl ToString) -> Self {
        Self(SettingState::Refused, Some(reason.to_string()))
    }
}

#[derive(Clone, Debug, Default)]
pub(super) struct Tuned {
    /// Each with whether the user asked for it, and not hostel's defaults.
    pub reports: Vec<(SettingReport, bool)>,
    pub kernel_line: Option<String>,
}

impl Tuned {
    pub fn report(
        &mut self,
        plugin: &str,
        name: &str,
        value: &str,
        SettingOutcome(state, reason): SettingOutcome,
        is_users: bool,
    ) {
        let [plugin, name, value] = [plugin, name, value].map(|text| printable(text, MAX_TEXT));
        let reason = reason.map(|reason| printable(&reason, MAX_TEXT));
        self.reports.push((
            SettingReport {
                plugin,
                name,
                value,
                state,
                reason,
            },
            is_users,
        ));
    }

    fn count(&self, state: SettingState) -> usize {
        self.reports
            .iter()
            .filter(|(report, _)| report.state == state)
            .count()
    }
}

/// The error says why the profile could not be loaded. The settings then stay as they were.
pub(super) type Outcome = Result<Tuned, String>;

pub(super) fn summary(outcome: &Outcome) -> String {
    match outcome {
        Ok(tuned) => {
            let [applied, waiting, refused] = [
                SettingState::Applied,
                SettingState::AwaitingReboot,
                SettingState::Refused,
            ]
            .map(|state| tuned.count(state));
            format!("{applied} applied, {waiting} awaiting reboot, {refused} refused")
        }
        Err(why) => why.clone(),
    }
}

pub(super) fn status(profile: &Profile, outcome: &Outcome, now: Timestamp) -> ProfileStatus {
    let mut status = profile.status.clone().unwrap_or_default();
    let mut conditions = Conditions::new(&status.conditions, profile.metadata.generation, now);
    match outcome {
        Ok(tuned) => {
            conditions.set(APPLIED, true, AS_EXPECTED, summary(outcome));
            let refused = tuned
                .reports
                .iter()
                .filter(|(report, is_users)| *is_users && report.state == SettingState::Refused);
            let refused = refused.map(|(it, _)| {
                format!(
                    "{} {} was refused: {}",
                    it.plugin,
                    it.name,
                    it.reason.as_deref().unwrap_or_default()
                )
            });
            match refused.collect::<Vec<_>>().as_slice() {
                [] if tuned.count(SettingState::Refused) == 0 => {
                    conditions.set(DEGRADED, false, AS_EXPECTED, "")
                }
                [] => conditions.set(
                    DEGRADED,
                    false,
                    "TunedWarning",
                    "Some default settings do not apply here; see status.settings",
                ),
                refused => conditions.set(DEGRADED, true, "TunedError", some_of(refused, "; ")),
            }
            status
                .tuned_profile
                .clone_from(&profile.spec.config.tuned_profile);
            status.settings = tuned
                .reports
                .iter()
                .map(|(report, _)| report.clone())
                .collect();
            if status.settings.len() > MAX_REPORTS {
                status
                    .settings
                    .sort_by_key(|report| report.state == SettingState::Applied);
                status.settings.truncate(MAX_REPORTS);
            }
        }
        Err(why) => {
            conditions.set(APPLIED, false, "Failed", why);
            conditions.set(DEGRADED, true, "TunedError", why);
        }
    }
    ProfileStatus {
        observed_generation: profile.metadata.generation,
        conditions: conditions.into_vec(),
        ..status
    }
}
