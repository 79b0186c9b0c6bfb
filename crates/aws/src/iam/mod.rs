//! A cluster's identity in AWS: the OIDC provider, its roles, and the workers' instance profile.

mod description;
mod entities;
mod lookup;

pub use description::{Description, Roles};
use futures::future::try_join_all;
use hostel_api::name_syntax::is_dns_label;
pub(crate) use lookup::{owned, remove_document, remove_role};
use serde_json::json;

use crate::error::{Error, Result};
use crate::permissions;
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
    pub tags: Tags,
}

/// A request that has passed every check that can be made without making anything.
pub struct Plan {
    request: Request,
    caller: Caller,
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
            // S3's certificate does not cover a name with dots.
            IssuerSource::Bucket { name, region }
                if !is_dns_label(name) || name.len() < 3 || !is_dns_label(region) =>
            {
                format!(
                    "the bucket {name:?} in region {region:?} cannot serve an issuer; its name must be 3 to 63 lowercase letters, digits and dashes"
                )
            }
            IssuerSource::Existing(url) if !is_issuer_url(url) => {
                "--oidc-issuer-url must be an https:// URL with no port or query".to_owned()
            }
            _ => return Ok(()),
        }))
    }

    fn issuer_url(&self) -> String {
        match &self.issuer {
            IssuerSource::Bucket { name, region } => Issuer {
                bucket: name.clone(),
                region: region.clone(),
                infra_id: self.infra_id.clone(),
            }
            .url(),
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
            let existing: Vec<_> = existing
                .into_iter()
                .flatten()
                .map(|held| held.found)
                .collect();
            Ok(Plan {
                description: self.outline(aws.region(), caller),
                preview: Preview::of(parts, &existing),
                caller: caller.clone(),
                request: self,
            })
        })
    }
}

impl Plan {
    /// Makes what is missing, and brings the roles' policies up to date.
    pub fn create<'a>(self, aws: &'a Aws, progress: Progress<'a>) -> Task<'a, Description> {
        Box::pin(async move {
            let (request, id) = (&self.request, &self.request.infra_id);
            let site = &Site::new(aws, id, &request.tags, progress);
            let provider = request.provider_arn(&self.caller);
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
                    site.role(role.name(id), trust, permissions::of_role(role, id, &self.caller))
                }))
                .await
            };
            let of_workers = async {
                let trust = json!({"Effect": "Allow", "Action": "sts:AssumeRole", "Principal": {"Service": "ec2.amazonaws.com"}});
                site.role(roles::worker_role(id), trust, permissions::of_workers())
                    .await?;
                site.profile(&roles::worker_profile(id), &roles::worker_role(id))
                    .await
            };
            futures::try_join!(of_controllers, of_workers)?;
            Ok(self.description.clone())
        })
    }
}
