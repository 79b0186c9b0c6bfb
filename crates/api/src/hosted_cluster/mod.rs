//! HostedCluster: a Kubernetes control plane that runs as a guest of the management cluster.

pub mod configuration;
pub mod controls;
mod etcd;
mod networking;
mod other;
mod platform;
pub mod policies;
pub mod recovery;
pub mod sleep;
mod status;

use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;

pub use self::{etcd::*, networking::*, platform::*, status::*};
pub use crate::common::{LocalRef, Opaque, OtherFields, PlatformType, ReleaseRef};
use crate::{
    common::{paused_until, referenced_name},
    schema::{DNS_LABEL, Rules, rules},
};

pub const DEFAULT_ISSUER_URL: &str = "https://kubernetes.default.svc";

/// What the cluster should be.
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "hypershift.openshift.io",
    version = "v1beta1",
    kind = "HostedCluster",
    doc = "A Kubernetes control plane that runs as a guest of the management cluster.",
    namespaced,
    status = "HostedClusterStatus",
    derive = "Default",
    derive = "PartialEq",
    shortname = "hc",
    shortname = "hcs"
)]
#[serde(rename_all = "camelCase")]
#[schemars(transform = spec_rules())]
pub struct HostedClusterSpec {
    /// The Kubernetes release of the control plane.
    pub release: ReleaseRef,
    /// Where the cluster's machines come from.
    pub platform: ClusterPlatform,
    /// Names the cluster's infrastructure. Generated if absent.
    #[serde(rename = "infraID", skip_serializing_if = "Option::is_none")]
    #[schemars(transform = rules().length(1, 63).pattern(DNS_LABEL).immutable())]
    pub infra_id: Option<String>,
    /// A UUID that identifies the cluster. Generated if absent.
    #[serde(rename = "clusterID", skip_serializing_if = "Option::is_none")]
    #[schemars(transform = rules()
        .length(36, 36)
        .pattern("^[0-9A-Fa-f]{8}(-[0-9A-Fa-f]{4}){3}-[0-9A-Fa-f]{12}$")
        .immutable()
    )]
    pub cluster_id: Option<String>,
    /// The address ranges of pods, Services and machines.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(transform = rules().default_to(json!({
        "clusterNetwork": [{"cidr": DEFAULT_CLUSTER_NETWORK}],
        "serviceNetwork": [{"cidr": DEFAULT_SERVICE_NETWORK}],
        "networkType": DEFAULT_NETWORK_TYPE,
    })))]
    pub networking: Option<Networking>,
    /// How the control plane's endpoints are published.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(transform = rules().set("minItems", 4).max_items(6))]
    pub services: Vec<PublishedService>,
    /// Where the cluster's state is stored.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(transform = rules().default_to(json!({
        "managementType": "Managed",
        "managed": {"storage": {"type": "PersistentVolume", "persistentVolume": {}}},
    })))]
    pub etcd: Option<Etcd>,
    /// Whether control plane components run once or replicated.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(transform = rules().default_to("HighlyAvailable").immutable())]
    pub controller_availability_policy: Option<AvailabilityPolicy>,
    /// How Secrets are encrypted in etcd.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub secret_encryption: Option<SecretEncryption>,
    /// The issuer of service account tokens.
    #[serde(rename = "issuerURL", skip_serializing_if = "Option::is_none")]
    #[schemars(transform = rules()
        .default_to(DEFAULT_ISSUER_URL)
        .max_length(255)
        .immutable()
        .rule("isURL(self)", "must be an absolute URL")
    )]
    pub issuer_url: Option<String>,
    /// A Secret whose key "key" holds the private key that signs service account tokens. Generated if absent.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub service_account_signing_key: Option<LocalRef>,
    /// A further DNS name of the API server.
    #[serde(
        rename = "kubeAPIServerDNSName",
        skip_serializing_if = "Option::is_none"
    )]
    #[schemars(transform = other::domain_name())]
    pub kube_api_server_dns_name: Option<String>,
    /// A Secret whose key ".dockerconfigjson" holds the nodes' registry credentials.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pull_secret: Option<LocalRef>,
    /// A Secret whose key "id_rsa.pub" holds the public keys that may log in to nodes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ssh_key: Option<LocalRef>,
    /// A ConfigMap whose key "ca-bundle.crt" holds further certificate authorities for nodes to trust.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub additional_trust_bundle: Option<LocalRef>,
    /// A Secret whose key "webhook-kubeconfig" says where to send audit events.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub audit_webhook: Option<LocalRef>,
    /// Mirrors that nodes pull images from.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(transform = rules().max_items(255))]
    pub image_content_sources: Vec<ImageContentSource>,
    /// Settings of the whole cluster.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub configuration: Option<Configuration>,
    /// Use only FIPS-validated cryptography. Not supported: true blocks the cluster.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(transform = rules().immutable())]
    pub fips: Option<bool>,
    /// Holds back changes to the control plane: "true", or until an RFC 3339 time.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(transform = paused_until())]
    pub paused_until: Option<String>,
    #[serde(flatten)]
    #[schemars(with = "other::OtherSpec")]
    pub other: OtherFields,
}

