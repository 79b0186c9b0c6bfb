//! The provider, the roles and the profile, each made unless it is there.

use aws_sdk_iam::types::Tag;
use serde_json::Value;

use super::lookup;
use crate::error::{Class, Error, Result, call, unless};
use crate::permissions;
use crate::resource::{Found, Kind, Task};
use crate::roles::AUDIENCES;
use crate::session::Aws;
use crate::site::Site;

/// Of the root that S3's certificates chain to. Without one, IAM would fetch the documents, which do not exist yet.
const S3_THUMBPRINT: &str = "a9d53002e97e00e043244f3d170d6f4c414104fd";

impl Site<'_> {
    fn iam_tags(&self) -> Result<Option<Vec<Tag>>> {
        let tags = self
            .tags
            .iter()
            .map(|(key, value)| Tag::builder().key(key).value(value).build());
        Ok(Some(tags.collect::<Result<_, _>>()?))
    }

    async fn entity(
        &self,
        kind: Kind,
        id: &str,
        create: impl AsyncFn() -> Result<()>,
    ) -> Result<Found> {
        let find = || -> Task<Vec<Found>> {
            Box::pin(async move {
                let held = lookup::get(self.aws, self.infra_id, kind, id).await?;
                Ok(held
                    .into_iter()
                    .filter(|held| held.is_ours)
                    .map(|held| held.found)
                    .collect())
            })
        };
        self.ensure(kind, id, &find, &|| {
            Box::pin(async { create().await.map(|()| id.to_owned()) })
        })
        .await
    }

    pub(super) async fn provider(&self, arn: &str, url: String) -> Result<()> {
        let request = (self.aws.iam().create_open_id_connect_provider())
            .url(url)
            .set_client_id_list(Some(AUDIENCES.map(str::to_owned).into()))
            .thumbprint_list(S3_THUMBPRINT)
            .set_tags(self.iam_tags()?);
        let create = async || {
            call("CreateOpenIDConnectProvider", request.clone().send())
                .await
                .map(drop)
        };
        self.entity(Kind::OidcProvider, arn, create).await.map(drop)
    }

    pub(super) fn role(&self, name: String, trust: Value, rights: Option<Value>) -> Task<'_, ()> {
        Box::pin(async move {
            let (aws, iam, trust) = (self.aws, self.aws.iam(), permissions::document(vec![trust]));
            let request = iam
                .create_role()
                .role_name(&name)
                .assume_role_policy_document(trust.to_string())
                .set_tags(self.iam_tags()?);
            self.entity(Kind::Role, &name, async || {
                call("CreateRole", request.clone().send()).await.map(drop)
            })
            .await?;
            let held = lookup::get(aws, self.infra_id, Kind::Role, &name).await?;
            if held.and_then(|held| decoded(&held.trust?)).as_ref() != Some(&trust) {
                let request = iam
                    .update_assume_role_policy()
                    .role_name(&name)
                    .policy_document(trust.to_string());
                aws.once_known(|| call("UpdateAssumeRolePolicy", request.clone().send()))
                    .await?;
            }
            policy(aws, &name, &name, rights).await
        })
    }

    pub(super) async fn profile(&self, name: &str, role: &str) -> Result<()> {
        let iam = self.aws.iam();
        let request = iam
            .create_instance_profile()
            .instance_profile_name(name)
            .set_tags(self.iam_tags()?);
        let create = async || {
            call("CreateInstanceProfile", request.clone().send())
                .await
                .map(drop)
        };
        match self
            .entity(Kind::InstanceProfile, name, create)
            .await?
            .links
            .as_slice()
        {
            [] => {
                let request = iam
                    .add_role_to_instance_profile()
                    .instance_profile_name(name)
                    .role_name(role);
                // A profile is full with one role, which an attempt whose answer was lost has put there.
                unless(
                    Class::Quota,
                    self.aws
                        .once_known(|| call("AddRoleToInstanceProfile", request.clone().send()))
                        .await,
                )
                .map(drop)
            }
            [held] if held == role => Ok(()),
            others => Err(Error::invalid(format!(
                "instance profile {name} holds {}, not {role}; remove that role from it",
                others.join(", ")
            ))),
        }
    }
}

/// Makes the inline policy `name` of `role` be `wanted`.
pub(super) async fn policy(aws: &Aws, role: &str, name: &str, wanted: Option<Value>) -> Result<()> {
    let (iam, present) = (aws.iam(), lookup::policy(aws, role, name).await?);
    match wanted {
        Some(wanted) if present.as_deref().and_then(decoded).as_ref() != Some(&wanted) => {
            let request = iam
                .put_role_policy()
                .role_name(role)
                .policy_name(name)
                .policy_document(wanted.to_string());
            aws.once_known(|| call("PutRolePolicy", request.clone().send()))
                .await?;
        }
        None if present.is_some() => {
            let request = iam.delete_role_policy().role_name(role).policy_name(name);
            unless(Class::Gone, call("DeleteRolePolicy", request.send()).await)?;
        }
        _ => {}
    }
    Ok(())
}

/// IAM returns policies URL-encoded.
fn decoded(document: &str) -> Option<Value> {
    let (text, _) = url::form_urlencoded::parse(document.as_bytes()).next()?;
    serde_json::from_str(&text)
        .or_else(|_| serde_json::from_str(document))
        .ok()
}
