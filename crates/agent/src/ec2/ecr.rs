//! A kubelet credential provider, which exchanges the instance's role for a password to ECR.

use std::time::SystemTime;

use aws_credential_types::Credentials;
use aws_sigv4::{
    http_request::{SignableBody, SignableRequest, sign},
    sign::v4::SigningParams,
};
use base64::{Engine, prelude::BASE64_STANDARD};
use hostel_reconcile::describe;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Failure, Metadata, TIMEOUT, answer};

const ROLES: &str = "meta-data/iam/security-credentials/";
const HEADERS: [(&str, &str); 2] = [
    ("content-type", "application/x-amz-json-1.1"),
    (
        "x-amz-target",
        "AmazonEC2ContainerRegistry_V20150921.GetAuthorizationToken",
    ),
];

#[derive(Debug, thiserror::Error)]
#[error("no credentials for ECR, which `hostel create iam aws --ecr-pull` allows: {0}")]
pub struct EcrError(String);

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct RoleKeys {
    access_key_id: String,
    secret_access_key: String,
    token: String,
}

/// Answers the kubelet's `request`. `endpoint` stands in for that of the image's region.
pub async fn ecr_credentials(
    metadata: &Metadata,
    endpoint: Option<&str>,
    request: &Value,
) -> Result<Value, EcrError> {
    let registry = request["image"]
        .as_str()
        .and_then(|it| it.split('/').next())
        .unwrap_or_default();
    let (region, own) = api_of(registry)
        .ok_or_else(|| EcrError(format!("{registry:?} is not one of its registries")))?;
    let password = password(metadata, region, endpoint.unwrap_or(&own))
        .await
        .map_err(|error| EcrError(describe(&*error)))?;
    Ok(json!({
        "apiVersion": request["apiVersion"], "kind": "CredentialProviderResponse", "cacheKeyType": "Registry",
        "auth": {registry: {"username": "AWS", "password": password}},
    }))
}

/// The region and its API. Any pod can name an image, so the name must not choose where the role's keys go.
fn api_of(registry: &str) -> Option<(&str, String)> {
    let (region, domain) = registry.split_once(".dkr.ecr.")?.1.split_once('.')?;
    // Under S3's names, `api.ecr` would be a bucket that anyone can make.
    let is_aws = hostel_api::name_syntax::is_dns_label(region)
        && !region.starts_with("s3")
        && ["amazonaws.com", "amazonaws.com.cn"].contains(&domain);
    is_aws.then(|| (region, format!("https://api.ecr.{region}.{domain}/")))
}

async fn password(metadata: &Metadata, region: &str, url: &str) -> Result<String, Failure> {
    let role = String::from_utf8(metadata.get(ROLES).await?)?;
    let keys: RoleKeys =
        serde_json::from_slice(&metadata.get(&format!("{ROLES}{}", role.trim())).await?)?;
    let identity = Credentials::new(
        keys.access_key_id,
        keys.secret_access_key,
        Some(keys.token),
        None,
        "instance",
    )
    .into();
    let params = SigningParams::builder()
        .identity(&identity)
        .region(region)
        .name("ecr")
        .time(SystemTime::now())
        .settings(Default::default());
    let signable =
        SignableRequest::new("POST", url, HEADERS.into_iter(), SignableBody::Bytes(b"{}"))?;
    let (signature, _) = sign(signable, &params.build()?.into())?.into_parts();

    let request = reqwest::Client::builder()
        .timeout(TIMEOUT)
        .build()?
        .post(url)
        .body("{}");
    let request = HEADERS
        .into_iter()
        .chain(signature.headers())
        .fold(request, |it, (name, value)| it.header(name, value));
    let granted: Value = serde_json::from_slice(&answer(request).await?)?;
    let token = granted["authorizationData"][0]["authorizationToken"]
        .as_str()
        .unwrap_or_default();
    let login = String::from_utf8(BASE64_STANDARD.decode(token)?)?;
    Ok(login
        .strip_prefix("AWS:")
        .ok_or("the answer holds no password")?
        .to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_registries_of_aws_get_a_request() {
        let api = |registry| api_of(registry).map(|it| it.1);
        assert_eq!(
            api("123456789012.dkr.ecr.eu-west-1.amazonaws.com").unwrap(),
            "https://api.ecr.eu-west-1.amazonaws.com/"
        );
        for other in [
            "1.dkr.ecr.eu-west-1.amazonaws.com.example",
            "1.dkr.ecr.s3-external-1.amazonaws.com",
            "1.dkr.ecr.a@b-1.amazonaws.com",
            "",
        ] {
            assert_eq!(api(other), None, "{other}");
        }
    }
}
