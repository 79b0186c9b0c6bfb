//! A cluster's identity in AWS: the OIDC provider, its roles, and the workers' instance profile.

mod description;
mod entities;
mod lookup;
mod network;

pub use description::{Description, Roles};
use futures::future::try_join_all;

pub(crate) use lookup::{owned, remove_document, remove_role};
pub(crate) use network::{Network, locate};
use serde_json::json;

use crate::error::{Class, Error, Result, unless};
use crate::permissions::{self, Scope};
use crate::resource::{Kind, Preview, Progress, Task};
use crate::roles::{self, Issuer, Role};
use crate::session::{Aws, Caller};
use crate::site::{Site, check_infra_id, check_user_tags};
use crate::tags::Tags;

const MAX_ROLE_NAME: usize = 64;
const MAX_ISSUER_URL: usize = 255;

#[derive(Clone, Debug)]
pub enum IssuerSource {
    /// The operator publishes the issuer's documents there, and hostel makes the provider.
    Bucket { name: String, region: String },
    /// An issuer whose provider the account has already.
    Existing(String),
}

#[derive(Clone, Debug)]
pub struct Request {
    pub infra_id: String,
    pub issuer: IssuerSource,
    /// What the roles are held to. Without one, it is the VPC that the cluster is found to have.
    pub vpc: Option<String>,
    /// Whether workers may pull from ECR. `None` leaves that as it is.
    pub ecr_pull: Option<bool>,
    pub tags: Tags,
}

/// A request that has passed every check that can be made without making anything.
pub struct Plan {
    request: Request,
    caller: Caller,
    network: Option<Network>,
    pub description: Description,
    pub preview: Preview,
}

fn is_issuer_url(url: &str) -> bool {
    let is_plain = |rest: &str| {
        !rest.is_empty()
            && rest
                .chars()
                .all(|c| c.is_ascii_alphanumeric() || "-._/".contains(c))
    };
    url.len() <= MAX_ISSUER_URL && url.strip_prefix("https://").is_some_and(is_plain)
}

impl Request {
    pub fn check(&self) -> Result<()> {
        check_infra_id(&self.infra_id)?;
        check_user_tags(&self.tags)?;
        let room = MAX_ROLE_NAME
            - Role::ALL
                .map(|role| role.name("").len())
                .into_iter()
                .max()
                .unwrap_or_default();
        Err(Error::invalid(match &self.issuer {
            _ if self.infra_id.len() > room => {
                format!("--infra-id: IAM's role names leave room for {room} characters")
            }
            IssuerSource::Bucket { name, region } => {
                return self.issuer_in(name, region).check_bucket();
            }
            IssuerSource::Existing(url) if !is_issuer_url(url) => {
                "--oidc-issuer-url must be an https:// URL with no port or query".to_owned()
            }
            _ => return Ok(()),
        }))
    }

    fn issuer_in(&self, bucket: &str, region: &str) -> Issuer {
        Issuer {
            bucket: bucket.to_owned(),
            region: region.to_owned(),
            infra_id: self.infra_id.clone(),
        }
    }

    fn issuer_url(&self) -> String {
        match &self.issuer {
            IssuerSource::Bucket { name, region } => self.issuer_in(name, region).url(),
            IssuerSource::Existing(url) => url.clone(),
        }
    }

    /// As IAM names the issuer.
    fn issuer_address(&self) -> String {
        self.issuer_url().trim_start_matches("https://").to_owned()
    }

    fn provider_arn(&self, caller: &Caller) -> String {
        format!(
            "arn:{}:iam::{}:oidc-provider/{}",
            caller.partition,
            caller.account,
            self.issuer_address()
        )
    }

    /// All of it follows from names.
    pub fn outline(&self, region: &str, caller: &Caller) -> Description {
        let arn = |role: Role| {
            format!(
                "arn:{}:iam::{}:role/{}",
                caller.partition,
                caller.account,
                role.name(&self.infra_id)
            )
        };
        Description {
            region: region.to_owned(),
            profile_name: roles::worker_profile(&self.infra_id),
            infra_id: self.infra_id.clone(),
            issuer_url: self.issuer_url(),
            roles: Roles {
                storage: arn(Role::Storage),
                cloud_controller: arn(Role::CloudController),
                node_pool: arn(Role::NodePool),
                control_plane_operator: arn(Role::ControlPlaneOperator),
                ..Roles::default()
            },
            ..Description::default()
        }
    }

