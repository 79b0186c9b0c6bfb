//! The objects of an installation, CRDs aside: the chart's `files/objects.yaml`, with its variables filled in from flags.

use std::collections::BTreeMap;

use anyhow::{Context as _, Result};
use hostel_api::keys;
use k8s_openapi::{ByteString, api::rbac::v1::PolicyRule};
use kube::{
    ResourceExt,
    api::{ApiResource, DynamicObject, GroupVersionKind},
};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    settings::{Settings, as_map},
    shards::{self, Operator},
};
use crate::Controller;

pub const OPERATOR: &str = "hostel-operator";
/// The value of [`keys::MANAGED_BY`] on every part.
pub const MANAGER: &str = "install";
pub const MONITORING_GROUP: &str = "monitoring.coreos.com";
const CREDENTIALS_SECRET: &str = "hostel-oidc-credentials";

const OBJECTS: &str = include_str!("../../../charts/hostel/files/objects.yaml");
const POLICIES: &str = include_str!("../../../charts/hostel/files/policies.yaml");
const RULES: &str = include_str!("../../../charts/hostel/files/rules.yaml");
const ALERTS: &str = include_str!("../../../charts/hostel/files/alerts.yaml");
const DASHBOARD: &str = include_str!("../../../charts/hostel/files/dashboard.json");

