//! Workloads of every kind, as the planner sees them.

pub(crate) mod app_wrapper;
pub(crate) mod kueue;
pub(crate) mod pods;
pub(crate) mod provisioning_request;

use k8s_openapi::api::core::v1::PodTemplate;
use std::{collections::BTreeMap, sync::Arc};

use hostel_api::names::digest;
use hostel_reconcile::ObjectKey;
use jiff::Timestamp;
use kube::api::ObjectMeta;

use self::pods::Usage;
use crate::{
    Claim, Holder,
    names::{is_label, label_value},
    packing::PodGroup,
    record::{Record, State},
};

/// Stays on an AppWrapper until its machines are gone. A request has none, since Kueue reuses its name at once.
pub(crate) const FINALIZER: &str = "hostel.dev/capacity";
const MAX_POD_SETS: usize = 32;
const MAX_PODS: u32 = 20_000;
/// Any number of small requests may name one large PodTemplate, and each gets a copy.
const MAX_NEEDS_KIB: u64 = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    AppWrapper,
    /// A ProvisioningRequest for new nodes.
    Provision,
    /// A ProvisioningRequest for room on the nodes that are there.
    Check {
        retry: bool,
    },
}

impl Kind {
    pub fn name(self) -> &'static str {
        match self {
            Self::AppWrapper => "AppWrapper",
            Self::Provision | Self::Check { .. } => "ProvisioningRequest",
        }
    }
}

#[derive(Clone, Debug)]
pub(crate) struct PodSet {
    pub pods: PodGroup,
    /// `None` leaves the choice to the planner.
    pub instance_type: Option<String>,
    /// What `pods` was read from, if there is more to it than amounts.
    pub template: Option<Arc<PodTemplate>>,
}

/// Why a workload's pods are not known.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Fault {
    /// Something that it refers to, which may be about to appear.
    Missing(String),
    Invalid(String),
}

#[derive(Clone, Debug)]
pub(crate) struct Workload {
    pub id: String,
    pub kind: Kind,
    pub key: ObjectKey,
    pub created: Timestamp,
    pub record: Option<Record>,
    pub has_finalizer: bool,
    /// How it ended, such as "was deleted".
    pub ended: Option<&'static str>,
    /// Whether it lacks nodes now. An AppWrapper that fits the cluster as it is does not.
    pub asking: bool,
    pub pod_sets: Result<Vec<PodSet>, Fault>,
    /// Changes when the workload is edited to need other nodes.
    pub demand: String,
    /// After this it no longer wants what it has not got.
    pub valid_until: Option<Timestamp>,
    pub usage: Usage,
    /// Its pods that the scheduler has found no node for, and what it said of one of them.
    pub stuck: Vec<PodGroup>,
    pub denial: Option<String>,
    pub owner: Option<kueue::Owner>,
    /// `None` counts as 0.
    pub priority: Option<i32>,
}

impl Workload {
    /// What all kinds have in common, for a workload that asks for no pods.
    pub fn new(kind: Kind, meta: &ObjectMeta) -> Self {
        let id = digest(meta.uid.as_deref().unwrap_or_default().as_bytes(), 20);
        let annotations = meta.annotations.as_ref();
        Self {
            kind,
            key: ObjectKey::from_meta(meta),
            created: (meta.creation_timestamp.as_ref()).map_or(Timestamp::UNIX_EPOCH, |at| at.0),
            record: annotations.and_then(|annotations| Record::read(annotations, &id)),
            has_finalizer: meta.finalizers.iter().flatten().any(|it| it == FINALIZER),
            ended: meta.deletion_timestamp.as_ref().map(|_| "was deleted"),
            asking: true,
            pod_sets: Ok(Vec::new()),
            demand: "fixed".to_owned(),
            valid_until: None,
            usage: Usage::default(),
            stuck: Vec::new(),
            denial: None,
            priority: None,
            owner: (meta.owner_references.iter().flatten())
                .find(|it| it.kind == "Workload" && it.api_version.starts_with("kueue.x-k8s.io/"))
                .map(|it| kueue::Owner {
                    name: it.name.clone(),
                    ..Default::default()
                }),
            id,
        }
    }

    pub fn state(&self) -> Option<State> {
        self.record.as_ref().map(|record| record.state)
    }

