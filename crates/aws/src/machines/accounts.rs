//! Acting as a cluster: a token from its API server, exchanged at STS for one of its roles.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use aws_credential_types::Credentials;
use aws_credential_types::credential_fn::provide_credentials_fn;
use aws_credential_types::provider::error::CredentialsError;
use aws_credential_types::provider::{ProvideCredentials, future};
use hostel_api::common::PlatformType;
use hostel_api::hosted_cluster::{AwsCluster, AwsServiceEndpoint, HostedCluster};
use hostel_api::pause::Pause;
use hostel_reconcile::{Cache, Connection, Guests, ObjectKey, describe};
use jiff::Timestamp;
use k8s_openapi::api::authentication::v1::{TokenRequest, TokenRequestSpec};
use k8s_openapi::api::core::v1::ServiceAccount;
use kube::api::{ObjectMeta, PostParams};
use kube::{Api, ResourceExt};
use parking_lot::Mutex;
use tokio::sync::OnceCell;

use crate::error::{Class, Error, Result, call, required};
use crate::roles::Role;
use crate::session::Aws;

const AUDIENCE: &str = "sts.amazonaws.com";
const SYSTEM: &str = "kube-system";
/// The least that an API server grants.
const EXCHANGE_TIME: Duration = Duration::from_secs(600);
const GUEST_TIME_LIMIT: Duration = Duration::from_secs(20);

/// The AWS accounts of all clusters. Cheap to clone.
#[derive(Clone)]
pub struct Accounts {
    management: Connection,
    guests: Guests,
    own: Arc<OnceCell<Aws>>,
    sessions: Arc<Mutex<Sessions>>,
}

type Sessions = HashMap<(ObjectKey, Role), (Terms, Aws)>;

/// What a session was made from.
#[derive(PartialEq)]
struct Terms {
    cluster_uid: Option<String>,
    region: String,
    role_arn: String,
    endpoints: Vec<AwsServiceEndpoint>,
}

impl Accounts {
    /// Endpoints and the operator's own credentials come from the SDK's usual sources, at first use.
    pub fn new(management: &Connection, guests: Guests) -> Self {
        Self {
            management: management.clone(),
            guests,
            own: Arc::default(),
            sessions: Arc::default(),
        }
    }

    /// With `own` in place of what the environment says.
    pub fn with(self, own: Aws) -> Self {
        Self {
            own: Arc::new(own.into()),
            ..self
        }
    }

    pub(super) fn management(&self) -> &Connection {
        &self.management
    }

    pub(super) fn clusters(&self) -> Cache<HostedCluster> {
        self.management.cache()
    }

    /// The operator's own credentials. They must never go to an endpoint that a cluster names.
    pub(super) async fn own(&self, region: &str) -> Aws {
        let own = self.own.get_or_init(|| Aws::from_environment(region, None));
        own.await.in_region(region)
    }

    /// No call is made until the session is used, and it renews its credentials by itself.
    pub(super) async fn acting_as(&self, cluster: &HostedCluster, role: Role) -> Result<Aws> {
        let options = options(cluster)
            .ok_or_else(|| Error::invalid("the HostedCluster has no spec.platform.aws"))?;
        let terms = Terms {
            cluster_uid: cluster.uid(),
            region: options.region.clone(),
            role_arn: role_arn(options, role)?,
            endpoints: options.service_endpoints.clone(),
        };
        let key = (ObjectKey::of(cluster), role);
        if let Some((_, aws)) = self
            .sessions
            .lock()
            .get(&key)
            .filter(|(old, _)| *old == terms)
        {
            return Ok(aws.clone());
        }
        let nobody = provide_credentials_fn(|| async {
            Err(CredentialsError::not_loaded(
                "this call needs no credentials",
            ))
        });
        let anonymous = self
            .own(&terms.region)
            .await
            .with_credentials(nobody)
            .with_endpoints(&terms.endpoints);
        let aws = anonymous.with_credentials(WebIdentity {
            anonymous: anonymous.clone(),
            guests: self.guests.clone(),
            cluster: key.0.clone(),
            role,
            role_arn: terms.role_arn.clone(),
        });
        let clusters = self.clusters();
        let mut sessions = self.sessions.lock();
        sessions.retain(|(cluster, _), _| clusters.find(cluster).is_some());
        sessions.insert(key, (terms, aws.clone()));
        Ok(aws)
    }

    /// A token that opens `role`.
    pub(super) async fn token(
        &self,
        cluster: &HostedCluster,
        role: Role,
        life: Duration,
    ) -> Result<String> {
        token(&self.guests, &ObjectKey::of(cluster), role, life).await
    }

    /// The public keys of the cluster's tokens, as JSON.
    pub(super) async fn key_set(&self, cluster: &HostedCluster) -> Result<serde_json::Value> {
        let guest = guest(&self.guests, &ObjectKey::of(cluster))?;
        let request = kube::core::Request::new("/openid/v1").get("jwks", &Default::default());
        let request = request.map_err(|error| Error::invalid(error.to_string()))?;
        ask_guest(guest.client().request(request)).await
    }
}

