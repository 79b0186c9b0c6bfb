//! What a HostedCluster has on AWS besides its instances, from its first minute to its deletion.

use std::collections::HashMap;
use std::time::Duration;

use hostel_api::capi::Machine;
use hostel_api::conditions::{self, AS_EXPECTED, Conditions};
use hostel_api::hosted_cluster::{HostedCluster, PlatformStatus, controls};
use hostel_api::keys::{self, CLOUD_CONTROLLER_TOKEN_SECRET, CLOUD_FINALIZER};
use hostel_api::node_pool::NodePool;
use hostel_reconcile::{Cache, Controller, Next, ObjectKey, Severity, leader};
use jiff::Timestamp;
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::Secret;
use kube::ResourceExt;
use kube::api::ObjectMeta;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::accounts::{self, Accounts};
use super::leftovers::Step;
use super::{identity, issuer, pools, security_group};
use crate::error::{Class, Error, Result, call, unless};
use crate::roles::Role;

const VALID_OIDC: &str = "ValidOIDCConfiguration";
const VALID_IDENTITY: &str = "ValidAWSIdentityProvider";
const GROUP_CREATED: &str = "AWSDefaultSecurityGroupCreated";
const GROUP_DELETED: &str = "AWSDefaultSecurityGroupDeleted";
const ROLES_ISOLATED: &str = "AWSRolesIsolated";
/// Annotation on the cloud controller manager's token with its subject.
const SUBJECT: &str = "hostel.dev/subject";
/// Annotation on that token.
const RENEW_AT: &str = "hostel.dev/renew-at";

/// Annotation on that token with the step of a rotation in which it was issued.
const ISSUED_DURING: &str = "hostel.dev/issued-during";
const WORKERS: usize = 64;
const RECHECK: Duration = Duration::from_secs(600);
const TOKEN_LIFE: Duration = Duration::from_secs(24 * 3600);
/// How long a deletion tries again after a failure that may pass.
const PATIENCE: Duration = Duration::from_secs(600);

struct Reconciler<'a> {
    accounts: &'a Accounts,
    pools: Cache<NodePool>,
    machines: Cache<Machine>,
    /// When the removal of each cluster's resources began.
    removing: Mutex<HashMap<ObjectKey, Instant>>,
}

pub(super) async fn run(accounts: &Accounts) {
    let reconciler = Reconciler {
        accounts,
        pools: accounts.management().cache(),
        machines: accounts.management().cache(),
        removing: Mutex::default(),
    };
    let relevant = |it: &HostedCluster| {
        let has_group = accounts::default_group(it).is_some();
        (
            it.uid(),
            it.metadata.generation,
            has_api_server(it),
            has_group,
            rotation(it),
        )
    };
    Controller::new("aws-cluster")
        .watches_changes(&accounts.clusters(), move |old, new| {
            let matters = old.map(relevant) != new.map(relevant);
            new.filter(|new| matters && accounts::options(new).is_some())
                .map(ObjectKey::of)
        })
        .reads(&reconciler.pools)
        .reads(&reconciler.machines)
        .sharded(accounts.management().shard(), accounts.clusters().tenancy())
        .workers(WORKERS)
        .run(|key| reconciler.reconcile(key))
        .await;
}

/// It changes whenever the API server may have another set of signing keys.
fn rotation(cluster: &HostedCluster) -> String {
    let found = (cluster.status.as_ref())
        .and_then(|it| conditions::find(&it.conditions, controls::ROTATING));
    let found = found.filter(|it| {
        it.message
            .contains(&controls::Rotated::SigningKey.to_string())
    });
    found.map_or_else(String::new, |it| {
        hostel_api::names::digest(it.message.as_bytes(), 16)
    })
}

fn has_api_server(cluster: &HostedCluster) -> bool {
    cluster
        .status
        .as_ref()
        .is_some_and(|status| status.kubeconfig.is_some())
}

pub(super) fn has_published(cluster: &HostedCluster) -> bool {
    cluster
        .status
        .as_ref()
        .is_some_and(|status| conditions::is_true(&status.conditions, VALID_OIDC))
}

