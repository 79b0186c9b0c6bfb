//! A pool's side of tuning: it checks and copies `spec.tuningConfig`, and waits for the verdict.

use std::sync::Arc;

use hostel_api::hosted_cluster::HostedCluster;
use hostel_api::node_pool::NodePool;
use hostel_api::performance::{self, PerformanceProfile};
use hostel_api::tuning_status::{
    Gate, PERFORMANCE_PREFIX, ROLE_GENERATED, ROLE_LABEL, TUNING_SERVED, input_hash,
};
use hostel_api::{conditions, manifest, tuned::Tuned};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::{Resource, ResourceExt};
use serde::Deserialize;

use crate::config::{ConfigError, GENERATED_LABEL, Sources, listed, text};
use crate::mirror::{ConfigCopy, Role};
use crate::owner::label;

/// Label on the ConfigMap in which upstream's tuning operator reports on a PerformanceProfile.
const PROFILE_STATUS_LABEL: &str =
    "hypershift.openshift.io/nto-generated-performance-profile-status";
const MAX_COPY_BYTES: usize = 1000 * 1024;
const TOP_FIELDS: [&str; 5] = ["apiVersion", "kind", "metadata", "spec", "status"];

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum TuningError {
    #[error(transparent)]
    Source(#[from] ConfigError),
    #[error(transparent)]
    Document(#[from] manifest::Error),
    #[error(
        "ConfigMap {name} holds {count} objects under key tuning; it must hold exactly one, or be \
         taken out of spec.tuningConfig"
    )]
    NotOne { name: String, count: usize },
    #[error("ConfigMaps {0} and {1} both hold a PerformanceProfile; a pool can have only one")]
    TwoProfiles(String, String),
    #[error("the pool's tuning takes {0} bytes, and at most {MAX_COPY_BYTES} can be stored")]
    TooLarge(usize),
}

/// The copies that `spec.tuningConfig` asks for: all Tuneds in one, the profile in another.
pub(crate) fn copies(pool: &NodePool, sources: &Sources) -> Result<Vec<ConfigCopy>, TuningError> {
    let mut tuneds = Vec::new();
    let mut profile: Option<(String, String)> = None;
    let mut tuned_bytes = 0;
    for map in listed("spec.tuningConfig", &pool.spec.tuning_config, sources)? {
        let name = map.name_any();
        let text = text(map, Role::Tuned.key())?;
        let documents = manifest::parse(&format!("ConfigMap {name}"), text.as_bytes())?;
        let [document] = documents.as_slice() else {
            return Err(TuningError::NotOne {
                name,
                count: documents.len(),
            });
        };
        let mut fields = document
            .value
            .as_object()
            .into_iter()
            .flat_map(|map| map.keys());
        if let Some(field) = fields.find(|field| !TOP_FIELDS.contains(&field.as_str())) {
            return Err(document.error(format!("unknown field {field:?}")).into());
        }
        if let Some(metadata) = document.value["metadata"].as_object() {
            hostel_machine_config::check_metadata(metadata).map_err(|it| document.error(it))?;
        }
        let yaml = serde_saphyr::to_string(&document.value).map_err(|it| document.error(it))?;
        match (document.api_version(), document.kind()) {
            (version, "Tuned") if version == Tuned::api_version(&()) => {
                tuned_bytes += yaml.len();
                tuneds.push((document.decode::<Tuned>()?.name_any(), yaml));
                // Not left to the end, because aliases can make each of many ConfigMaps huge.
                if tuned_bytes > MAX_COPY_BYTES {
                    return Err(TuningError::TooLarge(tuned_bytes));
                }
            }
            (version, performance::KIND) if PerformanceProfile::is_version(version) => {
                PerformanceProfile::read(document)?;
                if let Some((first, _)) = profile.replace((name.clone(), yaml)) {
                    return Err(TuningError::TwoProfiles(first, name));
                }
            }
            _ => {
                let wanted = "must be a tuned.openshift.io/v1 Tuned or a \
                              performance.openshift.io/v2 PerformanceProfile";
                return Err(document.error(wanted).into());
            }
        }
    }
    tuneds.sort();
    let tuneds: Vec<String> = tuneds.into_iter().map(|(_, yaml)| yaml).collect();
    let pool = pool.name_any();
    let mut copies = Vec::new();
    if !tuneds.is_empty() {
        copies.push(ConfigCopy::new(
            Role::Tuned,
            "",
            &pool,
            tuneds.join("---\n"),
        ));
    }
    if let Some((name, yaml)) = profile {
        copies.push(ConfigCopy::new(
            Role::PerformanceProfile,
            &name,
            &pool,
            yaml,
        ));
    }
    match copies.iter().find(|copy| copy.text.len() > MAX_COPY_BYTES) {
        Some(copy) => Err(TuningError::TooLarge(copy.text.len())),
        None => Ok(copies),
    }
}

