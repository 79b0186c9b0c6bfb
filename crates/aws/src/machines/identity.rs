//! Opening a cluster's role at STS, with a token that the operator signs with that cluster's key.

use std::fmt;
use std::time::{Duration, SystemTime};

use aws_credential_types::Credentials;
use aws_credential_types::provider::error::CredentialsError;
use aws_credential_types::provider::{ProvideCredentials, future};
use hostel_api::hosted_cluster::HostedCluster;
use hostel_control_plane::store::{KEYS_SECRET, belongs_to, stored_keys};
use hostel_reconcile::Connection;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Secret;
use serde_json::json;

use super::accounts::plane_namespace;
use crate::error::{Class, Error, Result, call, required};
use crate::roles::Role;
use crate::session::Aws;

const AUDIENCE: &str = "sts.amazonaws.com";
const EXCHANGE_TIME: Duration = Duration::from_secs(600);

pub(super) struct WebIdentity {
    pub anonymous: Aws,
    pub management: Connection,
    pub cluster: HostedCluster,
    pub role: Role,
    pub role_arn: String,
}

pub(super) async fn token(
    management: &Connection,
    cluster: &HostedCluster,
    subject: &str,
    life: Duration,
) -> Result<String> {
    let namespace = plane_namespace(cluster);
    let secret = management.get::<Secret>(&namespace, KEYS_SECRET).await?;
    // Two clusters' names can lead to one namespace, and only one of them has its keys.
    let keys = secret
        .filter(|it| belongs_to(it, cluster))
        .and_then(|it| stored_keys(&it));
    let now = Timestamp::now();
    let claims = json!({"iss": cluster.spec.issuer_url(), "sub": subject, "aud": [AUDIENCE], "iat": now.as_second(), "exp": (now + life).as_second()});
    keys.and_then(|it| it.token(&claims)).ok_or_else(|| {
        Error::new(
            Class::Unavailable,
            format!("Secret {namespace}/{KEYS_SECRET} has no signing key of this cluster"),
        )
    })
}

impl WebIdentity {
    /// Also returns the subject that the role trusts.
    pub async fn exchange(&self) -> Result<(Credentials, String)> {
        match self.exchange_as(self.role.subject()).await {
            Err(error) if error.code == "AccessDenied" => {
                self.exchange_as(self.role.account_subject()).await
            }
            outcome => outcome,
        }
    }

    async fn exchange_as(&self, subject: String) -> Result<(Credentials, String)> {
        let request = (self.anonymous.sts().assume_role_with_web_identity())
            .role_arn(&self.role_arn)
            .role_session_name("hostel")
            .web_identity_token(
                token(&self.management, &self.cluster, &subject, EXCHANGE_TIME).await?,
            );
        let answer = call("AssumeRoleWithWebIdentity", request.send()).await;
        let granted = required(
            answer
                .map_err(|error| error.about(&self.role_arn))?
                .credentials,
            "credentials",
        )?;
        let expiry = SystemTime::try_from(granted.expiration).ok();
        let credentials = Credentials::new(
            granted.access_key_id,
            granted.secret_access_key,
            Some(granted.session_token),
            expiry,
            "cluster",
        );
        Ok((credentials, subject))
    }
}

impl ProvideCredentials for WebIdentity {
    fn provide_credentials<'a>(&'a self) -> future::ProvideCredentials<'a>
    where
        Self: 'a,
    {
        future::ProvideCredentials::new(async {
            self.exchange()
                .await
                .map(|it| it.0)
                .map_err(CredentialsError::provider_error)
        })
    }
}

impl fmt::Debug for WebIdentity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.role_arn)
    }
}
