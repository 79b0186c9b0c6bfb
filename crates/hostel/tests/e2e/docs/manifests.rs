//! Has YAML checked by whatever would read it: an API server, or the planner for a ConfigMap's documents.

use hostel_api::manifest;
use hostel_reconcile::Connection;
use kube::{
    Api,
    api::{DynamicObject, GroupVersionKind, Patch, PatchParams},
    discovery::{Scope, pinned_kind},
};
use serde_json::{Value, json};

use crate::harness::{Cluster, Host, run};

pub struct Readers<'a> {
    pub host: &'a Host,
    pub management: Cluster,
    pub hosted: Cluster,
}

impl Readers<'_> {
    pub async fn check(&self, yaml: &str) -> Result<(), String> {
        let file = self.host.scratch().join("example.yaml");
        std::fs::write(&file, yaml).unwrap();
        let mut earlier = Vec::new();
        for document in manifest::read_values(&file).map_err(|error| error.to_string())? {
            let object = completed(document);
            self.submit(&object).await?;
            for (key, field) in [("config", "config"), ("tuning", "tuningConfig")] {
                if object["kind"] == "ConfigMap" && object["data"][key].is_string() {
                    // A profile may include one that the file has given before.
                    earlier.retain(|it: &Value| key == "tuning" && it["data"][key].is_string());
                    earlier.push(object.clone());
                    self.plan_a_pool_with(&earlier, field).await?;
                }
            }
            if object["kind"] == "CustomResourceDefinition" {
                self.hosted.apply(&object).await;
                let name = object["metadata"]["name"].as_str().unwrap();
                let wait = format!("wait --for=condition=Established crd/{name}");
                self.hosted.kubectl(&wait).await.ok();
            }
        }
        Ok(())
    }

    /// A strict dry run, on the first cluster that has the kind.
    async fn submit(&self, object: &Value) -> Result<(), String> {
        let object: DynamicObject =
            serde_json::from_value(object.clone()).map_err(|error| error.to_string())?;
        let types = object.types.as_ref().ok_or("it has no apiVersion")?;
        let kind = GroupVersionKind::try_from(types).map_err(|error| error.to_string())?;
        for cluster in [&self.management, &self.hosted] {
            if let Some(api) = api_for(&cluster.api, &kind, &object).await {
                let name = object.metadata.name.as_ref().ok_or("it has no name")?;
                let strictly = PatchParams::apply("docs").dry_run().validation_strict();
                let answer = api.patch(name, &strictly, &Patch::Apply(&object)).await;
                return answer.map(drop).map_err(|error| error.to_string());
            }
        }
        Err(format!("no cluster has the kind {}", kind.kind))
    }

    async fn plan_a_pool_with(&self, config_maps: &[Value], field: &str) -> Result<(), String> {
        let names = Vec::from_iter(
            config_maps
                .iter()
                .map(|it| json!({"name": it["metadata"]["name"]})),
        );
        let pool = completed(json!({"spec": {field: names}}));
        let input = String::from_iter(config_maps.iter().chain([&pool]).map(Value::to_string));
        let planned = run(&mut self.host.command("plan -f -"), &input).await;
        match planned.code {
            Some(0) => Ok(()),
            _ => Err(planned.stdout + &planned.stderr),
        }
    }
}

async fn api_for(
    cluster: &Connection,
    kind: &GroupVersionKind,
    object: &DynamicObject,
) -> Option<Api<DynamicObject>> {
    let client = cluster.client().clone();
    let (resource, capabilities) = pinned_kind(&client, kind).await.ok()?;
    let namespace = object.metadata.namespace.as_deref().unwrap_or("default");
    Some(match capabilities.scope {
        Scope::Cluster => Api::all_with(client, &resource),
        Scope::Namespaced => Api::namespaced_with(client, namespace, &resource),
    })
}

/// A fragment gets the fields that it leaves out, and is a NodePool's unless it names a kind.
/// Node configuration gets its ConfigMap.
fn completed(mut document: Value) -> Value {
    let metadata = json!({"name": "from-the-docs", "namespace": "clusters"});
    let version = document["apiVersion"].as_str().unwrap_or_default();
    if version.starts_with("machineconfiguration.") {
        let data = json!({"config": document.to_string()});
        return json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": data});
    }
    if !version.is_empty() {
        return document;
    }
    let kind = document["kind"].as_str().unwrap_or("NodePool").to_owned();
    let mut spec = json!({"release": {"image": "1.34.3"}, "platform": {"type": "Local"}});
    if kind == "NodePool" {
        spec["clusterName"] = json!("demo");
        spec["management"] = json!({"upgradeType": "Replace"});
    }
    for (field, value) in document["spec"].as_object().into_iter().flatten() {
        spec[field] = value.clone();
    }
    document["apiVersion"] = json!("hypershift.openshift.io/v1beta1");
    (document["kind"], document["metadata"], document["spec"]) = (json!(kind), metadata, spec);
    document
}
