//! How far a workload has come, written in its annotations.
//!
//! The workload's owner can edit these, so they never decide how much is in use: pools do.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::json;

const STATE: &str = "hostel.dev/capacity-state";
const REASON: &str = "hostel.dev/capacity-reason";
const MESSAGE: &str = "hostel.dev/capacity-message";
const SINCE: &str = "hostel.dev/capacity-since";
const AVOIDS: &str = "hostel.dev/capacity-avoids";
/// A copied manifest brings another workload's annotations along, which this gives away.
const SUBJECT: &str = "hostel.dev/capacity-workload";
const MAX_MESSAGE: usize = 1000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum State {
    Waiting,
    Provisioning,
    Provisioned,
    /// Its pods have come.
    InUse,
    /// Its pods have come and gone.
    Idle,
    Failed,
    Released,
    /// Written by a newer hostel. The workload and its pools are left alone.
    #[serde(other)]
    Unknown,
}

impl State {
    /// Whether it has been told that all of its nodes are there.
    pub fn is_served(self) -> bool {
        matches!(self, Self::Provisioned | Self::InUse | Self::Idle)
    }
}

/// Reasons that a later reconcile, or Kueue's users, look for.
pub(crate) mod reason {
    pub const NOT_FOUND: &str = "CapacityIsNotFound";
    pub const NEVER_FITS: &str = "ExceedsPolicy";
    pub const INVALID: &str = "FailedToCreatePods";
    pub const REFUSED: &str = "CreationRefused";
    pub const EVICTED: &str = "WorkloadEvicted";
    pub const EXPIRED: &str = "Expired";
    pub const REVOKED: &str = "CapacityRevoked";
    pub const UNUSED: &str = "CapacityReservationTimeExpired";
    pub const CONSUMED: &str = "CapacityBookingConsumed";
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Record {
    pub state: State,
    pub reason: String,
    pub message: String,
    /// When it entered this state.
    pub since: Timestamp,
    /// Instance types, each with its zone, whose nodes did not come for it.
    pub avoided: BTreeSet<String>,
}

impl Record {
    pub fn new(state: State, reason: &str, message: &str, since: Timestamp) -> Self {
        Self {
            state,
            reason: reason.to_owned(),
            message: message[..message.floor_char_boundary(MAX_MESSAGE)].to_owned(),
            since,
            avoided: BTreeSet::new(),
        }
    }

    pub fn read(annotations: &BTreeMap<String, String>, workload_id: &str) -> Option<Self> {
        let text = |key: &str| annotations.get(key).map(String::as_str);
        if text(SUBJECT)? != workload_id {
            return None;
        }
        let state = serde_json::from_value(json!(text(STATE)?)).ok()?;
        Some(Self {
            avoided: text(AVOIDS)
                .into_iter()
                .flat_map(|it| it.split(','))
                .map(str::to_owned)
                .collect(),
            ..Self::new(
                state,
                text(REASON)?,
                text(MESSAGE)?,
                text(SINCE)?.parse().ok()?,
            )
        })
    }

    /// Stores `record` in a workload's annotations, or removes the one that is there.
    pub fn store(
        record: Option<&Self>,
        workload_id: &str,
        annotations: &mut BTreeMap<String, String>,
    ) {
        let avoided =
            record.map(|it| Vec::from_iter(it.avoided.iter().map(String::as_str)).join(","));
        for (key, value) in [
            (AVOIDS, json!(avoided.filter(|it| !it.is_empty()))),
            (STATE, json!(record.map(|record| record.state))),
            (REASON, json!(record.map(|record| &record.reason))),
            (MESSAGE, json!(record.map(|record| &record.message))),
            (SINCE, json!(record.map(|record| record.since))),
            (SUBJECT, json!(record.map(|_| workload_id))),
        ] {
            annotations.remove(key);
            annotations.extend(value.as_str().map(|text| (key.to_owned(), text.to_owned())));
        }
    }
}
