//! Offers what we wrote to upstream's own CRDs, which refuse any field that they do not know.

use std::path::Path;

use kube::api::{Api, ApiResource, DynamicObject, Patch, PatchParams};
use serde_json::{Value, json};

use super::facts::KINDS;
use crate::harness::{Operator, items, name, resource};

/// Upstream's definitions go under a group of their own, beside ours.
const GROUP: &str = "upstream.test";

fn kinds() -> impl Iterator<Item = (&'static str, ApiResource)> {
    let custom = KINDS.into_iter().map(|(key, kind)| (key, resource(kind)));
    custom.filter(|(_, resource)| !resource.group.is_empty())
}

pub async fn install(operator: &Operator, folder: &Path) {
    let definitions = kinds().map(
        |(
            _,
            ApiResource {
                plural,
                group,
                version,
                ..
            },
        )| {
            let yaml =
                std::fs::read_to_string(folder.join(format!("{plural}.{group}.yaml"))).unwrap();
            let mut crd: Value = serde_saphyr::from_str(&yaml).unwrap();
            crd["metadata"] = json!({"name": format!("{plural}.{GROUP}")});
            crd["spec"]["group"] = json!(GROUP);
            crd["spec"]["versions"]
                .as_array_mut()
                .unwrap()
                .retain(|it| it["name"] == version);
            serde_json::from_value(crd).unwrap()
        },
    );
    operator.server.install_crds(definitions.collect()).await;
}

pub async fn validate(operator: &Operator, namespace: &str, state: &Value) {
    let params = PatchParams::apply("test").dry_run().validation_strict();
    for (key, resource) in kinds() {
        let api_version = format!("{GROUP}/{}", resource.version);
        let resource = ApiResource {
            group: GROUP.to_owned(),
            api_version,
            ..resource
        };
        let api =
            Api::<DynamicObject>::namespaced_with(operator.client.clone(), namespace, &resource);
        for object in items(&state[key]) {
            let meta = &object["metadata"];
            let copy = json!({
                "apiVersion": resource.api_version,
                "kind": resource.kind,
                "metadata": {"name": meta["name"], "labels": meta["labels"], "annotations": meta["annotations"]},
                "spec": object["spec"],
            });
            let answer = api.patch(name(object), &params, &Patch::Apply(&copy)).await;
            answer.unwrap_or_else(|error| panic!("upstream refuses {copy}: {error}"));
        }
    }
}
