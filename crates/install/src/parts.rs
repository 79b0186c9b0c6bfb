//! The objects of an installation, CRDs aside. The chart's templates make the same, and share the
//! files that are read here.

use anyhow::Result;
use hostel_api::keys;
use k8s_openapi::{
    ByteString,
    api::{
        apps::v1::Deployment,
        core::v1::{ConfigMap, Namespace, Secret, Service, ServiceAccount},
        policy::v1::PodDisruptionBudget,
        rbac::v1::{ClusterRole, ClusterRoleBinding, PolicyRule, Role, RoleBinding},
    },
};
use kube::{
    Resource,
    api::{ApiResource, DynamicObject, GroupVersionKind},
};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    policies,
    settings::{Settings, as_map},
    shards::{self, Operator},
};
use crate::{Controller, ignition};

pub const OPERATOR: &str = "hostel-operator";
/// The value of [`keys::MANAGED_BY`] on every part.
pub const MANAGER: &str = "install";
pub const MONITORING_GROUP: &str = "monitoring.coreos.com";
const CREDENTIALS_SECRET: &str = "hostel-oidc-credentials";
const METRICS_PORT: u16 = 9000;
const CACHE: &str = "/var/cache/hostel";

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
    /// `body` is the object without its kind; its metadata, if any, is added to.
    pub(super) fn new(
        kind: ApiResource,
        namespace: Option<&str>,
        name: &str,
        mut body: Value,
    ) -> Result<Self> {
        body["apiVersion"] = json!(kind.api_version);
        body["kind"] = json!(kind.kind);
        let metadata = &mut body["metadata"];
        metadata["name"] = json!(name);
        metadata["namespace"] = json!(namespace);
        metadata["labels"]["app.kubernetes.io/name"] = json!("hostel");
        metadata["labels"][keys::MANAGED_BY] = json!(MANAGER);
        Ok(Self {
            kind,
            object: serde_json::from_value(body)?,
            action: Action::Apply,
        })
    }

    fn when(mut self, wanted: bool) -> Self {
        if !wanted {
            self.action = Action::Delete;
        }
        self
    }
}

pub(super) fn kind<K: Resource<DynamicType = ()>>() -> ApiResource {
    ApiResource::erase::<K>(&())
}

fn monitoring_kind(kind: &str) -> ApiResource {
    ApiResource::from_gvk(&GroupVersionKind::gvk(MONITORING_GROUP, "v1", kind))
}

pub fn namespace(name: &str) -> Result<Part> {
    let labels = json!({"pod-security.kubernetes.io/enforce": "restricted"});
    Part::new(
        kind::<Namespace>(),
        None,
        name,
        json!({"metadata": {"labels": labels}}),
    )
}

/// Every part that an installation can have, in the order of installing. `credentials` is the text
/// of the file that `settings` names, if it was read.
pub fn all(settings: &Settings, namespace: &str, credentials: Option<&str>) -> Result<Vec<Part>> {
    let mut parts = access(settings, namespace)?;
    // Beside HyperShift the clusters and machines are its own.
    let guarded = !settings.operator.add_ons_only();
    parts.extend(
        policies::parts()?
            .into_iter()
            .map(|part| part.when(guarded)),
    );
    parts.extend(aws(settings, namespace, credentials)?);
    parts.extend(monitoring(settings, namespace)?);
    let mut service = json!({"spec": {
        "type": settings.service_type(),
        "selector": Operator::First.pod_labels(),
        "ports": [{"name": "https", "port": 443, "targetPort": "ignition"}],
    }});
    if !settings.ignition_service_annotation.is_empty() {
        service["metadata"]["annotations"] = json!(as_map(&settings.ignition_service_annotation));
    }
    let service = Part::new(
        kind::<Service>(),
        Some(namespace),
        ignition::SERVICE,
        service,
    )?;
    parts.push(service.when(settings.operator.runs(Controller::Ignition)));
    for operator in Operator::all(settings) {
        parts.extend(workload(settings, namespace, operator)?);
    }
    Ok(parts)
}