/// Where the tuning controller stands. Without `wanted`, the last good copies are what it judges.
pub(crate) fn gate(
    cluster: &HostedCluster,
    wanted: Option<&[ConfigCopy]>,
    basis: Option<&str>,
    live: &[Arc<ConfigMap>],
) -> Gate {
    let served = cluster
        .status
        .iter()
        .any(|it| conditions::is_true(&it.conditions, TUNING_SERVED));
    let texts: Vec<&str> = match wanted {
        Some(copies) => copies.iter().map(|copy| copy.text.as_str()).collect(),
        None => (live
            .iter()
            .filter(|map| Role::TUNING.iter().any(|role| role.marks(map))))
        .filter_map(|map| text(map, Role::Tuned.key()).ok())
        .collect(),
    };
    let inputs = (!texts.is_empty()).then(|| input_hash(texts, basis));
    // One that lost its label is missing from the pool's configuration, so it must count as missing.
    let counts = |map: &&ConfigMap| {
        label(&map.metadata, ROLE_LABEL) != Some(ROLE_GENERATED)
            || label(&map.metadata, GENERATED_LABEL) == Some("true")
    };
    let counted = live.iter().map(Arc::as_ref).filter(counts);
    match Gate::of(inputs.as_deref(), counted) {
        gate if served => gate,
        // The cluster may only have lost its status, and a verdict still says what belongs here.
        Gate::Waiting(Some(verdict)) if inputs.as_ref() == Some(&verdict.inputs) => {
            Gate::Waiting(Some(verdict))
        }
        _ => Gate::Untuned,
    }
}

/// A condition that a tuning controller wants shown on the pool.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub(crate) struct Reported {
    #[serde(rename = "type")]
    pub kind: String,
    pub status: String,
    pub reason: String,
    pub message: String,
}

/// The conditions of the verdict, and those from upstream's tuning operator where that runs.
pub(crate) fn reported(gate: &Gate, live: &[Arc<ConfigMap>]) -> Vec<Reported> {
    #[derive(Deserialize)]
    struct ProfileStatus {
        conditions: Vec<Reported>,
    }
    const KINDS: [&str; 4] = ["Available", "Progressing", "Upgradeable", "Degraded"];

    let has_profile = live.iter().any(|map| Role::PerformanceProfile.marks(map));
    let upstream = (live.iter())
        .filter(|map| has_profile && label(&map.metadata, PROFILE_STATUS_LABEL) == Some("true"))
        .filter_map(|map| serde_saphyr::from_str::<ProfileStatus>(text(map, "status").ok()?).ok())
        .flat_map(|status| status.conditions)
        .filter(|it| KINDS.contains(&it.kind.as_str()))
        .map(|it| Reported {
            kind: format!("{PERFORMANCE_PREFIX}{}", it.kind),
            ..it
        });
    let verdict = match gate {
        Gate::Judged(verdict) | Gate::Waiting(Some(verdict)) => verdict.conditions.clone(),
        Gate::Untuned | Gate::Waiting(None) => Vec::new(),
    };
    let own = verdict.into_iter().map(|it| Reported {
        kind: it.type_,
        status: it.status,
        reason: it.reason,
        message: it.message,
    });
    upstream.chain(own).collect()
}