    /// The labels of the nodes of `pool`, which is one of `pools`.
    pub fn node_labels(&self, pool: &str, pools: usize) -> BTreeMap<String, String> {
        let claim = Claim::Held(Holder {
            id: self.id.clone(),
            kind: self.kind.name().to_owned(),
            namespace: label_value(&self.key.namespace),
            name: label_value(&self.key.name),
            demand: self.demand.clone(),
            pools,
        });
        let mut labels = claim.to_labels(pool);
        labels.extend(self.own_labels().map(|label| (label.clone(), label)));
        labels
    }

    /// The labels, each its own value, that the CodeFlare SDK selects on and that InstaScale sets.
    /// They have no prefix, so a workload's name cannot forge one of Kubernetes' labels or ours.
    pub fn own_labels(&self) -> impl Iterator<Item = String> {
        let ObjectKey { namespace, name } = &self.key;
        [name.clone(), format!("{name}-{namespace}")]
            .into_iter()
            .filter(|label| self.kind == Kind::AppWrapper && is_label(label))
    }
}

/// Collects pod sets, and stops reading at the limits.
pub(crate) fn bounded(
    sets: impl Iterator<Item = Result<PodSet, Fault>>,
) -> Result<Vec<PodSet>, Fault> {
    let mut size = 0;
    let sets = sets.take(MAX_POD_SETS + 1).map(|set| {
        size += set.as_ref().map_or(0, |set| set.pods.pod.size());
        if size > MAX_NEEDS_KIB << 10 {
            return Err(Fault::Invalid(format!(
                "a workload's requests, selectors, affinities and tolerations may take at most {MAX_NEEDS_KIB} KiB; shorten them"
            )));
        }
        set
    });
    let sets: Vec<_> = sets.collect::<Result<_, _>>()?;
    let pods: u64 = sets.iter().map(|set| u64::from(set.pods.count)).sum();
    if sets.len() > MAX_POD_SETS || pods > MAX_PODS.into() {
        return Err(Fault::Invalid(format!(
            "a workload may have at most {MAX_POD_SETS} pod sets and {MAX_PODS} pods; split it"
        )));
    }
    Ok(sets.into_iter().filter(|set| set.pods.count > 0).collect())
}

/// A count that is too large stays too large for [`bounded`].
fn pod_count(count: i64) -> u32 {
    u32::try_from(count.max(0)).unwrap_or(u32::MAX)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::claim;

    fn labels(namespace: &str, name: &str) -> BTreeMap<String, String> {
        let meta = ObjectMeta {
            uid: Some(format!("{namespace}/{name}")),
            namespace: Some(namespace.to_owned()),
            name: Some(name.to_owned()),
            ..ObjectMeta::default()
        };
        Workload::new(Kind::AppWrapper, &meta).node_labels("pool", 1)
    }

    #[test]
    fn reading_stops_at_the_pod_set_that_makes_a_workload_too_large() {
        let template = serde_json::json!({"spec": {"containers": [], "nodeSelector": {"key": "v".repeat(20_000)}}});
        let pod =
            crate::packing::PodShape::of_template("ns", &serde_json::from_value(template).unwrap())
                .unwrap();
        let set = || {
            Ok(PodSet {
                pods: PodGroup {
                    pod: pod.clone(),
                    count: 1,
                },
                instance_type: None,
                template: None,
            })
        };
        assert_eq!(bounded([set()].into_iter()).unwrap().len(), 1);
        let mut sets = std::iter::repeat_with(set).take(5);
        assert!(matches!(bounded(&mut sets), Err(Fault::Invalid(why)) if why.contains("32 KiB")));
        assert_eq!(sets.count(), 3);
    }

    #[test]
    fn long_names_give_valid_labels_and_ambiguous_ones_different_ids() {
        for length in [63, 253] {
            let name = "a".repeat(length);
            let labels = labels("ns", &name);
            assert_eq!(labels.contains_key(&name), length == 63);
            assert!(labels.values().all(|value| is_label(value)), "{labels:?}");
        }
        let (one, other) = (labels("c", "a-b"), labels("b-c", "a"));
        assert_eq!(one["a-b-c"], other["a-b-c"]);
        assert_ne!(one[claim::WORKLOAD], other[claim::WORKLOAD]);
    }
}
