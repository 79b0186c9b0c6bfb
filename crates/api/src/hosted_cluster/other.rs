//! Schemas of the fields that hostel validates and stores untyped. It acts on few of them.
#![expect(dead_code, reason = "only the schemas of these types are used")]

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde_json::{Value, json};

use super::AvailabilityPolicy;
use crate::{
    common::{Opaque, ReleaseRef},
    schema::{LABEL_KEY, Rules, rules},
};

const DEFAULT_CATALOG_PLACEMENT: &str = "management";
const DEFAULT_INFRASTRUCTURE_POLICY: &str = "SingleReplica";
const DEFAULT_SCALING: &str = "ScaleUpAndScaleDown";

/// Whether a field is empty or holds what the schema filled in, so that ignoring it surprises nobody.
pub(super) fn asks_for_nothing(name: &str, value: &Value) -> bool {
    match (name, value) {
        (_, Value::Null | Value::Bool(false)) => true,
        (_, Value::Array(items)) => items.is_empty(),
        (_, Value::Object(fields)) => (fields.iter()).all(|(name, v)| asks_for_nothing(name, v)),
        ("olmCatalogPlacement", _) => value == DEFAULT_CATALOG_PLACEMENT,
        ("infrastructureAvailabilityPolicy", _) => value == DEFAULT_INFRASTRUCTURE_POLICY,
        _ => value == "",
    }
}

/// The paths of the settings in `spec.autoscaling` that the autoscaler does not follow.
pub(super) fn ignored_autoscaling(settings: &Value) -> impl Iterator<Item = String> {
    const IGNORED: [&str; 4] = [
        "balancingIgnoredLabels",
        "expanders",
        "maxFreeDifferenceRatioPercent",
        "maxPodGracePeriod",
    ];
    IGNORED
        .into_iter()
        .filter(|name| !asks_for_nothing(name, &settings[name]))
        .filter(|name| *name != "expanders" || settings[name] != json!(["LeastWaste"]))
        .map(|name| format!("spec.autoscaling.{name}"))
}

/// Empty, one label, or a name with a top-level domain.
pub(super) fn domain_name() -> Rules {
    rules()
        .max_length(253)
        .pattern("^([-A-Za-z0-9]*|([-A-Za-z0-9]+[.])+[A-Za-z]{2,})$")
}

#[derive(JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(super) struct OtherSpec {
    /// Not acted on.
    auto_node: Option<Opaque>,
    /// How pools with autoScaling grow and shrink.
    autoscaling: Option<Autoscaling>,
    /// Not acted on.
    #[schemars(transform = rules().default_to(json!({})).immutable())]
    capabilities: Option<Capabilities>,
    /// Not acted on.
    #[schemars(transform = rules().length(1, 100))]
    channel: Option<String>,
    /// Not acted on.
    control_plane_release: Option<ReleaseRef>,
    /// Not acted on.
    dns: Option<Dns>,
    /// Not acted on.
    #[schemars(transform = rules().default_to(DEFAULT_INFRASTRUCTURE_POLICY))]
    infrastructure_availability_policy: Option<AvailabilityPolicy>,
    /// Further labels of the control plane's pods.
    #[schemars(transform = rules().set("maxProperties", 20))]
    labels: Option<BTreeMap<String, String>>,
    /// Not acted on.
    #[schemars(transform = rules().set("minProperties", 1))]
    monitoring: Option<Monitoring>,
    /// The labels of the nodes that may run the control plane's pods.
    #[schemars(transform = rules().set("maxProperties", 20))]
    node_selector: Option<BTreeMap<String, String>>,
    /// Not acted on.
    #[schemars(transform = rules()
        .default_to(DEFAULT_CATALOG_PLACEMENT)
        .one_of(&["management", "guest"])
        .immutable()
    )]
    olm_catalog_placement: Option<String>,
    /// Not acted on.
    operator_configuration: Option<Opaque>,
    /// The taints that the control plane's pods tolerate.
    #[schemars(transform = rules().max_items(25))]
    tolerations: Option<Vec<Toleration>>,
    /// Not acted on.
    #[schemars(transform = rules().rule("isURL(self)", "must be an absolute URL"))]
    update_service: Option<String>,
}

#[derive(JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(super) struct OtherConfiguration {
    /// The API server's audit profile, certificates, client authorities, TLS profile and CORS origins.
    api_server: Option<Opaque>,
    /// The OpenID Connect providers that users sign in with.
    authentication: Option<Opaque>,
    /// The feature gates of the control plane, under customNoUpgrade.
    feature_gate: Option<Opaque>,
    /// Not acted on.
    image: Option<Opaque>,
    /// Not acted on.
    ingress: Option<Opaque>,
    /// Not acted on.
    network: Option<Opaque>,
    /// Not acted on.
    oauth: Option<Opaque>,
    /// Not acted on.
    operatorhub: Option<Opaque>,
    /// Not acted on.
    scheduler: Option<Opaque>,
}

#[derive(JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(super) struct OtherAws {
    /// Not acted on.
    #[schemars(transform = rules().max_items(25).each(rules().max_length(255)))]
    additional_allowed_principals: Option<Vec<String>>,
    /// Not acted on.
    #[schemars(transform = rules().default_to(false))]
    multi_arch: Option<bool>,
    /// Not acted on.
    #[serde(rename = "sharedVPC")]
    shared_vpc: Option<SharedVpc>,
    /// Not acted on.
    #[serde(rename = "terminationHandlerQueueURL")]
    #[schemars(transform = rules().max_length(512).pattern(
        "^https://sqs[.][-a-z0-9]+[.]amazonaws[.]com/[0-9]{12}/[-A-Za-z0-9_]+([.]fifo)?$"
    ))]
    termination_handler_queue_url: Option<String>,
}

