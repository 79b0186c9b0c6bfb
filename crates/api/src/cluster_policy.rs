//! ClusterPolicy: how the hosted clusters of a namespace are backed up, upgraded and put to sleep.

use std::{collections::BTreeMap, sync::Arc};

use jiff::{SignedDuration, Timestamp, ToSpan, civil::Time, tz::TimeZone};
use kube::{CustomResource, ResourceExt};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{
    duration,
    hosted_cluster::HostedCluster,
    schema::{LABEL_KEY, duration_of_at_least, rules},
};

/// Each section is optional. Of several policies that select a cluster, the first by name that has a section counts for it.
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "hostel.dev",
    version = "v1alpha1",
    kind = "ClusterPolicy",
    plural = "clusterpolicies",
    doc = "How the hosted clusters of a namespace are backed up, upgraded and put to sleep.",
    namespaced,
    derive = "Default",
    derive = "PartialEq"
)]
pub struct ClusterPolicySpec {
    /// The HostedClusters of this namespace that it is for. An empty selector matches all.
    #[serde(default)]
    pub selector: Selector,
    /// Where their backups go, and when.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub backup: Option<BackupPolicy>,
    /// How many of them move to a new release at a time.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub upgrade: Option<UpgradePolicy>,
    /// When they fall asleep by themselves.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sleep: Option<SleepPolicy>,
}

/// A label selector.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Selector {
    /// Labels that must all be there.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    #[schemars(transform = rules().set("maxProperties", 32))]
    pub match_labels: BTreeMap<String, String>,
    /// Requirements that must all hold.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(transform = rules().max_items(32))]
    pub match_expressions: Vec<Requirement>,
}

/// A requirement on one label.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[schemars(transform = rules().rule("(self.operator in ['In', 'NotIn']) == (has(self.values) && size(self.values) > 0)", "In and NotIn need values, and the other operators take none"))]
pub struct Requirement {
    /// The label's key.
    #[schemars(transform = rules().length(1, 317).pattern(LABEL_KEY))]
    pub key: String,
    /// How the label must relate to the values.
    pub operator: Operator,
    /// For In and NotIn.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(transform = rules().max_items(1000))]
    pub values: Vec<String>,
}

/// How a label must relate to some values.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Operator {
    In,
    NotIn,
    Exists,
    DoesNotExist,
}

/// Where backups go, and when.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct BackupPolicy {
    /// A cron expression, in UTC. Without one, only protected clusters get a backup, when they are deleted.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(transform = rules().length(1, 200))]
    pub schedule: Option<String>,
    /// How many backups of each cluster are kept.
    #[schemars(transform = rules().between(1, 10_000).default_to(48))]
    #[serde(default = "default_keep")]
    pub keep: u32,
    /// The store, and who can open what is in it.
    #[serde(flatten)]
    pub target: BackupTarget,
}

fn default_keep() -> u32 {
    48
}

/// A store, and who can open what is in it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct BackupTarget {
    /// s3://BUCKET/PREFIX, or in the local mode the absolute path of a folder.
    #[schemars(transform = rules().max_length(900).pattern("^(s3://[a-z0-9][-a-z0-9.]+(/.*)?|(file://)?/.+)$"))]
    pub destination: String,
    /// The public keys, from age-keygen, that each backup is encrypted to.
    #[schemars(transform = rules().set("minItems", 1).max_items(20).each(rules().max_length(2000).pattern("^age1(pq1[02-9ac-hj-np-z]+|[02-9ac-hj-np-z]{58})$")))]
    pub recipients: Vec<String>,
}

/// How many clusters move to a new release at a time.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct UpgradePolicy {
    /// The size of a wave.
    #[serde(default)]
    #[schemars(transform = rules().between(1, 10_000).default_to(1))]
    pub max_concurrent: u32,
    /// How long a wave must stay healthy before the next one begins.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(transform = duration_of_at_least("0s").default_to("10m"))]
    pub soak: Option<String>,
    /// When a cluster's upgrade may begin. Without any, at all times.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(transform = rules().max_items(21))]
    pub windows: Vec<Window>,
}

/// A stretch of time that comes every week.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Window {
    /// The days on which it opens. Without any, every day.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(transform = rules().max_items(7).each(rules().one_of(&["Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun"])))]
    pub days: Vec<String>,
    /// The time of day at which it opens, such as "02:00".
    #[schemars(transform = rules().pattern("^([01][0-9]|2[0-3]):[0-5][0-9]$"))]
    pub start: String,
    /// How long it stays open.
    #[schemars(transform = duration_of_at_least("1s"))]
    pub length: String,
    /// A name such as Europe/Berlin. Without one, UTC.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(transform = rules().length(1, 64))]
    pub time_zone: Option<String>,
}

/// When clusters fall asleep by themselves.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct SleepPolicy {
    /// For how long a cluster must have had no nodes, and no requests from users.
    #[schemars(transform = duration_of_at_least("1s"))]
    pub after_idle: String,
}

impl Selector {
    pub fn matches(&self, labels: &BTreeMap<String, String>) -> bool {
        let holds = |it: &Requirement| {
            let value = labels.get(&it.key);
            let is_listed = value.is_some_and(|value| it.values.contains(value));
            match it.operator {
                Operator::In => is_listed,
                Operator::NotIn => !is_listed,
                Operator::Exists => value.is_some(),
                Operator::DoesNotExist => value.is_none(),
            }
        };
        self.match_labels
            .iter()
            .all(|(key, value)| labels.get(key) == Some(value))
            && self.match_expressions.iter().all(holds)
    }
}