pub struct Part {
    pub kind: ApiResource,
    pub object: DynamicObject,
    pub action: Action,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Action {
    Apply,
    /// Left as an earlier run made it.
    Keep,
    /// Removed, if an earlier run made it.
    Delete,
}

impl Part {
    fn new(object: Value, wanted: bool) -> Result<Self> {
        let mut object: DynamicObject = serde_json::from_value(object)?;
        let labels = [
            ("app.kubernetes.io/name", "hostel"),
            (keys::MANAGED_BY, MANAGER),
        ];
        (object.labels_mut()).extend(labels.map(|(key, value)| (key.into(), value.into())));
        let kind = GroupVersionKind::try_from(object.types.as_ref().context("it has no kind")?)?;
        Ok(Self {
            kind: ApiResource::from_gvk(&kind),
            object,
            action: if wanted {
                Action::Apply
            } else {
                Action::Delete
            },
        })
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Entry {
    when: Option<String>,
    object: Value,
}

/// The parts of one list in [`OBJECTS`].
fn listed(list: &str, variables: &Value) -> Result<Vec<Part>> {
    let mut lists: BTreeMap<String, Vec<Entry>> = serde_saphyr::from_str(OBJECTS)?;
    let part = |Entry { when, mut object }| {
        fill_in(&mut object, variables)?;
        Part::new(object, when.is_none_or(|name| variables[name] == true))
    };
    lists.remove(list).into_iter().flatten().map(part).collect()
}

fn fill_in(value: &mut Value, variables: &Value) -> Result<()> {
    match value {
        Value::String(text) if let Some(name) = text.strip_prefix('$') => {
            let found = variables.get(name);
            *value = found
                .with_context(|| format!("no variable {name}"))?
                .clone();
            Ok(())
        }
        Value::Array(items) => items.iter_mut().try_for_each(|it| fill_in(it, variables)),
        Value::Object(fields) => fields
            .values_mut()
            .try_for_each(|it| fill_in(it, variables)),
        _ => Ok(()),
    }
}

/// Helm makes its namespace itself.
pub fn namespace(name: &str) -> Result<Part> {
    let labels = json!({"pod-security.kubernetes.io/enforce": "restricted"});
    let metadata = json!({"name": name, "labels": labels});
    Part::new(
        json!({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata}),
        true,
    )
}

/// Every part that an installation can have, in the order of installing. `credentials` is the text
/// of the file that `settings` names, if it was read.
pub fn all(settings: &Settings, namespace: &str, credentials: Option<&str>) -> Result<Vec<Part>> {
    let rules = Rules::read(settings)?;
    let variables = json!({
        "namespace": namespace,
        "clusterRules": rules.granted(settings, false),
        "namespaceRules": rules.granted(settings, true),
        "runsMachines": settings.operator.runs(Controller::Machines),
        "clusterApiRules": rules.cluster_api,
        "hasBucket": settings.oidc_bucket.is_some(),
        "bucket": settings.oidc_bucket,
        "region": settings.oidc_region,
        "serviceMonitor": settings.service_monitor,
        "alerts": settings.alerts,
        "alertRules": serde_saphyr::from_str::<Value>(ALERTS)?,
        "dashboard": settings.dashboard,
        "dashboardText": DASHBOARD,
        "runsIgnition": settings.operator.runs(Controller::Ignition),
        "ignitionType": settings.service_type(),
        "ignitionAnnotations": as_map(&settings.ignition_service_annotation),
    });
    let mut parts = listed("installation", &variables)?;
    parts.extend(policies(!settings.operator.add_ons_only())?);
    parts.push(credentials_secret(settings, namespace, credentials)?);
    for operator in Operator::all(settings) {
        parts.extend(workload(settings, namespace, operator)?);
    }
    Ok(parts)
}

/// Each admission policy, and then its binding.
pub fn policies(wanted: bool) -> Result<Vec<Part>> {
    let mut parts = Vec::new();
    for (name, policy) in serde_saphyr::from_str::<BTreeMap<String, Value>>(POLICIES)? {
        let variables = json!({"guarded": wanted, "name": name, "policy": policy});
        parts.extend(listed("policy", &variables)?);
    }
    Ok(parts)
}

/// An operator's metrics Service, budget and Deployment.
pub fn workload(settings: &Settings, namespace: &str, operator: Operator) -> Result<Vec<Part>> {
    let mut metrics_labels = json!({"app.kubernetes.io/component": "metrics"});
    if let Operator::Shard(name) = operator {
        metrics_labels[shards::LABEL] = json!(name);
    }
    let mut args = vec![
        "operator".to_owned(),
        format!("--installed-in={namespace}"),
        format!("--lease={namespace}/{}", operator.name()),
        "--metrics-address=0.0.0.0:9000".to_owned(),
    ];
    args.extend(operator.flags(settings)?);
    let mut env = as_map(&settings.env);
    env.entry("HOSTEL_CACHE").or_insert("/var/cache/hostel");
    env.entry("HOSTEL_LOG_FORMAT").or_insert("json");
    let stored = (settings.oidc_credentials.as_ref()).map(|_| CREDENTIALS_SECRET);
    let credentials = settings.oidc_secret.as_deref().or(stored).map(|name| {
        env.entry("AWS_SHARED_CREDENTIALS_FILE")
            .or_insert("/etc/aws/credentials");
        let items = json!([{"key": credentials_key(settings), "path": "credentials"}]);
        json!({"sources": [{"secret": {"name": name, "items": items}}]})
    });
    let env = (env.iter()).map(|(name, value)| json!({"name": name, "value": value}));
    let variables = json!({
        "name": operator.name(),
        "namespace": namespace,
        "podLabels": operator.pod_labels(),
        "metricsLabels": metrics_labels,
        "replicas": settings.replicas.unwrap_or(2),
        "image": settings.operator.image,
        "imagePullPolicy": settings.image_pull_policy.as_deref().unwrap_or("IfNotPresent"),
        "args": args,
        "env": Vec::from_iter(env),
        // The server does not keep an empty list, so applying one would always be a change.
        "credentials": credentials.unwrap_or_else(|| json!({})),
    });
    listed("operator", &variables)
}

/// Rules that some controllers need, in the whole cluster or in hostel's namespace.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Grant {
    /// Empty for all.
    #[serde(default)]
    controllers: Vec<Controller>,
    #[serde(default)]
    namespaced: bool,
    rules: Vec<PolicyRule>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Rules {
    operator: Vec<Grant>,
    cluster_api: Vec<PolicyRule>,
}

impl Rules {
    fn read(settings: &Settings) -> Result<Self> {
        let mut all: Self = serde_saphyr::from_str(RULES)?;
        let rules = all.operator.iter_mut().flat_map(|grant| &mut grant.rules);
        // Each operator has a Lease of its own name.
        for names in rules.filter_map(|rule| rule.resource_names.as_mut()) {
            if *names == [OPERATOR] {
                *names = Operator::all(settings).map(Operator::name).collect();
            }
        }
        Ok(all)
    }

    fn granted(&self, settings: &Settings, namespaced: bool) -> Vec<&PolicyRule> {
        let runs = |controller: &Controller| settings.operator.runs(*controller);
        let grants = self.operator.iter().filter(|grant| {
            grant.namespaced == namespaced
                && (grant.controllers.is_empty() || grant.controllers.iter().any(runs))
        });
        grants.flat_map(|grant| &grant.rules).collect()
    }
}

fn credentials_key(settings: &Settings) -> &str {
    let own = settings
        .oidc_secret
        .as_ref()
        .and(settings.oidc_secret_key.as_deref());
    own.unwrap_or("credentials")
}

/// The chart takes no credentials, only the name of a Secret.
fn credentials_secret(settings: &Settings, namespace: &str, text: Option<&str>) -> Result<Part> {
    let secret = json!({
        "apiVersion": "v1", "kind": "Secret",
        "metadata": {"name": CREDENTIALS_SECRET, "namespace": namespace},
        "data": {credentials_key(settings): ByteString(text.unwrap_or_default().into())},
    });
    let mut part = Part::new(secret, settings.oidc_credentials.is_some())?;
    if part.action == Action::Apply && text.is_none() {
        part.action = Action::Keep;
    }
    Ok(part)
}