/// An operator's metrics Service, budget and Deployment.
pub fn workload(settings: &Settings, namespace: &str, operator: Operator) -> Result<[Part; 3]> {
    let pods = operator.pod_labels();
    let mut service = json!({
        "metadata": {"labels": metrics_labels()},
        "spec": {
            "clusterIP": "None",
            "selector": pods,
            "ports": [{"name": "metrics", "port": METRICS_PORT, "targetPort": "metrics"}],
        },
    });
    if let Operator::Shard(name) = operator {
        service["metadata"]["labels"][shards::LABEL] = json!(name);
    }
    let budget = json!({"spec": {"maxUnavailable": 1, "selector": {"matchLabels": pods}}});
    let part = |kind, body| Part::new(kind, Some(namespace), &operator.name(), body);
    Ok([
        part(kind::<Service>(), service)?,
        part(kind::<PodDisruptionBudget>(), budget)?,
        part(
            kind::<Deployment>(),
            deployment(settings, namespace, operator)?,
        )?,
    ])
}

fn metrics_labels() -> Value {
    json!({"app.kubernetes.io/component": "metrics"})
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

fn access(settings: &Settings, namespace: &str) -> Result<Vec<Part>> {
    let mut all: Rules = serde_saphyr::from_str(RULES)?;
    let rules = all.operator.iter_mut().flat_map(|grant| &mut grant.rules);
    // Each operator has a Lease of its own name.
    for names in rules.filter_map(|rule| rule.resource_names.as_mut()) {
        if *names == [OPERATOR] {
            *names = Operator::all(settings).map(Operator::name).collect();
        }
    }
    let runs = |controller: &Controller| settings.operator.runs(*controller);
    let role = |namespaced: bool| {
        let grants = all.operator.iter().filter(|grant| {
            grant.namespaced == namespaced
                && (grant.controllers.is_empty() || grant.controllers.iter().any(runs))
        });
        json!({"rules": grants.flat_map(|grant| &grant.rules).collect::<Vec<_>>()})
    };
    let binding = |role: &str| {
        json!({
            "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": role, "name": OPERATOR},
            "subjects": [{"kind": "ServiceAccount", "name": OPERATOR, "namespace": namespace}],
        })
    };
    let for_cluster_api = json!({
        "metadata": {"labels": {"cluster.x-k8s.io/aggregate-to-manager": "true"}},
        "rules": all.cluster_api,
    });
    let here = Some(namespace);
    Ok(vec![
        // First in and last out, since it tells later runs where hostel is installed.
        Part::new(kind::<ClusterRole>(), None, OPERATOR, role(false))?,
        Part::new(
            kind::<ClusterRoleBinding>(),
            None,
            OPERATOR,
            binding("ClusterRole"),
        )?,
        Part::new(
            kind::<ClusterRole>(),
            None,
            "hostel-for-cluster-api",
            for_cluster_api,
        )?
        .when(runs(&Controller::Machines)),
        Part::new(kind::<ServiceAccount>(), here, OPERATOR, json!({}))?,
        Part::new(kind::<Role>(), here, OPERATOR, role(true))?,
        Part::new(kind::<RoleBinding>(), here, OPERATOR, binding("Role"))?,
    ])
}

fn credentials_key(settings: &Settings) -> &str {
    let own = settings
        .oidc_secret
        .as_ref()
        .and(settings.oidc_secret_key.as_deref());
    own.unwrap_or("credentials")
}

fn aws(settings: &Settings, namespace: &str, credentials: Option<&str>) -> Result<[Part; 2]> {
    let bucket = json!({"data": {"name": settings.oidc_bucket, "region": settings.oidc_region}});
    let (public, name) = (Some("kube-public"), "oidc-storage-provider-s3-config");
    let bucket = Part::new(kind::<ConfigMap>(), public, name, bucket)?;
    let file = ByteString(credentials.unwrap_or_default().into());
    let secret = json!({"data": {credentials_key(settings): file}});
    let mut secret = Part::new(
        kind::<Secret>(),
        Some(namespace),
        CREDENTIALS_SECRET,
        secret,
    )?;
    if credentials.is_none() {
        secret.action = Action::Keep;
    }
    Ok([
        bucket.when(settings.oidc_bucket.is_some()),
        secret.when(settings.oidc_credentials.is_some()),
    ])
}