/// `None` for a cluster that is not on AWS.
pub(super) fn options(cluster: &HostedCluster) -> Option<&AwsCluster> {
    let platform = &cluster.spec.platform;
    platform
        .aws
        .as_ref()
        .filter(|_| platform.type_ == PlatformType::Aws)
}

pub(super) fn infra_id(cluster: &HostedCluster) -> Result<&str> {
    let id = cluster.spec.infra_id.as_deref();
    id.ok_or_else(|| {
        Error::new(
            Class::Unavailable,
            "the HostedCluster has no spec.infraID yet",
        )
    })
}

pub(super) fn vpc(cluster: &HostedCluster) -> Result<&str> {
    let config = options(cluster).and_then(|options| options.cloud_provider_config.as_ref());
    let vpc = config.map(|config| config.vpc.as_str());
    vpc.ok_or_else(|| {
        Error::invalid("set spec.platform.aws.cloudProviderConfig.vpc of the HostedCluster")
    })
}

pub(super) fn plane_namespace(cluster: &HostedCluster) -> String {
    hostel_reconcile::plane_of(&ObjectKey::of(cluster))
}

pub(super) fn is_paused(cluster: &HostedCluster) -> bool {
    Pause::of(cluster.spec.paused_until.as_deref(), Timestamp::now()).is_active()
}

pub(super) fn default_group(cluster: &HostedCluster) -> Option<&str> {
    let aws = cluster.status.as_ref()?.platform.as_ref()?.aws.as_ref()?;
    aws.default_worker_security_group_id.as_deref()
}

pub(super) fn role_arn(options: &AwsCluster, role: Role) -> Result<String> {
    let roles = options.roles_ref.clone().unwrap_or_default();
    let (arn, field) = match role {
        Role::CloudController => (roles.kube_cloud_controller, "kubeCloudControllerARN"),
        Role::NodePool => (roles.node_pool_management, "nodePoolManagementARN"),
        Role::ControlPlaneOperator => (roles.control_plane_operator, "controlPlaneOperatorARN"),
        Role::Storage => (roles.storage, "storageARN"),
    };
    arn.filter(|arn| !arn.is_empty()).ok_or_else(|| {
        Error::invalid(format!("set spec.platform.aws.rolesRef.{field} of the HostedCluster; `hostel create iam aws` makes the role"))
    })
}

fn guest(guests: &Guests, cluster: &ObjectKey) -> Result<Connection> {
    let guest = guests.get(cluster).map(|guest| guest.connection);
    guest.ok_or_else(|| {
        Error::new(
            Class::Unavailable,
            "the cluster's API server is not available yet",
        )
    })
}

async fn ask_guest<T>(request: impl Future<Output = kube::Result<T>>) -> Result<T> {
    let problem = match tokio::time::timeout(GUEST_TIME_LIMIT, request).await {
        Ok(Ok(answer)) => return Ok(answer),
        Ok(Err(error)) => describe(&error),
        Err(_) => "it does not answer".to_owned(),
    };
    Err(Error::new(
        Class::Unavailable,
        format!("the cluster's API server: {problem}"),
    ))
}

async fn token(guests: &Guests, cluster: &ObjectKey, role: Role, life: Duration) -> Result<String> {
    let (guest, name) = (guest(guests, cluster)?, role.service_account());
    let metadata = ObjectMeta {
        namespace: Some(SYSTEM.to_owned()),
        name: Some(name.to_owned()),
        ..ObjectMeta::default()
    };
    guest
        .ensure(&ServiceAccount {
            metadata,
            ..ServiceAccount::default()
        })
        .await?;
    let spec = TokenRequestSpec {
        audiences: vec![AUDIENCE.to_owned()],
        expiration_seconds: life.as_secs().try_into().ok(),
        bound_object_ref: None,
    };
    let (request, params) = (
        TokenRequest {
            spec,
            ..TokenRequest::default()
        },
        PostParams::default(),
    );
    let accounts = Api::<ServiceAccount>::namespaced(guest.client().clone(), SYSTEM);
    let granted = ask_guest(accounts.create_token_request(name, &params, &request)).await?;
    let token = granted.status.map(|status| status.token);
    token.ok_or_else(|| Error::new(Class::Unavailable, "the cluster's API server gave no token"))
}

struct WebIdentity {
    anonymous: Aws,
    guests: Guests,
    cluster: ObjectKey,
    role: Role,
    role_arn: String,
}

impl WebIdentity {
    async fn exchange(&self) -> Result<Credentials> {
        let request = (self.anonymous.sts().assume_role_with_web_identity())
            .role_arn(&self.role_arn)
            .role_session_name("hostel")
            .web_identity_token(
                token(&self.guests, &self.cluster, self.role, EXCHANGE_TIME).await?,
            );
        let answer = call("AssumeRoleWithWebIdentity", request.send()).await;
        let granted = required(
            answer
                .map_err(|error| error.about(&self.role_arn))?
                .credentials,
            "credentials",
        )?;
        let expiry = SystemTime::try_from(granted.expiration).ok();
        Ok(Credentials::new(
            granted.access_key_id,
            granted.secret_access_key,
            Some(granted.session_token),
            expiry,
            "cluster",
        ))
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
                .map_err(CredentialsError::provider_error)
        })
    }
}

impl fmt::Debug for WebIdentity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.role_arn)
    }
}
