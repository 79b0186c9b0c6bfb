//! Whose a pool is, written in its node labels.

use std::collections::BTreeMap;

use jiff::Timestamp;

/// The pool's name. Only pools that have this label are the scaler's.
pub const POOL: &str = "hostel.dev/scaler-pool";
/// The workload's ID. It is also the key of the taint that keeps other pods away.
pub const WORKLOAD: &str = "hostel.dev/workload";
const KIND: &str = "hostel.dev/workload-kind";
const NAMESPACE: &str = "hostel.dev/workload-namespace";
const NAME: &str = "hostel.dev/workload-name";
const DEMAND: &str = "hostel.dev/workload-demand";
const POOLS: &str = "hostel.dev/workload-pools";
const WARM_SINCE: &str = "hostel.dev/warm-since";
const FORMAT: &str = "hostel.dev/scaler-format";
const THIS_FORMAT: &str = "1";

/// A pool's state. A pool whose labels give none, as a newer hostel's may, is counted and left alone.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Claim {
    Held(Holder),
    /// Released, and waiting for the next workload.
    Warm {
        since: Timestamp,
    },
}

/// The workload that a pool is kept for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Holder {
    /// A hash of its UID, so that a later workload of the same name is another.
    pub id: String,
    pub kind: String,
    pub namespace: String,
    /// Shortened if it has over 63 characters.
    pub name: String,
    /// A hash of what it asked for when the pool was sized.
    pub demand: String,
    /// How many pools it was given, which shows whether some are missing.
    pub pools: usize,
}

impl Claim {
    pub fn from_labels(labels: &BTreeMap<String, String>) -> Option<Self> {
        let label = |key: &str| labels.get(key).cloned();
        if label(FORMAT)? != THIS_FORMAT {
            return None;
        }
        if let Some(since) = label(WARM_SINCE) {
            let since = Timestamp::from_second(since.parse().ok()?).ok()?;
            return Some(Self::Warm { since });
        }
        Some(Self::Held(Holder {
            id: label(WORKLOAD)?,
            kind: label(KIND)?,
            namespace: label(NAMESPACE)?,
            name: label(NAME)?,
            demand: label(DEMAND)?,
            pools: label(POOLS)?.parse().ok()?,
        }))
    }

    pub fn to_labels(&self, pool: &str) -> BTreeMap<String, String> {
        let mut labels = vec![(POOL, pool.to_owned()), (FORMAT, THIS_FORMAT.to_owned())];
        match self.clone() {
            Self::Warm { since } => labels.push((WARM_SINCE, since.as_second().to_string())),
            Self::Held(holder) => labels.extend([
                (WORKLOAD, holder.id),
                (KIND, holder.kind),
                (NAMESPACE, holder.namespace),
                (NAME, holder.name),
                (DEMAND, holder.demand),
                (POOLS, holder.pools.to_string()),
            ]),
        }
        (labels.into_iter())
            .map(|(key, value)| (key.to_owned(), value))
            .collect()
    }
}