/// A reference that must have a name, if only an empty one.
#[derive(JsonSchema)]
pub(super) struct NamedRef {
    /// The object's name.
    name: String,
}

#[derive(JsonSchema)]
struct SharedVpc {
    #[serde(rename = "localZoneID")]
    #[schemars(transform = rules().max_length(32))]
    local_zone_id: String,
    #[serde(rename = "rolesRef")]
    roles: SharedVpcRoles,
}

#[derive(JsonSchema)]
struct SharedVpcRoles {
    #[serde(rename = "controlPlaneARN")]
    #[schemars(transform = role_arn())]
    control_plane: String,
    #[serde(rename = "ingressARN")]
    #[schemars(transform = role_arn())]
    ingress: String,
}

fn role_arn() -> Rules {
    rules()
        .max_length(2048)
        .pattern("^arn:aws(-cn|-us-gov)?:iam::[0-9]{12}:role/.*$")
}

#[derive(JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(transform = rules().rule(
    "!(self.scaling == 'ScaleUpOnly' && has(self.scaleDown))",
    "scaleDown cannot be used with scaling ScaleUpOnly",
))]
struct Autoscaling {
    #[schemars(transform = rules().max_items(64).each(rules().max_length(317).pattern(LABEL_KEY)))]
    balancing_ignored_labels: Option<Vec<String>>,
    #[schemars(transform = rules()
        .set("minItems", 1)
        .max_items(3)
        .each(rules().one_of(&["LeastWaste", "Priority", "Random"]))
    )]
    expanders: Option<Vec<String>>,
    #[schemars(transform = rules().between(0, 100))]
    max_free_difference_ratio_percent: Option<i32>,
    #[schemars(transform = rules().max_length(100).pattern("^([0-9]+([.][0-9]+)?([nuµm]?s|m|h))+$"))]
    max_node_provision_time: Option<String>,
    #[schemars(transform = rules().at_least(0))]
    max_nodes_total: Option<i32>,
    #[schemars(transform = rules().at_least(0))]
    max_pod_grace_period: Option<i32>,
    pod_priority_threshold: Option<i32>,
    scale_down: Option<ScaleDown>,
    #[schemars(transform = rules().default_to(DEFAULT_SCALING).one_of(&[DEFAULT_SCALING, "ScaleUpOnly"]))]
    scaling: Option<String>,
}

#[derive(JsonSchema)]
#[serde(rename_all = "camelCase")]
struct ScaleDown {
    #[schemars(transform = up_to_a_day())]
    delay_after_add_seconds: Option<i32>,
    #[schemars(transform = up_to_a_day())]
    delay_after_delete_seconds: Option<i32>,
    #[schemars(transform = up_to_a_day())]
    delay_after_failure_seconds: Option<i32>,
    #[schemars(transform = up_to_a_day())]
    unneeded_duration_seconds: Option<i32>,
    #[schemars(transform = rules().between(0, 100))]
    utilization_threshold_percent: Option<i32>,
}

fn up_to_a_day() -> Rules {
    rules().between(0, 24 * 60 * 60)
}

#[derive(JsonSchema)]
#[schemars(transform = rules().rule(
    "!(has(self.enabled) && has(self.disabled) && self.enabled.exists(name, name in self.disabled))",
    "a capability cannot be both enabled and disabled",
))]
struct Capabilities {
    #[schemars(transform = capability_names().rule(
        "'Console' in self || !('Ingress' in self)",
        "Ingress can only be disabled together with Console",
    ))]
    disabled: Option<Vec<String>>,
    #[schemars(transform = capability_names())]
    enabled: Option<Vec<String>>,
}

fn capability_names() -> Rules {
    rules().max_items(25).each(rules().one_of(&[
        "baremetal",
        "Console",
        "ImageRegistry",
        "Ingress",
        "Insights",
        "NodeTuning",
        "openshift-samples",
    ]))
}

#[derive(JsonSchema)]
#[serde(rename_all = "camelCase")]
struct Dns {
    #[schemars(transform = domain_name().set_once())]
    base_domain: String,
    #[schemars(transform = domain_name().immutable())]
    base_domain_prefix: Option<String>,
    #[serde(rename = "privateZoneID")]
    #[schemars(transform = rules().length(1, 265).immutable())]
    private_zone_id: Option<String>,
    #[serde(rename = "publicZoneID")]
    #[schemars(transform = rules().length(1, 258).immutable())]
    public_zone_id: Option<String>,
}

#[derive(JsonSchema)]
#[serde(rename_all = "camelCase")]
struct Monitoring {
    metrics_forwarding: Option<MetricsForwarding>,
    #[schemars(transform = metrics_set())]
    metrics_set: Option<String>,
}

#[derive(JsonSchema)]
#[serde(rename_all = "camelCase")]
struct MetricsForwarding {
    #[schemars(transform = metrics_set())]
    metrics_set: Option<String>,
    #[schemars(transform = rules().one_of(&["Forward", "None"]))]
    mode: String,
}

fn metrics_set() -> Rules {
    rules().one_of(&["All", "SRE", "Telemetry"])
}

#[derive(JsonSchema)]
#[serde(rename_all = "camelCase")]
struct Toleration {
    effect: Option<String>,
    key: Option<String>,
    operator: Option<String>,
    toleration_seconds: Option<i64>,
    value: Option<String>,
}
