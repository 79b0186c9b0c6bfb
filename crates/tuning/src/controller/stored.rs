//! The ConfigMaps that tuning reads and writes in a control plane namespace.

use std::sync::Arc;

use hostel_api::keys;
use hostel_api::tuning_status::{ROLE_GENERATED, ROLE_LABEL, ROLE_VERDICT, VERDICT_KEY};
use hostel_reconcile::ObjectKey;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::ResourceExt;
use kube::api::ObjectMeta;

use super::{Error, label, pairs};
use crate::generated::{Config, Generated};
use crate::judge::{Inputs, Judgement, Record};
use crate::source;

const CONFIG_KEY: &str = "config";
const RECORD_KEY: &str = "record";

fn text<'a>(map: &'a ConfigMap, key: &str) -> Option<&'a str> {
    map.data.as_ref()?.get(key).map(String::as_str)
}

fn is(map: &ConfigMap, key: &str) -> bool {
    label(&map.metadata, key) == Some("true")
}

pub(super) fn has_role(map: &ConfigMap, role: &str) -> bool {
    label(&map.metadata, ROLE_LABEL) == Some(role)
}

pub(super) fn inputs(live: &[Arc<ConfigMap>]) -> Inputs {
    let copies = live
        .iter()
        .filter(|map| is(map, keys::TUNED_CONFIG) || is(map, keys::PERFORMANCE_CONFIG));
    Inputs {
        texts: copies
            .filter_map(|map| text(map, source::KEY))
            .map(str::to_owned)
            .collect(),
        performance_copy: live
            .iter()
            .find(|map| is(map, keys::PERFORMANCE_CONFIG))
            .map(|map| map.name_any()),
    }
}

pub(super) fn verdict_name(pool: &str) -> String {
    format!("hostel-tuning-{pool}")
}

pub(super) fn record_text(map: &ConfigMap) -> Option<&str> {
    text(map, RECORD_KEY).filter(|_| has_role(map, ROLE_VERDICT))
}

/// A damaged record counts as none, and is made again from the inputs.
pub(super) fn read_record(map: &ConfigMap) -> Result<Option<Record>, Error> {
    let value: serde_json::Value = record_text(map)
        .and_then(|text| serde_json::from_str(text).ok())
        .unwrap_or_default();
    if value["version"].as_u64().is_some_and(|version| version > 1) {
        return Err(Error::NewerRecord(ObjectKey::of(map)));
    }
    Ok(serde_json::from_value(value).ok())
}

/// Stands in for a lost record, so that losing it does not take the pool's configuration away.
pub(super) fn recover_record(live: &[Arc<ConfigMap>]) -> Record {
    let config = |map: &Arc<ConfigMap>| {
        Some((
            map.name_any(),
            Config {
                yaml: text(map, CONFIG_KEY)?.to_owned(),
                is_kubelet_config: is(map, keys::KUBELET_CONFIG),
            },
        ))
    };
    Record {
        generated: live
            .iter()
            .filter(|map| has_role(map, ROLE_GENERATED))
            .filter_map(config)
            .collect(),
        provisional: true,
        ..Record::default()
    }
}

fn config_map(pool: &ObjectKey, name: String, role: &str) -> ConfigMap {
    let metadata = ObjectMeta {
        name: Some(name),
        namespace: Some(pool.namespace.clone()),
        labels: Some(pairs([(keys::NODE_POOL, &pool.name), (ROLE_LABEL, role)])),
        ..ObjectMeta::default()
    };
    ConfigMap {
        metadata,
        ..ConfigMap::default()
    }
}

pub(super) fn generated(pool: &ObjectKey, generated: &Generated) -> Vec<ConfigMap> {
    let build = |(name, config): (&String, &Config)| {
        let mut map = config_map(pool, name.clone(), ROLE_GENERATED);
        map.labels_mut()
            .extend(pairs([(keys::GENERATED_LABEL, "true")]));
        if config.is_kubelet_config {
            map.labels_mut()
                .extend(pairs([(keys::KUBELET_CONFIG, "true")]));
        }
        map.data = Some(pairs([(CONFIG_KEY, &config.yaml)]));
        map
    };
    generated.iter().map(build).collect()
}

pub(super) fn verdict(pool: &ObjectKey, judgement: &Judgement) -> Result<ConfigMap, Error> {
    let (verdict, record) = (
        serde_json::to_string(&judgement.verdict)?,
        serde_json::to_string(&judgement.record)?,
    );
    let data = Some(pairs([(VERDICT_KEY, &verdict), (RECORD_KEY, &record)]));
    Ok(ConfigMap {
        data,
        ..config_map(pool, verdict_name(&pool.name), ROLE_VERDICT)
    })
}

#[cfg(test)]
mod released {
    use hostel_api::{node_pool::NodePool, tuning_status::Verdict};
    use hostel_reconcile::is_applied;
    use hostel_testkit::released::{later, management, named, now, opens_whole};

    use super::*;
    use crate::judge::{Case, accept, judge};
    use crate::target::Target;

    /// If this fails, an upgrade would roll tuned pools.
    #[test]
    fn stored_tuning_is_neither_taken_in_nor_generated_anew() {
        for (name, config_maps) in [("kept", 0), ("huge", 1), ("fast", 3)] {
            let mut live = management::<ConfigMap>();
            live.retain(|map| label(&map.metadata, keys::NODE_POOL) == Some(name));
            let stored = named(live.clone(), &verdict_name(name));
            let record: Record = opens_whole(record_text(&stored).unwrap());
            assert_eq!(read_record(&stored).unwrap().as_ref(), Some(&record));

            let mut case = Case {
                target: Target::of(&named::<NodePool>(management(), name)),
                inputs: inputs(&Vec::from_iter(live.iter().cloned().map(Arc::new))),
                ..Case::default()
            };
            (case.record, case.refusal) = accept(record.clone(), &case.inputs, &case.target, now());
            let judgement = judge(&case, now());
            assert_eq!((&judgement.record, case.refusal), (&record, None));
            let (before, after) = (Verdict::read(&stored).unwrap(), judgement.verdict);
            assert_eq!(
                (before.inputs, before.generated),
                (after.inputs, after.generated)
            );

            let wanted = generated(&ObjectKey::new("clusters-demo", name), &record.generated);
            assert_eq!(wanted.len(), config_maps, "{name}");
            for map in wanted {
                assert!(is_applied(&map, &named(live.clone(), &map.name_any())));
            }
        }
    }

    #[test]
    fn a_later_record_is_refused() {
        let mut stored: ConfigMap = named(management(), &verdict_name("fast"));
        stored.data = Some(pairs([(RECORD_KEY, &later(record_text(&stored).unwrap()))]));
        assert!(matches!(read_record(&stored), Err(Error::NewerRecord(_))));
    }
}