impl Reconciler<'_> {
    async fn reconcile(&self, key: ObjectKey) -> Result<Next> {
        let Some(cluster) = self.accounts.clusters().find(&key) else {
            return Ok(Next::Idle);
        };
        if !leader::may_write() {
            return Err(Error::new(
                Class::Unavailable,
                "this operator has lost its Lease",
            ));
        }
        if cluster.metadata.deletion_timestamp.is_some() {
            return self.tear_down(&cluster).await;
        }
        if has_api_server(&cluster) && !accounts::is_paused(&cluster) {
            let cluster = self
                .accounts
                .management()
                .add_finalizer(&*cluster, CLOUD_FINALIZER)
                .await?;
            self.provide(&cluster).await?;
        } else if has_api_server(&cluster) {
            // A pause must not cost the cloud controller its credentials.
            self.renew_token(&cluster).await?;
        }
        Ok(Next::After(RECHECK))
    }

    async fn provide(&self, cluster: &HostedCluster) -> Result<()> {
        let published = issuer::publish(self.accounts, cluster).await;
        // Tried in any case: the documents may be there from before.
        let group = async {
            let aws = self
                .accounts
                .acting_as(cluster, Role::ControlPlaneOperator)
                .await?;
            call("GetCallerIdentity", aws.sts().get_caller_identity().send()).await?;
            Ok(security_group::ensure(&aws, cluster).await)
        };
        let group: Result<Result<String>> = group.await;
        let exposed = self.exposed_roles(cluster).await;
        let subnet = self.subnet_for_cloud_controller(cluster).await;
        self.report(cluster, |conditions, platform| {
            match &published {
                Ok(Some(_)) => conditions.set(VALID_OIDC, true, AS_EXPECTED, ""),
                Ok(None) => conditions.set(VALID_OIDC, None, "StatusUnknown", "spec.issuerURL is not in the operator's bucket, so its documents are yours to publish"),
                Err(error) => conditions.set(VALID_OIDC, false, "OIDCConfigurationInvalid", error.to_string()),
            }
            match exposed.as_deref() {
                None => {}
                Some([]) => conditions.set(ROLES_ISOLATED, true, AS_EXPECTED, ""),
                Some(rights) => {
                    let message = format!("the roles trust service accounts, so the cluster's administrators can {}; run `hostel create iam aws` again, or give the roles the subjects in hostel's guide to AWS", rights.join(", and "));
                    conditions.set(ROLES_ISOLATED, false, "TrustsServiceAccounts", message);
                }
            }
            if let Ok(Some(ids)) = &published {
                platform.get_or_insert_default().aws.get_or_insert_default().issuer_key_ids.clone_from(ids);
            }
            if let Ok(Some(id)) = &subnet {
                platform.get_or_insert_default().aws.get_or_insert_default().cloud_controller_subnet_id = Some(id.clone());
            }
            match &group {
                Ok(_) => conditions.set(VALID_IDENTITY, true, AS_EXPECTED, ""),
                Err(error) => conditions.set(VALID_IDENTITY, false, "InvalidIdentityProvider", error.to_string()),
            }
            match &group {
                Ok(Ok(id)) => {
                    conditions.set(GROUP_CREATED, true, AS_EXPECTED, "");
                    platform.get_or_insert_default().aws.get_or_insert_default().default_worker_security_group_id = Some(id.clone());
                }
                Ok(Err(error)) => conditions.set(GROUP_CREATED, false, "AWSError", error.to_string()),
                Err(_) => {}
            }
        })
        .await?;
        let token = self.renew_token(cluster).await;
        published
            .and(group)
            .flatten()
            .and(token)
            .and(subnet.map(drop))
    }

    /// Without a subnet's ID, the cloud controller manager would ask the management cluster's metadata service for one.
    async fn subnet_for_cloud_controller(&self, cluster: &HostedCluster) -> Result<Option<String>> {
        let config = accounts::options(cluster).and_then(|it| it.cloud_provider_config.as_ref());
        let Some(wanted) = config
            .map(|it| it.subnet.clone().unwrap_or_default())
            .filter(|it| it.id.is_none())
        else {
            return Ok(None);
        };
        let aws = self.accounts.acting_as(cluster, Role::NodePool).await?;
        let first = pools::subnets(&aws, cluster, &wanted)
            .await?
            .into_iter()
            .filter_map(|it| it.subnet_id)
            .min();
        let none = || {
            Error::new(
                Class::Gone,
                "no subnet of the VPC matches spec.platform.aws.cloudProviderConfig.subnet",
            )
        };
        first.map(Some).ok_or_else(none)
    }

    /// What the roles that trust a service account give away. `None` while STS does not say.
    async fn exposed_roles(&self, cluster: &HostedCluster) -> Option<Vec<&'static str>> {
        let mut exposed = Vec::new();
        for (role, rights) in [
            (
                Role::NodePool,
                "launch instances in any subnet, from any image or snapshot of the account",
            ),
            (
                Role::ControlPlaneOperator,
                "change the nodes' security group",
            ),
            (
                Role::CloudController,
                "make load balancers and security groups in any VPC",
            ),
        ] {
            // A role that is not named exposes nothing.
            let subject = unless(
                Class::Invalid,
                self.accounts.subject_of(cluster, role).await,
            )
            .ok()?;
            exposed.extend(subject.filter(|it| *it != role.subject()).map(|_| rights));
        }
        Some(exposed)
    }

    async fn report(
        &self,
        cluster: &HostedCluster,
        edit: impl FnOnce(&mut Conditions, &mut Option<PlatformStatus>),
    ) -> Result<()> {
        let latest = self.accounts.clusters().find(&ObjectKey::of(cluster));
        let Some(latest) = latest.filter(|latest| latest.uid() == cluster.uid()) else {
            return Ok(());
        };
        let mut status = latest.status.clone().unwrap_or_default();
        let mut conditions = Conditions::new(
            &status.conditions,
            cluster.metadata.generation,
            Timestamp::now(),
        );
        edit(&mut conditions, &mut status.platform);
        status.conditions = conditions.into_vec();
        self.accounts
            .management()
            .patch_status(&*latest, &status)
            .await?;
        Ok(())
    }

    /// Keeps a token for the cloud controller manager, which exchanges it at STS by itself.
    async fn renew_token(&self, cluster: &HostedCluster) -> Result<()> {
        if accounts::options(cluster)
            .is_none_or(|it| accounts::role_arn(it, Role::CloudController).is_err())
        {
            return Ok(());
        }
        let (management, namespace) = (
            self.accounts.management(),
            accounts::plane_namespace(cluster),
        );
        let live = management
            .get::<Secret>(&namespace, CLOUD_CONTROLLER_TOKEN_SECRET)
            .await?;
        let due = live
            .as_ref()
            .and_then(|it| it.annotations().get(RENEW_AT)?.parse::<Timestamp>().ok());
        let noted = |key| {
            live.as_ref()
                .and_then(|it| it.annotations().get(key))
                .map_or("", |it| it)
        };
        let is_fresh = due.is_some_and(|due| Timestamp::now() < due)
            && noted(ISSUED_DURING) == rotation(cluster);
        let subject = match self
            .accounts
            .subject_of(cluster, Role::CloudController)
            .await
        {
            Ok(subject) => subject,
            Err(_) if is_fresh => return Ok(()),
            Err(error) => return Err(error),
        };
        if is_fresh && noted(SUBJECT) == subject {
            return Ok(());
        }
        let token = identity::token(management, cluster, &subject, TOKEN_LIFE).await?;
        let due = conditions::whole_seconds(Timestamp::now() + TOKEN_LIFE / 2);
        let annotations = [
            (RENEW_AT.to_owned(), due.to_string()),
            (SUBJECT.to_owned(), subject),
            (ISSUED_DURING.to_owned(), rotation(cluster)),
            (keys::CLUSTER.to_owned(), ObjectKey::of(cluster).to_string()),
        ];
        let secret = Secret {
            metadata: ObjectMeta {
                namespace: Some(namespace),
                name: Some(CLOUD_CONTROLLER_TOKEN_SECRET.to_owned()),
                annotations: Some(annotations.into()),
                ..ObjectMeta::default()
            },
            data: Some([("token".to_owned(), ByteString(token.into_bytes()))].into()),
            ..Secret::default()
        };
        management.apply(&secret, live.as_ref()).await?;
        Ok(())
    }

    async fn tear_down(&self, cluster: &HostedCluster) -> Result<Next> {
        let key = ObjectKey::of(cluster);
        if !cluster.finalizers().iter().any(|it| it == CLOUD_FINALIZER) {
            return Ok(Next::Idle);
        }
        if hostel_api::deletion::leaves_orphans(cluster) {
            let management = self.accounts.management();
            management
                .remove_finalizer(cluster, CLOUD_FINALIZER)
                .await?;
            return Ok(Next::Idle);
        }
        // Machines can outlive a pool that was forced out. Without the issuer's documents, their
        // provider could never confirm that their instances are gone.
        let plane = accounts::plane_namespace(cluster);
        let has_machines = !self.machines.in_namespace(&plane).is_empty()
            && !self.accounts.clusters().is_shut_out(&key);
        if has_machines || !self.pools.of_cluster(&key).is_empty() {
            return Ok(Next::After(Duration::from_secs(1)));
        }
        let began = *self
            .removing
            .lock()
            .entry(key.clone())
            .or_insert_with(Instant::now);
        let may_pass = |error: &Error| {
            !matches!(error.class, Class::NotAllowed | Class::Invalid) && began.elapsed() < PATIENCE
        };
        let mut left = Vec::new();
        for step in Step::ALL {
            match step.take(self.accounts, cluster).await {
                Ok(()) => {}
                Err(error) if may_pass(&error) => {
                    self.report(cluster, |conditions, _| {
                        conditions.set(GROUP_DELETED, false, "AWSError", error.to_string())
                    })
                    .await?;
                    return Err(error);
                }
                Err(error) => left.push(error.to_string()),
            }
        }
        let management = self.accounts.management();
        if !left.is_empty() {
            let message = format!(
                "resources may be left on AWS, which `hostel destroy cluster aws` removes: {}",
                left.join("; ")
            );
            tracing::warn!("HostedCluster {key}: {message}");
            management.event(cluster, Severity::Warning, "CloudResourcesLeft", message);
        }
        if let Some(latest) = self.accounts.clusters().find(&key) {
            management
                .remove_finalizer(&*latest, CLOUD_FINALIZER)
                .await?;
        }
        self.removing.lock().remove(&key);
        Ok(Next::Idle)
    }
}
