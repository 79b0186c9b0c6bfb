//! The conditions that say whether a rollout is under way, and why it is not getting on.

use hostel_api::conditions::{AS_EXPECTED, Conditions};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;

use super::choice::{CURRENT_CONFIG, CURRENT_TEMPLATE, Choice};
use super::machines;
use crate::capi::handshake;
use crate::condition::*;
use crate::owner::annotation;

impl Choice<'_> {
    pub(super) fn report_rollout(
        &self,
        metadata: &ObjectMeta,
        version: Option<&str>,
        conditions: &mut Conditions,
    ) {
        if let Some(hold) = &self.hold {
            conditions.set(ROLLOUT_BLOCKED, true, hold.reason, &hold.message);
        }
        let Some(target) = &self.target else { return };
        let Some(revision) = &target.revision else {
            return;
        };
        let differs =
            |key, wanted: Option<&String>| annotation(metadata, key) != wanted.map(|it| &**it);
        let template = target.blueprint.as_ref().map(|it| &it.template.name);
        let new_template = differs(CURRENT_TEMPLATE, template) && !self.fleet.updates_in_place();
        let new_version = version != Some(&revision.kubernetes_version.to_string());
        // Undoing a change that never finished leaves nothing new, and yet nodes to bring back.
        let undoing = !new_version && !new_template && self.has_nodes_off(&revision.id);
        let new_config = differs(CURRENT_CONFIG, Some(&revision.config_id)) || undoing;

        let noted = |key| annotation(self.state.as_ref()?.metadata, key);
        let failure = noted(handshake::FAILED);
        let progress = noted(handshake::IN_PROGRESS).map(|text| format!("; {text}"));
        let progress = progress
            .or_else(|| self.left_to_user(&revision.id))
            .unwrap_or_default();
        for (kind, updating, to) in [
            (
                UPDATING_CONFIG,
                new_config,
                format!("revision {}", revision.id),
            ),
            (
                UPDATING_VERSION,
                new_version,
                format!("Kubernetes {}", revision.kubernetes_version),
            ),
            (
                UPDATING_TEMPLATE,
                new_template,
                format!("template {}", template.map_or("", |it| it)),
            ),
        ] {
            match (updating, failure) {
                (false, _) => conditions.set(kind, false, AS_EXPECTED, ""),
                (true, Some(failure)) => {
                    conditions.set(kind, false, "InplaceUpgradeFailed", failure)
                }
                (true, None) => {
                    conditions.set(kind, true, AS_EXPECTED, format!("moving to {to}{progress}"));
                }
            }
        }

        if self.hold.is_some() || self.pause.active {
            return;
        }
        if let Some(failure) = failure {
            conditions.set(ROLLOUT_BLOCKED, true, "InplaceUpgradeFailed", failure);
            return;
        }
        let replacing = (new_config || new_version || new_template)
            && !self.fleet.updates_in_place()
            && self.scope.makes_machines();
        if replacing {
            self.report_stuck_machines(conditions);
        }
    }

    /// Whether some node runs another revision than `revision`.
    pub(super) fn has_nodes_off(&self, revision: &str) -> bool {
        if self.fleet.updates_in_place() {
            return self.state.as_ref().is_some_and(|state| !state.finished);
        }
        self.booted_otherwise(revision).next().is_some()
    }

    /// What the rollout waits for, where nobody but the user can replace machines.
    fn left_to_user(&self, revision: &str) -> Option<String> {
        if self.scope.makes_machines() || self.fleet.updates_in_place() {
            return None;
        }
        let outdated = Vec::from_iter(self.booted_otherwise(revision).cloned());
        let named = machines::summary(&outdated, |_| Some(String::new()))?;
        Some(format!("; delete these and invite them again: {named}"))
    }

    fn report_stuck_machines(&self, conditions: &mut Conditions) {
        for (reason, deleting) in [("DeletionBlocked", true), ("MachineNotReady", false)] {
            let stuck = machines::summary(&self.scope.owned.machines, |machine| {
                machines::why_stuck(machine, self.now)
                    .filter(|_| machine.metadata.deletion_timestamp.is_some() == deleting)
            });
            if let Some(message) = stuck {
                conditions.set(ROLLOUT_BLOCKED, true, reason, message);
            }
        }
    }
}