fn spec_rules() -> Rules {
    let kept = |rules: Rules, field: &str| {
        rules.rule(
            &format!("has(self.{field}) || !has(oldSelf.{field})"),
            &format!("{field} cannot be removed once it is set"),
        )
    };
    ["infraID", "clusterID", "secretEncryption"]
        .into_iter()
        .fold(rules(), kept)
        .rule(
            "has(self.services) ? has(oldSelf.services) && self.services == oldSelf.services : !has(oldSelf.services)",
            "services cannot be changed after creation",
        )
}

impl HostedClusterSpec {
    pub fn issuer_url(&self) -> &str {
        self.issuer_url.as_deref().unwrap_or(DEFAULT_ISSUER_URL)
    }

    /// False where the user installs a network plug-in.
    pub fn has_own_pod_network(&self) -> bool {
        self.networking
            .as_ref()
            .and_then(|it| it.network_type.as_deref())
            != Some("Other")
    }

    pub fn pull_secret_name(&self) -> Option<&str> {
        referenced_name(&self.pull_secret)
    }

    pub fn ssh_key_name(&self) -> Option<&str> {
        referenced_name(&self.ssh_key)
    }

    pub fn trust_bundle_name(&self) -> Option<&str> {
        referenced_name(&self.additional_trust_bundle)
    }

    pub fn proxy(&self) -> Option<&Proxy> {
        self.configuration.as_ref()?.proxy.as_ref()
    }

    /// The paths of the untyped fields that hold something other than their default.
    pub fn unsupported_fields(&self) -> Vec<String> {
        let configuration = self.configuration.as_ref().map(|c| &c.other);
        let aws = self.platform.aws.as_ref().map(|aws| &aws.other);
        let autoscaling = self.other.get("autoscaling");
        [
            ("spec", Some(&self.other)),
            ("spec.configuration", configuration),
            ("spec.platform", Some(&self.platform.other)),
            ("spec.platform.aws", aws),
        ]
        .into_iter()
        .flat_map(|(parent, fields)| {
            (fields.into_iter().flatten())
                .filter(|(name, value)| !other::asks_for_nothing(name, value))
                .map(move |(name, _)| format!("{parent}.{name}"))
        })
        .filter(|path| {
            let section = path.strip_prefix("spec.configuration.");
            path != "spec.autoscaling"
                && section.is_none_or(|it| !configuration::SECTIONS.contains(&it))
        })
        .chain(autoscaling.into_iter().flat_map(other::ignored_autoscaling))
        .chain(
            self.plane_configuration()
                .unwrap_or_default()
                .unsupported_fields(),
        )
        .collect()
    }
}

/// How many copies of a component run.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum AvailabilityPolicy {
    #[default]
    HighlyAvailable,
    SingleReplica,
}

/// A repository and its mirrors.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct ImageContentSource {
    /// The repository that image names refer to.
    #[schemars(transform = rules().max_length(255))]
    pub source: String,
    /// Repositories to try first, in order.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(transform = rules().max_items(255).unique().each(rules().max_length(255)))]
    pub mirrors: Vec<String>,
}

/// Settings of the whole cluster.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Configuration {
    /// The HTTP proxy of the nodes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub proxy: Option<Proxy>,
    #[serde(flatten)]
    #[schemars(with = "other::OtherConfiguration")]
    pub other: OtherFields,
}

/// An HTTP proxy.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Proxy {
    /// The proxy's URL for HTTP requests.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub http_proxy: Option<String>,
    /// The proxy's URL for HTTPS requests.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub https_proxy: Option<String>,
    /// Hosts, domains and CIDRs to reach directly, separated by commas.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub no_proxy: Option<String>,
    /// Not acted on.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub readiness_endpoints: Vec<String>,
    /// A ConfigMap whose key "ca-bundle.crt" holds the proxy's certificate authorities.
    #[serde(rename = "trustedCA", skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<other::NamedRef>")]
    pub trusted_ca: Option<LocalRef>,
}
