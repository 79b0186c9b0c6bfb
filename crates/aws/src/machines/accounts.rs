//! Acting as a cluster, under one of its roles.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use aws_credential_types::credential_fn::provide_credentials_fn;
use aws_credential_types::provider::error::CredentialsError;
use hostel_api::common::PlatformType;
use hostel_api::hosted_cluster::{AwsCluster, AwsServiceEndpoint, HostedCluster};
use hostel_api::pause::Pause;
use hostel_reconcile::{Cache, Connection, Guests, ObjectKey, describe};
use jiff::Timestamp;
use kube::ResourceExt;
use parking_lot::Mutex;
use tokio::sync::OnceCell;

use super::identity::WebIdentity;
use crate::error::{Class, Error, Result};
use crate::roles::Role;
use crate::session::Aws;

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
        let options = required_options(cluster)?;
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
        let identity = self.identity(cluster, role).await?;
        let aws = identity.anonymous.clone().with_credentials(identity);
        let clusters = self.clusters();
        let mut sessions = self.sessions.lock();
        sessions.retain(|(cluster, _), _| clusters.find(cluster).is_some());
        sessions.insert(key, (terms, aws.clone()));
        Ok(aws)
    }

    async fn identity(&self, cluster: &HostedCluster, role: Role) -> Result<WebIdentity> {
        let options = required_options(cluster)?;
        let nobody = provide_credentials_fn(|| async {
            Err(CredentialsError::not_loaded(
                "this call needs no credentials",
            ))
        });
        let own = self.own(&options.region).await;
        Ok(WebIdentity {
            anonymous: own
                .with_credentials(nobody)
                .with_endpoints(&options.service_endpoints),
            management: self.management.clone(),
            cluster: HostedCluster {
                status: None,
                ..cluster.clone()
            },
            role_arn: role_arn(options, role)?,
            role,
        })
    }

    /// The subject that `role` trusts, which only STS can tell.
    pub(super) async fn subject_of(&self, cluster: &HostedCluster, role: Role) -> Result<String> {
        Ok(self.identity(cluster, role).await?.exchange().await?.1)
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

fn required_options(cluster: &HostedCluster) -> Result<&AwsCluster> {
    options(cluster).ok_or_else(|| Error::invalid("the HostedCluster has no spec.platform.aws"))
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
