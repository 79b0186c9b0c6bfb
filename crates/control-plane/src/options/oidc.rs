//! OpenShift's OIDC providers, as the API server's JWT authenticators.

use hostel_api::{
    common::referenced_name,
    hosted_cluster::configuration::{ClaimMapping, OidcProvider, PrefixPolicy},
};
use serde_json::{Value, json};

use super::{Options, authorities};
use crate::{Address, settings::Reader};

const FIELD: &str = "spec.configuration.authentication.oidcProviders";

impl Options {
    pub(super) fn add_providers(
        &mut self,
        providers: &[OidcProvider],
        read: &Reader,
    ) -> Result<(), String> {
        for provider in providers {
            let issuer = &provider.issuer;
            let authority =
                referenced_name(&issuer.authority).map(|name| authorities(FIELD, name, read));
            let authenticator = authenticator(provider, authority.transpose()?)
                .map_err(|problem| format!("{FIELD}: provider {:?} {problem}", provider.name))?;
            let urls = issuer.discovery_url.iter().chain([&issuer.url]);
            self.endpoints
                .extend(urls.filter_map(|url| Address::of_url(url)));
            self.note(FIELD, authenticator.to_string());
            self.authenticators.push(authenticator);
        }
        Ok(())
    }
}

fn authenticator(
    provider: &OidcProvider,
    authority: Option<String>,
) -> Result<Value, &'static str> {
    let OidcProvider {
        issuer,
        claim_mappings: mappings,
        ..
    } = provider;
    if !issuer.url.starts_with("https://") {
        return Err("needs an issuer.issuerURL that starts with https://");
    }
    let mut claim_rules = Vec::new();
    for rule in &provider.claim_validation_rules {
        claim_rules.push(match (&rule.required_claim, &rule.cel) {
            (Some(it), None) => json!({"claim": it.claim, "requiredValue": it.required_value}),
            (None, Some(it)) => json!({"expression": it.expression, "message": it.message}),
            _ => {
                return Err(
                    "needs either requiredClaim or cel in each of its claimValidationRules",
                );
            }
        });
    }
    // Whoever can name a group at the provider could otherwise pass for a node, or pass by RBAC.
    let mut user_rules = vec![json!({
        "expression": "!user.username.startsWith('system:') && user.groups.all(it, !it.startsWith('system:'))",
        "message": "names that start with system: are reserved",
    })];
    let given = provider.user_validation_rules.iter();
    user_rules.extend(given.map(|it| json!({"expression": it.expression, "message": it.message})));
    let extra = (mappings.extra.iter())
        .map(|it| json!({"key": it.key, "valueExpression": it.value_expression}));
    Ok(json!({
        "issuer": {
            "url": issuer.url, "discoveryURL": issuer.discovery_url, "certificateAuthority": authority,
            "audiences": issuer.audiences, "audienceMatchPolicy": "MatchAny",
        },
        "claimMappings": {
            "username": prefixed(&username(provider)?),
            "groups": mappings.groups.as_ref().map(prefixed),
            "uid": mappings.uid.as_ref().map(|it| json!({"claim": it.claim, "expression": it.expression})),
            "extra": Vec::from_iter(extra),
        },
        "claimValidationRules": claim_rules,
        "userValidationRules": user_rules,
    }))
}

/// The API server wants a prefix with a claim, if only an empty one, and none with an expression.
fn prefixed(mapping: &ClaimMapping) -> Value {
    let has_prefix =
        mapping.claim.as_ref().is_some_and(|it| !it.is_empty()) || !mapping.prefix.is_empty();
    json!({"claim": mapping.claim, "expression": mapping.expression, "prefix": has_prefix.then_some(&mapping.prefix)})
}

fn username(provider: &OidcProvider) -> Result<ClaimMapping, &'static str> {
    let mapping = &provider.claim_mappings.username;
    let prefix = match (mapping.prefix_policy, &mapping.prefix) {
        (PrefixPolicy::Prefix, Some(prefix)) => prefix.prefix_string.clone(),
        (PrefixPolicy::Prefix, None) | (_, Some(_)) => {
            return Err("needs claimMappings.username.prefix together with prefixPolicy: Prefix");
        }
        // An address is unique across providers, and other names are not.
        (PrefixPolicy::Unset, None) if mapping.claim.as_ref().is_some_and(|it| it != "email") => {
            format!("{}#", provider.issuer.url)
        }
        (PrefixPolicy::Unset | PrefixPolicy::NoPrefix, None) => String::new(),
    };
    Ok(ClaimMapping {
        claim: mapping.claim.clone(),
        expression: mapping.expression.clone(),
        prefix,
    })
}