fn monitoring(settings: &Settings, namespace: &str) -> Result<[Part; 3]> {
    let part = |kind, name, body| Part::new(kind, Some(namespace), name, body);
    // The label `namespace` of a metric is that of the cluster or pool that it is about.
    let monitor = json!({"spec": {
        "selector": {"matchLabels": metrics_labels()},
        "endpoints": [{"port": "metrics", "honorLabels": true}],
    }});
    let alerts = json!({"spec": serde_saphyr::from_str::<Value>(ALERTS)?});
    let dashboard = json!({
        "metadata": {"labels": {"grafana_dashboard": "1"}},
        "data": {"hostel.json": DASHBOARD},
    });
    Ok([
        part(monitoring_kind("ServiceMonitor"), OPERATOR, monitor)?.when(settings.service_monitor),
        part(monitoring_kind("PrometheusRule"), OPERATOR, alerts)?.when(settings.alerts),
        part(kind::<ConfigMap>(), "hostel-dashboard", dashboard)?.when(settings.dashboard),
    ])
}

fn deployment(settings: &Settings, namespace: &str, operator: Operator) -> Result<Value> {
    let labels = operator.pod_labels();
    let mut args = vec![
        "operator".to_owned(),
        format!("--installed-in={namespace}"),
        format!("--lease={namespace}/{}", operator.name()),
        format!("--metrics-address=0.0.0.0:{METRICS_PORT}"),
    ];
    args.extend(operator.flags(settings)?);
    let mut env = as_map(&settings.env);
    env.entry("HOSTEL_CACHE").or_insert(CACHE);
    env.entry("HOSTEL_LOG_FORMAT").or_insert("json");
    // For the programs that the Ignition server hands to cloud machines, and for unpacking them.
    let mut volumes = vec![
        json!({"name": "scratch", "emptyDir": {}}),
        json!({"name": "cache", "emptyDir": {}}),
    ];
    let mut mounts = vec![
        json!({"name": "scratch", "mountPath": "/tmp"}),
        json!({"name": "cache", "mountPath": CACHE}),
    ];
    let stored = settings
        .oidc_credentials
        .as_ref()
        .map(|_| CREDENTIALS_SECRET);
    if let Some(secret) = settings.oidc_secret.as_deref().or(stored) {
        let items = json!([{"key": credentials_key(settings), "path": "credentials"}]);
        volumes.push(json!({"name": "aws", "secret": {"secretName": secret, "items": items}}));
        mounts.push(json!({"name": "aws", "mountPath": "/etc/aws", "readOnly": true}));
        env.entry("AWS_SHARED_CREDENTIALS_FILE")
            .or_insert("/etc/aws/credentials");
    }
    let env: Vec<_> = env
        .iter()
        .map(|(name, value)| json!({"name": name, "value": value}))
        .collect();
    let probe = |path: &str, period: u8, failures: u8| {
        json!({
            "httpGet": {"path": path, "port": "metrics"},
            "periodSeconds": period, "timeoutSeconds": 5, "failureThreshold": failures,
        })
    };
    let container = json!({
        "name": "operator",
        "image": settings.operator.image,
        "imagePullPolicy": settings.image_pull_policy.as_deref().unwrap_or("IfNotPresent"),
        "args": args,
        "env": env,
        "ports": [
            {"name": "metrics", "containerPort": METRICS_PORT},
            {"name": "ignition", "containerPort": ignition::CONTAINER_PORT},
        ],
        "livenessProbe": probe("/healthz", 20, 6),
        "readinessProbe": probe("/readyz", 5, 3),
        "resources": {"requests": {"cpu": "50m", "memory": "128Mi"}},
        "securityContext": {
            "allowPrivilegeEscalation": false,
            "capabilities": {"drop": ["ALL"]},
            "readOnlyRootFilesystem": true,
        },
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "volumeMounts": mounts,
    });
    let spread = json!({
        "maxSkew": 1,
        "topologyKey": "kubernetes.io/hostname",
        "whenUnsatisfiable": "ScheduleAnyway",
        "labelSelector": {"matchLabels": labels},
    });
    // The user is the image's, so that a cluster that assigns users may.
    let security = json!({"runAsNonRoot": true, "seccompProfile": {"type": "RuntimeDefault"}});
    Ok(json!({"spec": {
        "replicas": settings.replicas.unwrap_or(2),
        "selector": {"matchLabels": labels},
        "strategy": {"type": "RollingUpdate", "rollingUpdate": {"maxSurge": 1, "maxUnavailable": 0}},
        "template": {
            "metadata": {"labels": labels},
            "spec": {
                "serviceAccountName": OPERATOR,
                "enableServiceLinks": false,
                "securityContext": security,
                "topologySpreadConstraints": [spread],
                "containers": [container],
                "volumes": volumes,
            },
        },
    }}))
}