/// The policy that counts for `cluster` in one `section`, and that section.
pub fn governing<'a, T>(
    policies: &'a [Arc<ClusterPolicy>],
    cluster: &HostedCluster,
    section: fn(&ClusterPolicySpec) -> &Option<T>,
) -> Option<(&'a ClusterPolicy, &'a T)> {
    let selects = |it: &&Arc<ClusterPolicy>| {
        it.metadata.namespace == cluster.metadata.namespace
            && it.spec.selector.matches(cluster.labels())
    };
    let candidates = policies
        .iter()
        .filter(selects)
        .filter_map(|it| Some((&**it, section(&it.spec).as_ref()?)));
    candidates.min_by_key(|(policy, _)| policy.metadata.name.as_deref())
}

impl UpgradePolicy {
    pub fn soak(&self) -> SignedDuration {
        self.soak
            .as_deref()
            .and_then(|it| signed(it).ok())
            .unwrap_or(SignedDuration::from_mins(10))
    }

    /// The first moment from `now` on at which a window is open.
    pub fn next_opening(&self, now: Timestamp) -> Result<Timestamp, String> {
        let openings = self.windows.iter().enumerate().map(|(index, window)| {
            window
                .next_opening(now)
                .map_err(|why| format!("spec.upgrade.windows[{index}].{why}"))
        });
        Ok(openings
            .collect::<Result<Vec<_>, _>>()?
            .into_iter()
            .min()
            .unwrap_or(now))
    }
}

fn signed(text: &str) -> Result<SignedDuration, String> {
    let parsed = duration::parse(text).map_err(|error| error.to_string())?;
    SignedDuration::try_from(parsed).map_err(|error| error.to_string())
}

impl Window {
    fn next_opening(&self, now: Timestamp) -> Result<Timestamp, String> {
        let zone = match self.time_zone.as_deref() {
            None | Some("UTC") => TimeZone::UTC,
            Some(name) => TimeZone::get(name).map_err(|_| {
                format!("timeZone: {name:?} is unknown; write a name such as Europe/Berlin")
            })?,
        };
        let start: Time = self
            .start
            .parse()
            .map_err(|_| "start: write a time such as \"02:00\"")?;
        let length = signed(&self.length).map_err(|why| format!("length: {why}"))?;
        let today = zone.to_datetime(now).date();
        // A window that is still open began at most a week ago, or another has begun since.
        let days = (-7..=7).filter_map(|offset: i64| today.checked_add(offset.days()).ok());
        days.filter(|day| {
            self.days.is_empty() || self.days.contains(&day.strftime("%a").to_string())
        })
        .filter_map(|day| zone.to_timestamp(day.to_datetime(start)).ok())
        .find(|opens| now.duration_since(*opens) < length)
        .map(|opens| opens.max(now))
        .ok_or_else(|| "days: write days such as Sat".to_owned())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    fn opening(window: Value, now: &str) -> Result<String, String> {
        let policy: UpgradePolicy = from_value(json!({"windows": [window]})).unwrap();
        policy
            .next_opening(now.parse().unwrap())
            .map(|it| it.to_string())
    }

    #[test]
    fn a_window_reaches_past_midnight_and_follows_its_time_zone() {
        let night = || json!({"days": ["Sat"], "start": "22:00", "length": "4h"});
        // 2 January 2027 is a Saturday.
        for (now, expected) in [
            ("2027-01-02T21:59:00Z", "2027-01-02T22:00:00Z"),
            ("2027-01-03T01:59:00Z", "2027-01-03T01:59:00Z"),
            ("2027-01-03T02:00:00Z", "2027-01-09T22:00:00Z"),
        ] {
            assert_eq!(opening(night(), now).unwrap(), expected);
        }
        let zoned = |zone| json!({"start": "02:00", "length": "1h", "timeZone": zone});
        assert_eq!(
            opening(zoned("Europe/Berlin"), "2027-07-01T12:00:00Z").unwrap(),
            "2027-07-02T00:00:00Z"
        );
        let refusal = opening(zoned("Berlin"), "2027-07-01T12:00:00Z").unwrap_err();
        assert!(
            refusal.starts_with("spec.upgrade.windows[0].timeZone"),
            "{refusal}"
        );
    }

    #[test]
    fn each_section_comes_from_the_first_policy_that_has_it() {
        let policy = |name, spec| Arc::new(ClusterPolicy::new(name, from_value(spec).unwrap()));
        let others =
            json!({"matchExpressions": [{"key": "tier", "operator": "NotIn", "values": ["dev"]}]});
        let policies = [
            policy("c", json!({"sleep": {"afterIdle": "1h"}, "upgrade": {}})),
            policy(
                "b",
                json!({"selector": {"matchLabels": {"tier": "dev"}}, "sleep": {"afterIdle": "1m"}}),
            ),
            policy(
                "a",
                json!({"selector": others, "sleep": {"afterIdle": "1s"}}),
            ),
        ];
        let mut cluster = HostedCluster::default();
        cluster
            .labels_mut()
            .insert("tier".to_owned(), "dev".to_owned());
        assert_eq!(
            governing(&policies, &cluster, |it| &it.sleep)
                .unwrap()
                .0
                .name_any(),
            "b"
        );
        assert_eq!(
            governing(&policies, &cluster, |it| &it.upgrade)
                .unwrap()
                .0
                .name_any(),
            "c"
        );
        cluster.metadata.namespace = Some("elsewhere".to_owned());
        assert!(governing(&policies, &cluster, |it| &it.sleep).is_none());
    }
}
