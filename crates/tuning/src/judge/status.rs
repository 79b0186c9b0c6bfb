//! The conditions that tuning shows on a NodePool.

use hostel_api::conditions::{self, AS_EXPECTED, Conditions};
use hostel_api::tuned::SettingState;
use hostel_api::tuning_status::{
    PERFORMANCE_PREFIX, TUNING_APPLIED, TUNING_CONSISTENT, VALID_TUNING_CONFIG,
};

use super::consensus::Consensus;
use super::{Case, Member, Record};
use crate::catalog::Catalog;
use crate::node::{APPLIED, DEGRADED};
use crate::text::{nodes, printable};

const VALIDATION_FAILED: &str = "ValidationFailed";

/// How far a node is, from best to worst.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Progress {
    Applied,
    Refused(String),
    AwaitingReboot,
    Silent,
    Failed(String),
}

impl Progress {
    fn of(member: &Member) -> Self {
        let Some(status) = &member.status else {
            return Self::Silent;
        };
        let message = |kind, value| {
            let found = conditions::find(&status.conditions, kind)
                .filter(|condition| condition.status == value);
            found.map(|condition| printable(&condition.message, 1000))
        };
        if let Some(why) = message(APPLIED, "False") {
            Self::Failed(why)
        } else if status
            .settings
            .iter()
            .any(|setting| setting.state == SettingState::AwaitingReboot)
        {
            Self::AwaitingReboot
        } else {
            message(DEGRADED, "True").map_or(Self::Applied, Self::Refused)
        }
    }
}

pub(super) fn describe(
    conditions: &mut Conditions,
    case: &Case,
    record: &Record,
    consensus: Option<&Consensus>,
) {
    match (&case.refusal, &record.good) {
        (Some(why), Some(_)) => conditions.set(
            VALID_TUNING_CONFIG,
            false,
            VALIDATION_FAILED,
            format!("{why}. The last valid tuning stays"),
        ),
        (Some(why), None) => conditions.set(VALID_TUNING_CONFIG, false, VALIDATION_FAILED, why),
        (None, good) => {
            let notes = good.as_ref().map(|good| good.accepted.notes.join("; "));
            conditions.set(
                VALID_TUNING_CONFIG,
                true,
                AS_EXPECTED,
                notes.unwrap_or_default(),
            );
        }
    }
    let worst = case.members.iter().map(Progress::of).max();
    match consensus {
        Some(consensus) => {
            conditions.set(
                TUNING_CONSISTENT,
                consensus.consistent,
                consensus.reason,
                &consensus.message,
            );
            describe_nodes(conditions, &case.members, worst.as_ref());
            if worst == Some(Progress::Applied)
                && let Some(message) = unmatched(&record.catalog(), &case.members)
            {
                conditions.set(TUNING_APPLIED, false, "NoNodeMatches", message);
            }
        }
        None => [TUNING_CONSISTENT, TUNING_APPLIED]
            .iter()
            .for_each(|kind| conditions.remove(kind)),
    }
    describe_performance(conditions, case, record, worst.as_ref());
}

/// Says so if none of the pool's own tuning is on any node. Rules about pods wait for their pods.
fn unmatched(catalog: &Catalog, members: &[Member]) -> Option<String> {
    let rule = catalog.own_rules().next()?;
    let is_tuned = |member: &Member| {
        catalog.profiles.contains_key(&member.profile)
            || catalog.own_rules().any(|it| it.profile == member.profile)
    };
    if members.iter().any(is_tuned) || !catalog.pod_labels().is_empty() {
        return None;
    }
    let remedy = match rule.matches.first() {
        Some(entry) if catalog.reachable_rules().any(|it| it == rule) => format!(
            "give the nodes label {} with spec.nodeLabels, or remove the rule's match",
            entry.label
        ),
        _ => "give its rule a priority below 40".to_owned(),
    };
    Some(format!(
        "No rule of the pool's tuning fits any of its nodes, so none has profile {}; {remedy}",
        printable(&rule.profile, 255)
    ))
}

fn describe_nodes(conditions: &mut Conditions, members: &[Member], worst: Option<&Progress>) {
    let alike = members
        .iter()
        .filter(|member| Some(&Progress::of(member)) == worst);
    let who = nodes(&alike.map(|member| member.name.as_str()).collect::<Vec<_>>());
    let (status, reason, message) = match worst {
        None => (None, "NoNodes", "The pool has no nodes".to_owned()),
        Some(Progress::Applied) => (Some(true), AS_EXPECTED, String::new()),
        Some(Progress::Silent) => (None, "WaitingForNodes", format!("Waiting for {who}")),
        Some(Progress::AwaitingReboot) => (
            Some(false),
            "AwaitingReboot",
            format!("Some settings take effect only after a reboot or replacement of {who}"),
        ),
        Some(Progress::Refused(what)) => {
            (Some(false), "SettingsRefused", format!("On {who}: {what}"))
        }
        Some(Progress::Failed(why)) => (Some(false), "Failed", format!("On {who}: {why}")),
    };
    conditions.set(TUNING_APPLIED, status, reason, message);
}

fn describe_performance(
    conditions: &mut Conditions,
    case: &Case,
    record: &Record,
    worst: Option<&Progress>,
) {
    let [available, progressing, upgradeable, degraded] =
        ["Available", "Progressing", "Upgradeable", "Degraded"]
            .map(|kind| format!("{PERFORMANCE_PREFIX}{kind}"));
    if case.inputs.performance_copy.is_none() && record.performance_name().is_none() {
        for kind in [available, progressing, upgradeable, degraded] {
            conditions.remove(&kind);
        }
        return;
    }
    let failing = |kind| {
        conditions
            .get(kind)
            .filter(|condition| condition.status == "False")
            .cloned()
    };
    let on_nodes = failing(TUNING_APPLIED).filter(|_| worst != Some(&Progress::AwaitingReboot));
    let fault = failing(VALID_TUNING_CONFIG)
        .or(failing(TUNING_CONSISTENT))
        .or(on_nodes);
    let wanted = record
        .good
        .as_ref()
        .and_then(|good| good.accepted.performance.as_ref());
    let is_generated = wanted.is_some_and(|it| {
        it.generated
            .iter()
            .all(|(name, config)| record.generated.get(name) == Some(config))
    });
    let under_way = wanted.is_some()
        && (!is_generated
            || case.pool_is_updating
            || matches!(worst, Some(Progress::Silent | Progress::AwaitingReboot)));
    let in_effect = is_generated && !under_way && !matches!(worst, Some(Progress::Failed(_)));

    let rolling = ("RollingOut", "Not every node has the profile yet");
    let fine = (AS_EXPECTED, "");
    let faulty = fault
        .as_ref()
        .map(|fault| (fault.reason.as_str(), fault.message.as_str()));
    let obstacle = if in_effect {
        fine
    } else {
        faulty.filter(|_| !under_way).unwrap_or(rolling)
    };
    let states = [
        (available, in_effect, obstacle),
        (upgradeable, in_effect, obstacle),
        (
            progressing,
            under_way,
            if under_way { rolling } else { fine },
        ),
        (degraded, faulty.is_some(), faulty.unwrap_or(fine)),
    ];
    for (kind, status, (reason, message)) in states {
        conditions.set(&kind, status, reason, message);
    }
}
