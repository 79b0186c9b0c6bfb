//! The CustomResourceDefinitions that hostel installs.

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::{
    CustomResourceColumnDefinition as Column, CustomResourceDefinition, JSONSchemaProps,
    JSONSchemaPropsOrArray, JSONSchemaPropsOrBool, ValidationRule,
};
use kube::CustomResourceExt;

use crate::{aws_machine, capi, hosted_cluster::HostedCluster, infra, node_pool::NodePool};
use crate::{capacity_policy::CapacityPolicy, cluster_policy::ClusterPolicy, numa, tuned};

/// The definitions that a management cluster needs.
pub fn management() -> Vec<CustomResourceDefinition> {
    let mut crds = vec![
        hosted_cluster(),
        node_pool(),
        capacity_policy(),
        cluster_policy(),
    ];
    crds.extend(capi::crds());
    let providers = infra::crds()
        .into_iter()
        .chain(aws_machine::crds())
        .chain([capi::HostelControlPlane::crd()]);
    crds.extend(providers.map(with_contract));
    crds
}

/// Cluster API follows references only to kinds that say which of their versions meets its contract.
fn with_contract(mut crd: CustomResourceDefinition) -> CustomResourceDefinition {
    let versions: Vec<_> = crd.spec.versions.iter().map(|it| &*it.name).collect();
    let labels = crd.metadata.labels.get_or_insert_default();
    labels.insert("cluster.x-k8s.io/v1beta2".to_owned(), versions.join("_"));
    crd
}

/// The definitions that every hosted cluster gets.
pub fn hosted() -> Vec<CustomResourceDefinition> {
    let mut crds = tuned::crds();
    crds.extend(numa::crds());
    crds
}

pub fn node_pool() -> CustomResourceDefinition {
    let columns = vec![
        column("Cluster", "string", ".spec.clusterName"),
        column("Desired Nodes", "integer", ".spec.replicas"),
        column("Current Nodes", "integer", ".status.replicas"),
        condition("Autoscaling", "AutoscalingEnabled", "status"),
        condition("Autorepair", "AutorepairEnabled", "status"),
        column("Version", "string", ".status.version"),
        condition("UpdatingVersion", "UpdatingVersion", "status"),
        condition("UpdatingConfig", "UpdatingConfig", "status"),
        condition("Message", "Ready", "message"),
    ];
    let name = (
        "size(self.metadata.name) <= 63",
        "metadata.name must have at most 63 characters, because it becomes a label of the pool's nodes",
    );
    generate::<NodePool>(columns, Some(name))
}

pub fn capacity_policy() -> CustomResourceDefinition {
    let columns = vec![
        column("Cluster", "string", ".spec.clusterName"),
        column("Nodes", "integer", ".status.nodes"),
        column("Max Nodes", "integer", ".spec.maxNodes"),
        condition("Ready", "Ready", "status"),
        condition("Message", "Ready", "message"),
    ];
    let name = (
        "size(self.metadata.name) <= 63",
        "metadata.name must have at most 63 characters, because it becomes a label of pools",
    );
    generate::<CapacityPolicy>(columns, Some(name))
}

pub fn cluster_policy() -> CustomResourceDefinition {
    let columns = vec![
        column("Backup", "string", ".spec.backup.schedule"),
        column("Wave", "integer", ".spec.upgrade.maxConcurrent"),
        column("Sleep", "string", ".spec.sleep.afterIdle"),
    ];
    generate::<ClusterPolicy>(columns, None)
}

pub fn hosted_cluster() -> CustomResourceDefinition {
    let completed = r#".status.version.history[?(@.state=="Completed")].version"#;
    let columns = vec![
        column("Version", "string", completed),
        column("KubeConfig", "string", ".status.kubeconfig.name"),
        column("Progress", "string", ".status.version.history[0].state"),
        condition("Available", "Available", "status"),
        condition("Progressing", "Progressing", "status"),
        condition("Message", "Available", "message"),
    ];
    let name = (
        "size(self.metadata.name) <= 63 && !self.metadata.name.contains('.')",
        "metadata.name must have at most 63 characters and no dots, because it becomes a label and the clusterName of pools",
    );
    generate::<HostedCluster>(columns, Some(name))
}

/// The definition of `K`, with printer columns and a CEL rule and message about the whole object.
pub(crate) fn generate<K: CustomResourceExt>(
    columns: Vec<Column>,
    rule: Option<(&str, &str)>,
) -> CustomResourceDefinition {
    let mut crd = K::crd();
    for version in &mut crd.spec.versions {
        version.additional_printer_columns = (!columns.is_empty()).then(|| columns.clone());
        let schema = version.schema.as_mut();
        let Some(schema) = schema.and_then(|s| s.open_api_v3_schema.as_mut()) else {
            continue;
        };
        forbid_null(schema);
        schema.x_kubernetes_validations = rule.map(|(rule, message)| {
            vec![ValidationRule {
                rule: rule.to_owned(),
                message: Some(message.to_owned()),
                ..Default::default()
            }]
        });
    }
    crd
}

/// `Option` fields come out nullable. The API server would store their nulls, skip their defaults
/// and show them to CEL as present; otherwise it treats a null as an absent field.
fn forbid_null(schema: &mut JSONSchemaProps) {
    schema.nullable = None;
    if let Some(values) = &mut schema.enum_ {
        values.retain(|value| !value.0.is_null());
    }
    (schema.properties.iter_mut())
        .flat_map(|properties| properties.values_mut())
        .for_each(forbid_null);
    if let Some(JSONSchemaPropsOrArray::Schema(items)) = &mut schema.items {
        forbid_null(items);
    }
    if let Some(JSONSchemaPropsOrBool::Schema(values)) = &mut schema.additional_properties {
        forbid_null(values);
    }
}

fn column(name: &str, type_: &str, json_path: &str) -> Column {
    Column {
        name: name.to_owned(),
        type_: type_.to_owned(),
        json_path: json_path.to_owned(),
        ..Default::default()
    }
}

fn condition(name: &str, condition: &str, field: &str) -> Column {
    let path = format!(r#".status.conditions[?(@.type=="{condition}")].{field}"#);
    column(name, "string", &path)
}
