//! What the API server would make of a NodePool or a HostedCluster, worked out from their CRDs.

mod structure;

use std::{collections::HashMap, sync::LazyLock};

use hostel_api::{
    crds,
    name_syntax::{is_label_value, is_qualified_name, is_subdomain},
};
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube_cel::{CompiledSchema, Validator};
use regex::Regex;
use serde_json::Value;

/// Defaults and validates objects of one kind.
pub struct Admission {
    schema: Value,
    patterns: HashMap<String, Regex>,
    rules: CompiledSchema,
    validator: Validator,
}

impl Admission {
    pub fn node_pools() -> &'static Self {
        static POOLS: LazyLock<Admission> = LazyLock::new(|| Admission::new(&crds::node_pool()));
        &POOLS
    }

    pub fn hosted_clusters() -> &'static Self {
        static CLUSTERS: LazyLock<Admission> =
            LazyLock::new(|| Admission::new(&crds::hosted_cluster()));
        &CLUSTERS
    }

    pub fn cluster_policies() -> &'static Self {
        static POLICIES: LazyLock<Admission> =
            LazyLock::new(|| Admission::new(&crds::cluster_policy()));
        &POLICIES
    }

    fn new(crd: &CustomResourceDefinition) -> Self {
        let version = crd.spec.versions.first();
        let schema = version.and_then(|v| v.schema.as_ref()?.open_api_v3_schema.as_ref());
        let schema = serde_json::to_value(schema).unwrap_or_default();
        Self {
            patterns: structure::patterns(&schema),
            rules: kube_cel::compile_schema(&schema),
            validator: Validator::new(),
            schema,
        }
    }

    /// Drops nulls and fills in defaults.
    pub fn default(&self, object: &mut Value) {
        structure::default(&self.schema, object);
    }

    /// [`Self::default`], also inside the sections that `object` leaves out.
    pub(crate) fn with_all_defaults(&self, object: &Value) -> Value {
        let mut object = object.clone();
        structure::open_sections(&self.schema, &mut object);
        self.default(&mut object);
        object
    }

    /// Why a defaulted object would be refused, as new or as an update of `old`. Empty if it is fine.
    pub fn problems(&self, object: &Value, old: Option<&Value>) -> Vec<String> {
        let mut problems = structure::problems(&self.schema, &self.patterns, object);
        problems.extend(metadata_problems(object));
        if !problems.is_empty() {
            // The CEL rules assume the right types and required fields.
            return problems;
        }
        let verdict = self.validator.validate_compiled(&self.rules, object, old);
        let errors = verdict.err().map(|errors| errors.into_vec());
        (errors.into_iter().flatten())
            .map(|error| match error.field_path.as_str() {
                "" => error.message,
                path => format!("{path}: {}", error.message),
            })
            .collect()
    }
}

/// Why a ConfigMap or a Secret would be refused, as far as their types do not tell.
pub(crate) fn core_problems(object: &Value) -> Vec<String> {
    let own: &[&str] = match object["kind"].as_str() {
        Some("Secret") => &["stringData", "type"],
        _ => &["binaryData"],
    };
    let known = [
        &["apiVersion", "kind", "metadata", "data", "immutable"],
        own,
    ]
    .concat();
    let fields = object
        .as_object()
        .into_iter()
        .flatten()
        .map(|(name, _)| name);
    let unknown = fields.filter(|name| !known.contains(&name.as_str()));
    let unknown = unknown.map(|name| {
        format!(
            "{name}: unknown field; the known ones are {}",
            known.join(", ")
        )
    });
    unknown.chain(metadata_problems(object)).collect()
}

fn metadata_problems(object: &Value) -> Vec<String> {
    let (metadata, mut problems) = (&object["metadata"], Vec::new());
    for field in ["name", "namespace"] {
        if metadata[field].as_str().is_some_and(|it| !is_subdomain(it)) {
            problems.push(format!(
                "metadata.{field}: use lowercase letters, digits and, between them, dashes"
            ));
        }
    }
    for (key, value) in metadata["labels"].as_object().into_iter().flatten() {
        if !is_qualified_name(key) || value.as_str().is_some_and(|it| !is_label_value(it)) {
            problems.push(format!("metadata.labels.{key}: use up to 63 letters, digits and, between them, dashes, dots and underscores"));
        }
    }
    problems
}
