//! Events for the changes of status that a person would want to find in a pool's history.

use std::sync::Arc;

use hostel_api::conditions::{Condition, find, is_true};
use hostel_api::node_pool::{NodePool, NodePoolStatus};
use hostel_reconcile::{Event, Severity, Write};

use crate::condition::*;

const UPDATING: [&str; 3] = [UPDATING_CONFIG, UPDATING_VERSION, UPDATING_TEMPLATE];
const WARNED_OF: [&str; 6] = [
    CLUSTER_NETWORK_CIDR_CONFLICT,
    RECONCILIATION_SUCCEEDED,
    ROLLOUT_BLOCKED,
    SUPPORTED_VERSION_SKEW,
    VALID_GENERATED_PAYLOAD,
    hostel_api::tuning_status::VALID_TUNING_CONFIG,
];

/// The write of `status`, with the events that it calls for.
pub(super) fn write_status(pool: &Arc<NodePool>, status: NodePoolStatus) -> Option<Write> {
    let none = NodePoolStatus::default();
    let before = pool.status.as_ref().unwrap_or(&none);
    if *before == status {
        return None;
    }
    let events = between(before, &status).into_iter();
    let events =
        events.map(|(severity, reason, message)| Event::new(&**pool, severity, &reason, message));
    Some(Write::status(pool, status)?.announcing(events))
}

fn between(before: &NodePoolStatus, after: &NodePoolStatus) -> Vec<(Severity, String, String)> {
    let mut events = Vec::new();
    let wrong =
        |it: &&Condition| is_failure(&it.type_, &it.status) && !it.reason.starts_with("Waiting");
    for kind in WARNED_OF {
        let was = find(&before.conditions, kind)
            .filter(wrong)
            .map(|it| &it.reason);
        if let Some(now) = find(&after.conditions, kind).filter(wrong)
            && was != Some(&now.reason)
        {
            events.push((
                Severity::Warning,
                now.reason.clone(),
                format!("{kind}: {}", now.message),
            ));
        }
    }
    // A pool's first machines are not a rollout.
    if before.version.is_none() {
        return events;
    }
    let moving = |status: &NodePoolStatus| {
        let updating = UPDATING
            .iter()
            .filter_map(|kind| find(&status.conditions, kind));
        let mut moving =
            updating.filter(|it| it.status == "True" || it.reason == "InplaceUpgradeFailed");
        moving.next().map(|it| it.message.clone())
    };
    let mut note =
        |reason: &str, message| events.push((Severity::Normal, reason.to_owned(), message));
    match (moving(before), moving(after)) {
        (None, Some(message)) => note("RolloutStarted", message),
        (Some(_), None) => note("RolloutFinished", "every node is up to date".to_owned()),
        _ => {}
    }
    match [before, after].map(|status| is_true(&status.conditions, RECONCILIATION_ACTIVE)) {
        [true, false] => note("Paused", "changes to machines are held back".to_owned()),
        [false, true] => note("Resumed", "changes reach machines again".to_owned()),
        _ => {}
    }
    events
}
