//! AppWrapper v1beta1, which MCAD dispatches. Its status is MCAD's, so the scaler only reads it.

use std::collections::BTreeMap;

use hostel_api::names::digest;
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use kube::{CustomResource, ResourceExt};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{Fault, Kind, PodSet, Workload, bounded, pod_count};
use crate::{
    names::is_label,
    packing::{PodGroup, PodShape, Resources},
};

const INSTANCE_TYPES: &str = "orderedinstance";

#[derive(CustomResource, Clone, Debug, Default, Serialize, Deserialize)]
#[kube(
    group = "workload.codeflare.dev",
    version = "v1beta1",
    kind = "AppWrapper",
    namespaced,
    status = "Status",
    schema = "disabled"
)]
#[serde(default)]
pub struct AppWrapperSpec {
    resources: Items,
    priority: Option<i32>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
struct Items {
    #[serde(rename = "GenericItems")]
    items: Vec<Item>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
struct Item {
    custompodresources: Vec<PodResources>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
struct PodResources {
    replicas: i64,
    /// Numbers or strings.
    requests: BTreeMap<String, Value>,
    limits: BTreeMap<String, Value>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Status {
    state: String,
    conditions: Vec<Condition>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Condition {
    message: String,
    last_update_micro_time: Option<String>,
}

impl AppWrapper {
    /// `None` for one that has nothing to do with the scaler.
    pub(crate) fn workload(&self) -> Option<Workload> {
        let mut workload = Workload::new(Kind::AppWrapper, &self.metadata);
        let types = self.labels().get(INSTANCE_TYPES);
        let state = self.status.as_ref().map(|status| status.state.as_str());
        workload.ended = workload.ended.or(match state {
            Some("Completed") => Some("completed"),
            Some("Failed") => Some("failed"),
            Some("Deleted") => Some("was deleted"),
            _ => None,
        });
        workload.asking = types.is_some() && state == Some("Pending") && self.lacks_nodes();
        if types.is_none() && workload.record.is_none() && !workload.has_finalizer {
            return None;
        }
        let items = self.spec.resources.items.iter();
        let entries: Vec<_> = items.flat_map(|item| &item.custompodresources).collect();
        workload.demand = digest(json!([types, entries]).to_string().as_bytes(), 12);
        let mut types = types.into_iter().flat_map(|types| types.split('_'));
        let sets = entries.iter().map(|entry| entry.pod_set(types.next()));
        workload.pod_sets = bounded(sets);
        workload.priority = self.spec.priority;
        Some(workload)
    }

    /// MCAD also says "Insufficient" of quota and of running pods, which new nodes do not cure,
    /// and it keeps the conditions of earlier attempts.
    fn lacks_nodes(&self) -> bool {
        (self.status.iter().flat_map(|status| &status.conditions))
            .filter(|condition| condition.message.contains("Insufficient"))
            .max_by_key(|condition| &condition.last_update_micro_time)
            .is_some_and(|latest| {
                let message = latest.message.to_lowercase();
                !message.contains("quota") && !message.contains("insufficient number of")
            })
    }
}

impl PodResources {
    fn pod_set(&self, instance_type: Option<&str>) -> Result<PodSet, Fault> {
        if let Some(name) = instance_type.filter(|name| !is_label(name)) {
            return Err(Fault::Invalid(format!(
                "the label {INSTANCE_TYPES} has the instance type {name:?}; write types joined by _, such as m5.xlarge_g4dn.xlarge"
            )));
        }
        // A limit without a request is the request.
        let mut amounts = quantities(&self.limits);
        amounts.extend(quantities(&self.requests));
        let pod = Resources::parse(&amounts)
            .map(PodShape::needing)
            .map_err(|error| Fault::Invalid(format!("custompodresources: {error}")))?;
        Ok(PodSet {
            pods: PodGroup {
                pod,
                count: pod_count(self.replicas),
            },
            instance_type: instance_type.map(str::to_owned),
            template: None,
        })
    }
}

fn quantities(amounts: &BTreeMap<String, Value>) -> BTreeMap<String, Quantity> {
    let text = |amount: &Value| amount.as_str().map_or(amount.to_string(), str::to_owned);
    (amounts.iter())
        .map(|(name, amount)| (name.clone(), Quantity(text(amount))))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    const NO_ROOM: &str = "Insufficient resources to dispatch AppWrapper.";

    fn wrapper(types: &str, items: &[&[i64]], state: &str, messages: &[&str]) -> Option<Workload> {
        let entry = |replicas| json!({"replicas": replicas, "requests": {"cpu": 1}});
        let items: Vec<_> = (items.iter())
            .map(|item| json!({"custompodresources": item.iter().map(entry).collect::<Vec<_>>()}))
            .collect();
        let conditions: Vec<_> = (messages.iter())
            .map(|message| json!({"message": message}))
            .collect();
        let labels = match types {
            "" => json!({}),
            _ => json!({INSTANCE_TYPES: types}),
        };
        serde_json::from_value::<AppWrapper>(json!({
            "metadata": {"name": "aw", "namespace": "ns", "uid": "u", "labels": labels},
            "spec": {"resources": {"GenericItems": items}},
            "status": {"state": state, "conditions": conditions},
        }))
        .unwrap()
        .workload()
    }

    #[test]
    fn positions_run_on_through_the_items_and_none_is_dropped() {
        let workload = wrapper("a_b_c", &[&[1, 2], &[], &[3, 4]], "Pending", &[NO_ROOM]).unwrap();
        let sets = workload.pod_sets.unwrap();
        let sets: Vec<_> = (sets.iter())
            .map(|set| (set.instance_type.as_deref(), set.pods.count))
            .collect();
        assert_eq!(
            sets,
            [(Some("a"), 1), (Some("b"), 2), (Some("c"), 3), (None, 4)]
        );
    }

    #[test]
    fn only_a_present_lack_of_nodes_asks() {
        let quota = "Insufficient quota and/or resources to dispatch AppWrapper.";
        let pods = "Insufficient number of Running and Completed pods, minimum=2";
        for (types, state, messages, asks) in [
            ("a", "Pending", &[quota, NO_ROOM][..], true),
            ("a", "Pending", &[NO_ROOM, quota], false),
            ("a", "Pending", &[pods], false),
            ("a", "Pending", &[], false),
            ("a", "Running", &[NO_ROOM], false),
            ("a", "Completed", &[NO_ROOM], false),
            ("", "Pending", &[NO_ROOM], false),
        ] {
            let workload = wrapper(types, &[&[1]], state, messages);
            assert_eq!(
                workload.is_some_and(|it| it.asking),
                asks,
                "{types} {state} {messages:?}"
            );
        }
    }

    #[test]
    fn what_is_too_large_or_malformed_is_invalid() {
        for (types, counts) in [("a", &[i64::MAX][..]), ("a", &[1; 33]), ("a__b", &[1, 1])] {
            let workload = wrapper(types, &[counts], "Pending", &[NO_ROOM]).unwrap();
            assert!(matches!(workload.pod_sets, Err(Fault::Invalid(_))));
        }
    }
}
