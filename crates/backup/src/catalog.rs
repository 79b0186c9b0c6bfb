//! The names of the files in a store, and which of them retention removes.
//!
//! A backup is `NAMESPACE/NAME/TIME-ID.tar.gz.age`, where ID stands for the cluster's `clusterID`.
//! It counts once its receipt `TIME-ID.json` is there, which is written after it was read back.

use std::{
    collections::BTreeSet,
    io::{Read, Write},
};

use anyhow::{Context as _, Result};
use hostel_api::{hosted_cluster::HostedCluster, name_syntax::is_dns_label, names};
use hostel_reconcile::{Connection, ObjectKey};
use jiff::{Timestamp, civil::DateTime, tz::TimeZone};
use k8s_openapi::api::core::v1::Namespace;
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::Store;

pub const TIME_FORMAT: &str = "%Y%m%dT%H%M%SZ";
const DATA: &str = ".tar.gz.age";
const RECEIPT: &str = ".json";
const MAX_JSON: u64 = 64 << 10;

/// One backup. They are ordered by cluster, and then by time.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Entry {
    pub cluster: ObjectKey,
    pub time: Timestamp,
    pub(crate) id: String,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Receipt {
    /// See [`management_id`].
    pub management: String,
    /// The cluster was deleted after it.
    pub is_final: bool,
    pub is_scheduled: bool,
}

/// `NAMESPACE/NAME/ID.claim`, which tells every other management cluster to stop serving the cluster.
#[derive(Serialize, Deserialize)]
pub(crate) struct Claim {
    pub management: String,
    pub time: Timestamp,
}

/// The UID of `kube-system`, which no other cluster has.
pub(crate) async fn management_id(management: &Connection) -> Result<String> {
    let namespace = management.get::<Namespace>("", "kube-system").await?;
    namespace
        .and_then(|it| it.metadata.uid)
        .context("the management cluster has no namespace kube-system")
}

impl Entry {
    pub(crate) fn new(cluster: &HostedCluster, time: Timestamp) -> Self {
        let id = names::digest(
            cluster
                .spec
                .cluster_id
                .as_deref()
                .unwrap_or_default()
                .as_bytes(),
            8,
        );
        Self {
            cluster: ObjectKey::of(cluster),
            time,
            id,
        }
    }

    fn parse(key: &str, ending: &str) -> Option<Self> {
        let [namespace, name, file] = key.strip_suffix(ending)?.split('/').collect::<Vec<_>>()[..]
        else {
            return None;
        };
        let (time, id) = file.split_once('-')?;
        let time = TimeZone::UTC
            .to_timestamp(DateTime::strptime(TIME_FORMAT, time).ok()?)
            .ok()?;
        let entry = Self {
            cluster: ObjectKey::new(namespace, name),
            time,
            id: id.to_owned(),
        };
        ([namespace, name, id].into_iter().all(is_dns_label) && entry.key(ending) == key)
            .then_some(entry)
    }

    fn key(&self, ending: &str) -> String {
        format!(
            "{}/{}-{}{ending}",
            self.cluster,
            self.time.strftime(TIME_FORMAT),
            self.id
        )
    }

    pub(crate) fn data(&self) -> String {
        self.key(DATA)
    }

    pub(crate) fn receipt(&self) -> String {
        self.key(RECEIPT)
    }

    pub(crate) fn claim(&self) -> String {
        format!("{}/{}.claim", self.cluster, self.id)
    }
}

fn entries(keys: &[String], ending: &str) -> BTreeSet<Entry> {
    keys.iter()
        .filter_map(|key| Entry::parse(key, ending))
        .collect()
}

/// The backups that have been read back, and are still there.
pub(crate) fn good(keys: &[String]) -> BTreeSet<Entry> {
    &entries(keys, DATA) & &entries(keys, RECEIPT)
}

/// The backups that may go once `newest` has been read back. It stays in any case, as do
/// the backups of a namesake and files of any other name.
pub(crate) fn expired(keys: &[String], newest: &Entry, keep: usize) -> Vec<Entry> {
    let is_earlier =
        |it: &&Entry| it.cluster == newest.cluster && it.id == newest.id && it.time < newest.time;
    let (good, all) = (good(keys), &entries(keys, DATA) | &entries(keys, RECEIPT));
    let kept = BTreeSet::from_iter(
        good.iter()
            .rev()
            .filter(is_earlier)
            .take(keep.saturating_sub(1)),
    );
    let going = all
        .iter()
        .filter(is_earlier)
        .filter(|it| !kept.contains(it));
    going.cloned().collect()
}

impl Store {
    pub(crate) async fn put_json(&self, key: &str, value: &impl Serialize) -> Result<()> {
        let mut file = tempfile::tempfile()?;
        file.write_all(&serde_json::to_vec(value)?)?;
        self.put(key, &file).await
    }

    pub(crate) async fn get_json<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let parsed = self
            .get(key)
            .await?
            .map(|file| serde_json::from_reader(file.take(MAX_JSON)))
            .transpose();
        parsed.with_context(|| format!("{} is damaged; delete it", self.locate(key)))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn entry(id: &str, second: i64) -> Entry {
        Entry {
            cluster: ObjectKey::new("clusters", "a"),
            time: Timestamp::from_second(second).unwrap(),
            id: id.to_owned(),
        }
    }

    /// Under other names, a later release would not find what this one has stored.
    #[test]
    fn the_names_in_a_store_stay() {
        let mut cluster = HostedCluster::new("a", Default::default());
        (cluster.metadata.namespace, cluster.spec.cluster_id) =
            (Some("clusters".to_owned()), Some(String::new()));
        let entry = Entry::new(&cluster, Timestamp::UNIX_EPOCH);
        assert_eq!(
            [entry.data(), entry.receipt(), entry.claim()],
            [
                "clusters/a/19700101T000000Z-e3b0c442.tar.gz.age",
                "clusters/a/19700101T000000Z-e3b0c442.json",
                "clusters/a/e3b0c442.claim"
            ]
        );
        serde_json::from_str::<Receipt>(
            r#"{"management": "m", "isFinal": false, "isScheduled": true}"#,
        )
        .unwrap();
        serde_json::from_str::<Claim>(r#"{"management": "m", "time": "2027-01-01T00:00:00Z"}"#)
            .unwrap();
    }

    proptest! {
        #![proptest_config(hostel_testkit::proptest_config(256))]

        #[test]
        fn retention_leaves_the_newest_good_backups_and_all_that_is_not_its_own(
            files in prop::collection::btree_set((any::<bool>(), 0..12_i64, any::<bool>()), 0..40),
            keep in 0..5_usize,
        ) {
            let newest = entry("own", 10);
            let key = |&(is_own, second, is_data): &(bool, i64, bool)| {
                entry(if is_own { "own" } else { "namesake" }, second).key(if is_data { DATA } else { RECEIPT })
            };
            let mut keys = Vec::from_iter(files.iter().map(key));
            keys.extend([newest.data(), newest.receipt(), "clusters/a/notes.json".to_owned()]);
            let going = Vec::from_iter(expired(&keys, &newest, keep).iter().flat_map(|it| [it.receipt(), it.data()]));
            prop_assert!(going.iter().all(|it| it.contains("-own.")));
            let own = |keys: &[String]| Vec::from_iter(good(keys).into_iter().rev().filter(|it| it.id == "own" && it.time <= newest.time));
            let mut expected = own(&keys);
            expected.truncate(keep.max(1));
            keys.retain(|it| !going.contains(it));
            prop_assert_eq!(own(&keys), expected);
        }
    }
}