    pub fn plan<'a>(self, aws: &'a Aws, caller: &'a Caller) -> Task<'a, Plan> {
        Box::pin(async move {
            self.check()?;
            let id = &self.infra_id;
            let mut parts = vec![(Kind::OidcProvider, self.provider_arn(caller))];
            parts.extend(Role::ALL.map(|role| (Kind::Role, role.name(id))));
            parts.extend([
                (Kind::Role, roles::worker_role(id)),
                (Kind::InstanceProfile, roles::worker_profile(id)),
            ]);
            let existing = try_join_all(
                parts
                    .iter()
                    .map(|(kind, name)| lookup::get(aws, id, *kind, name)),
            )
            .await?;
            for ((kind, name), held) in parts.iter().zip(&existing) {
                let is_borrowed =
                    *kind == Kind::OidcProvider && matches!(self.issuer, IssuerSource::Existing(_));
                let problem = match held {
                    None if is_borrowed => {
                        "does not exist; create it first, or leave out --oidc-issuer-url"
                    }
                    Some(held) if !held.is_ours && !is_borrowed => {
                        "exists and is not this cluster's; choose another --infra-id"
                    }
                    _ => continue,
                };
                return Err(Error::invalid(format!("{kind} {name} {problem}")));
            }
            let network = Network::find(aws, id, self.vpc.as_deref()).await?;
            if network.is_none() && lookup::may_launch(aws, &Role::NodePool.name(id)).await? {
                return Err(Error::invalid(format!(
                    "the roles of {id} are in use, and their VPC was not found; give --vpc-id and its --region"
                )));
            }
            let existing: Vec<_> = existing
                .into_iter()
                .flatten()
                .map(|held| held.found)
                .collect();
            Ok(Plan {
                description: self.outline(aws.region(), caller),
                preview: Preview::of(parts, &existing),
                caller: caller.clone(),
                network,
                request: self,
            })
        })
    }
}

impl Plan {
    /// Whether the roles will be able to launch instances.
    pub fn has_network(&self) -> bool {
        self.network.is_some()
    }

    /// Makes what is missing, and brings the roles' policies up to date.
    pub fn create<'a>(self, aws: &'a Aws, progress: Progress<'a>) -> Task<'a, Description> {
        Box::pin(async move {
            let (request, id) = (&self.request, &self.request.infra_id);
            let site = &Site::new(aws, id, &request.tags, progress);
            let provider = request.provider_arn(&self.caller);
            let scope = Scope {
                infra_id: id,
                caller: &self.caller,
                network: self.network.as_ref(),
            };
            let of_controllers = async {
                if matches!(request.issuer, IssuerSource::Bucket { .. }) {
                    site.provider(&provider, request.issuer_url()).await?;
                }
                try_join_all(Role::ALL.map(|role| {
                    let trust = json!({
                        "Effect": "Allow",
                        "Action": "sts:AssumeRoleWithWebIdentity",
                        "Principal": {"Federated": provider},
                        "Condition": {"StringEquals": {format!("{}:sub", request.issuer_address()): role.subject()}},
                    });
                    site.role(role.name(id), trust, Some(scope.policy(role)))
                }))
                .await
            };
            let of_workers = async {
                let trust = json!({"Effect": "Allow", "Action": "sts:AssumeRole", "Principal": {"Service": "ec2.amazonaws.com"}});
                let role = roles::worker_role(id);
                site.role(role.clone(), trust, None).await?;
                if let Some(is_wanted) = request.ecr_pull {
                    entities::policy(
                        aws,
                        &role,
                        &format!("{role}-ecr"),
                        is_wanted.then(permissions::ecr_pull),
                    )
                    .await?;
                }
                site.profile(&roles::worker_profile(id), &role).await
            };
            futures::try_join!(of_controllers, of_workers)?;
            Ok(self.description.clone())
        })
    }
}

impl Description {
    /// Holds the roles to `vpc`, if hostel made them before there was one.
    pub fn adopt_network<'a>(
        &'a self,
        aws: &'a Aws,
        caller: &'a Caller,
        vpc: &'a str,
    ) -> Task<'a, ()> {
        Box::pin(async move {
            let (id, launcher) = (&self.infra_id, Role::NodePool.name(&self.infra_id));
            // Whoever brings roles need have no rights in IAM.
            let held = unless(
                Class::NotAllowed,
                lookup::get(aws, id, Kind::Role, &launcher).await,
            )?;
            if !held.flatten().is_some_and(|it| it.is_ours)
                || lookup::may_launch(aws, &launcher).await?
            {
                return Ok(());
            }
            let network = Network::find(aws, id, Some(vpc)).await?;
            let scope = Scope {
                infra_id: id,
                caller,
                network: network.as_ref(),
            };
            // The role that was asked above comes last, so that a rerun finishes the others.
            for role in [
                Role::CloudController,
                Role::ControlPlaneOperator,
                Role::NodePool,
            ] {
                entities::policy(
                    aws,
                    &role.name(id),
                    &role.name(id),
                    Some(scope.policy(role)),
                )
                .await?;
            }
            Ok(())
        })
    }
}
