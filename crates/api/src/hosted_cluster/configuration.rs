//! The parts of `spec.configuration` that the control plane acts on.
//!
//! The CRD stores them as they are given, so nothing has checked them. They are read here instead.

use serde::{Deserialize, de::DeserializeOwned};

use super::{HostedClusterSpec, LocalRef, OtherFields, other::asks_for_nothing};
use crate::common::referenced_name;

pub(super) const SECTIONS: [&str; 3] = ["apiServer", "authentication", "featureGate"];

#[derive(Clone, Debug, Default)]
pub struct PlaneConfiguration {
    pub api_server: ApiServer,
    pub authentication: Authentication,
    pub feature_gate: FeatureGate,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ApiServer {
    #[serde(rename = "additionalCORSAllowedOrigins")]
    pub cors_origins: Vec<String>,
    pub audit: Audit,
    #[serde(rename = "clientCA")]
    pub client_ca: Option<LocalRef>,
    pub serving_certs: ServingCerts,
    pub tls_security_profile: TlsProfile,
    #[serde(flatten)]
    other: OtherFields,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Audit {
    pub profile: AuditProfile,
    pub custom_rules: Vec<AuditRule>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct AuditRule {
    pub group: String,
    pub profile: AuditProfile,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
pub enum AuditProfile {
    #[default]
    #[serde(alias = "")]
    Default,
    WriteRequestBodies,
    AllRequestBodies,
    None,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct ServingCerts {
    pub named_certificates: Vec<NamedCertificate>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct NamedCertificate {
    #[serde(default)]
    pub names: Vec<String>,
    pub serving_certificate: LocalRef,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct TlsProfile {
    #[serde(rename = "type")]
    pub type_: Option<TlsProfileType>,
    pub custom: Option<CustomTls>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
pub enum TlsProfileType {
    Old,
    Intermediate,
    Modern,
    Custom,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct CustomTls {
    pub ciphers: Vec<String>,
    #[serde(rename = "minTLSVersion")]
    pub min_version: Option<String>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Authentication {
    #[serde(rename = "type")]
    type_: String,
    oidc_providers: Vec<OidcProvider>,
    #[serde(flatten)]
    other: OtherFields,
}

/// A misspelt field could be a rule that keeps people out, so none is passed over.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct OidcProvider {
    pub name: String,
    pub issuer: OidcIssuer,
    pub claim_mappings: ClaimMappings,
    #[serde(default)]
    pub claim_validation_rules: Vec<ClaimRule>,
    #[serde(default)]
    pub user_validation_rules: Vec<Expression>,
    #[serde(default)]
    pub oidc_clients: Vec<OidcClient>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct OidcIssuer {
    #[serde(rename = "issuerURL")]
    pub url: String,
    #[serde(rename = "discoveryURL")]
    pub discovery_url: Option<String>,
    pub audiences: Vec<String>,
    #[serde(rename = "issuerCertificateAuthority")]
    pub authority: Option<LocalRef>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ClaimMappings {
    pub username: UsernameMapping,
    pub groups: Option<ClaimMapping>,
    pub uid: Option<ClaimMapping>,
    #[serde(default)]
    pub extra: Vec<ExtraMapping>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct UsernameMapping {
    pub claim: Option<String>,
    pub expression: Option<String>,
    pub prefix: Option<UsernamePrefix>,
    pub prefix_policy: PrefixPolicy,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct UsernamePrefix {
    pub prefix_string: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
pub enum PrefixPolicy {
    #[default]
    #[serde(rename = "")]
    Unset,
    NoPrefix,
    Prefix,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ClaimMapping {
    pub claim: Option<String>,
    pub expression: Option<String>,
    pub prefix: String,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct ExtraMapping {
    pub key: String,
    pub value_expression: String,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct ClaimRule {
    /// Only repeats which of the other two is set.
    #[serde(rename = "type")]
    _type: Option<String>,
    pub required_claim: Option<RequiredClaim>,
    pub cel: Option<Expression>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct RequiredClaim {
    pub claim: String,
    pub required_value: String,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Expression {
    pub expression: String,
    #[serde(default)]
    pub message: String,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct OidcClient {
    #[serde(rename = "clientID")]
    pub client_id: String,
    #[serde(default)]
    pub component_name: String,
    #[serde(default)]
    pub extra_scopes: Vec<String>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct FeatureGate {
    feature_set: String,
    custom_no_upgrade: CustomGates,
    #[serde(flatten)]
    other: OtherFields,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct CustomGates {
    enabled: Vec<String>,
    disabled: Vec<String>,
}

impl Authentication {
    fn is_oidc(&self) -> bool {
        matches!(self.type_.as_str(), "" | "OIDC")
    }

    /// None under another `type`.
    pub fn providers(&self) -> &[OidcProvider] {
        if self.is_oidc() {
            &self.oidc_providers
        } else {
            &[]
        }
    }
}

impl FeatureGate {
    /// OpenShift's other feature sets name gates that upstream Kubernetes lacks.
    fn is_custom(&self) -> bool {
        matches!(self.feature_set.as_str(), "" | "CustomNoUpgrade")
    }

    pub fn gates(&self) -> impl Iterator<Item = (&str, bool)> {
        let CustomGates { enabled, disabled } = &self.custom_no_upgrade;
        let on = enabled.iter().map(|name| (name.as_str(), true));
        let off = disabled.iter().map(|name| (name.as_str(), false));
        on.chain(off).filter(|_| self.is_custom())
    }
}

impl PlaneConfiguration {
    pub fn secret_names(&self) -> impl Iterator<Item = &str> {
        let named = self.api_server.serving_certs.named_certificates.iter();
        named.map(|it| it.serving_certificate.name.as_str())
    }

    pub fn config_map_names(&self) -> impl Iterator<Item = &str> {
        let issuers = (self.authentication.providers().iter()).map(|it| &it.issuer.authority);
        (issuers.chain([&self.api_server.client_ca])).filter_map(referenced_name)
    }

    pub(super) fn unsupported_fields(&self) -> Vec<String> {
        let (authentication, gates) = (&self.authentication, &self.feature_gate);
        let others = [&self.api_server.other, &authentication.other, &gates.other];
        let mut paths = Vec::new();
        for (section, fields) in SECTIONS.into_iter().zip(others) {
            let set = fields
                .iter()
                .filter(|(name, it)| !asks_for_nothing(name, it));
            paths.extend(set.map(|(name, _)| format!("{section}.{name}")));
        }
        let has_idle_providers =
            !authentication.is_oidc() && !authentication.oidc_providers.is_empty();
        for (path, is_ignored) in [
            (
                "authentication.type",
                !authentication.is_oidc() && authentication.type_ != "None",
            ),
            ("authentication.oidcProviders", has_idle_providers),
            ("featureGate.featureSet", !gates.is_custom()),
        ] {
            paths.extend(is_ignored.then(|| path.to_owned()));
        }
        Vec::from_iter(
            paths
                .iter()
                .map(|path| format!("spec.configuration.{path}")),
        )
    }
}

impl HostedClusterSpec {
    /// The error names the field at fault.
    pub fn plane_configuration(&self) -> Result<PlaneConfiguration, String> {
        let [api_server, authentication, feature_gate] = SECTIONS;
        Ok(PlaneConfiguration {
            api_server: self.section(api_server)?,
            authentication: self.section(authentication)?,
            feature_gate: self.section(feature_gate)?,
        })
    }

    fn section<T: DeserializeOwned + Default>(&self, name: &str) -> Result<T, String> {
        let given = (self.configuration.as_ref()).and_then(|it| it.other.get(name));
        let Some(given) = given.filter(|it| !it.is_null()) else {
            return Ok(T::default());
        };
        serde_path_to_error::deserialize(given).map_err(|error| {
            format!(
                "spec.configuration.{name}.{}: {}",
                error.path(),
                error.inner()
            )
        })
    }
}
