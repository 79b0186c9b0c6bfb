//! Finding and removing a cluster's IAM resources. IAM lists them without their tags.

use aws_sdk_iam::types::Tag;

use crate::error::{Class, Result, call, required, unless};
use crate::resource::{Found, Kind, Task};
use crate::roles::Issuer;
use crate::session::Aws;
use crate::tags::{self, OWNED};

pub(super) struct Held {
    pub found: Found,
    pub is_ours: bool,
    /// A role's trust policy, URL-encoded.
    pub trust: Option<String>,
}

/// Takes a role's or a profile's name, or a provider's ARN.
pub(super) async fn get(aws: &Aws, infra_id: &str, kind: Kind, id: &str) -> Result<Option<Held>> {
    let (iam, key) = (aws.iam(), tags::owner_key(infra_id));
    let held = |tags: &[Tag], links, trust| Held {
        found: Found {
            links,
            ..Found::new(kind, id, id)
        },
        is_ours: tags
            .iter()
            .any(|tag| tag.key() == key && tag.value() == OWNED),
        trust,
    };
    let answer = async {
        Ok(match kind {
            Kind::Role => {
                let role = required(
                    call("GetRole", iam.get_role().role_name(id).send())
                        .await?
                        .role,
                    "role",
                )?;
                held(
                    role.tags(),
                    Vec::new(),
                    role.assume_role_policy_document.clone(),
                )
            }
            Kind::InstanceProfile => {
                let answer = call(
                    "GetInstanceProfile",
                    iam.get_instance_profile().instance_profile_name(id).send(),
                )
                .await?;
                let profile = required(answer.instance_profile, "profile")?;
                held(
                    profile.tags(),
                    profile
                        .roles()
                        .iter()
                        .map(|role| role.role_name.clone())
                        .collect(),
                    None,
                )
            }
            _ => {
                let request = iam
                    .get_open_id_connect_provider()
                    .open_id_connect_provider_arn(id);
                held(
                    call("GetOpenIDConnectProvider", request.send())
                        .await?
                        .tags(),
                    Vec::new(),
                    None,
                )
            }
        })
    };
    unless(Class::Gone, answer.await)
}

/// An inline policy, URL-encoded.
pub(super) async fn policy(aws: &Aws, role: &str, name: &str) -> Result<Option<String>> {
    let request = aws
        .iam()
        .get_role_policy()
        .role_name(role)
        .policy_name(name);
    Ok(
        unless(Class::Gone, call("GetRolePolicy", request.send()).await)?
            .map(|it| it.policy_document),
    )
}

/// Whether a role that hostel made has been given a network.
pub(super) async fn may_launch(aws: &Aws, role: &str) -> Result<bool> {
    Ok(policy(aws, role, role)
        .await?
        .is_some_and(|it| it.contains("RunInstances")))
}

/// Names only narrow the search. The tag decides.
pub(crate) fn owned<'a>(aws: &'a Aws, infra_id: &'a str, kind: Kind) -> Task<'a, Vec<Found>> {
    Box::pin(async move {
        let iam = aws.iam();
        let mut candidates: Vec<String> = match kind {
            Kind::IssuerDocument => return documents(aws, infra_id).await,
            Kind::Role => {
                let roles = call(
                    "ListRoles",
                    iam.list_roles()
                        .into_paginator()
                        .items()
                        .send()
                        .try_collect(),
                )
                .await?;
                roles.into_iter().map(|role| role.role_name).collect()
            }
            Kind::InstanceProfile => {
                let pages = iam.list_instance_profiles().into_paginator().items().send();
                call("ListInstanceProfiles", pages.try_collect())
                    .await?
                    .into_iter()
                    .map(|it| it.instance_profile_name)
                    .collect()
            }
            _ => {
                let answer = call(
                    "ListOpenIDConnectProviders",
                    iam.list_open_id_connect_providers().send(),
                )
                .await?;
                answer
                    .open_id_connect_provider_list()
                    .iter()
                    .filter_map(|it| it.arn.clone())
                    .collect()
            }
        };
        candidates.retain(|id| {
            id.starts_with(&format!("{infra_id}-")) || id.ends_with(&format!("/{infra_id}"))
        });
        let mut ours = Vec::new();
        for id in candidates {
            ours.extend(
                get(aws, infra_id, kind, &id)
                    .await?
                    .filter(|held| held.is_ours)
                    .map(|held| held.found),
            );
        }
        Ok(ours)
    })
}

/// Those that the operator published and did not get to remove. The link is the bucket's region.
async fn documents(aws: &Aws, infra_id: &str) -> Result<Vec<Found>> {
    let mut found = Vec::new();
    for provider in owned(aws, infra_id, Kind::OidcProvider).await? {
        let issuer = provider
            .id
            .split_once('/')
            .and_then(|(_, address)| Issuer::parse(&format!("https://{address}")));
        let Some(issuer) = issuer.filter(|issuer| issuer.infra_id == infra_id) else {
            continue;
        };
        let aws = aws.in_region(&issuer.region);
        for key in issuer.documents() {
            let answer = call(
                "HeadObject",
                aws.s3()
                    .head_object()
                    .bucket(&issuer.bucket)
                    .key(&key)
                    .send(),
            )
            .await;
            // To whoever may not list the bucket, S3 refuses a missing key.
            if unless(Class::NotAllowed, unless(Class::Gone, answer))?
                .flatten()
                .is_some()
            {
                let document =
                    Found::new(Kind::IssuerDocument, format!("{}/{key}", issuer.bucket), "");
                found.push(Found {
                    links: vec![issuer.region.clone()],
                    ..document
                });
            }
        }
    }
    Ok(found)
}

pub(crate) fn remove_document<'a>(aws: &'a Aws, document: &'a Found) -> Task<'a, ()> {
    Box::pin(async move {
        let (bucket, key) = required(document.id.split_once('/'), "key")?;
        let aws = aws.in_region(required(document.links.first(), "region")?);
        call(
            "DeleteObject",
            aws.s3().delete_object().bucket(bucket).key(key).send(),
        )
        .await
        .map(drop)
    })
}

/// Policies that others attached are detached, not deleted.
pub(crate) fn remove_role<'a>(aws: &'a Aws, name: &'a str) -> Task<'a, ()> {
    Box::pin(async move {
        let iam = aws.iam();
        let pages = iam
            .list_role_policies()
            .role_name(name)
            .into_paginator()
            .items()
            .send();
        for policy in call("ListRolePolicies", pages.try_collect()).await? {
            unless(
                Class::Gone,
                call(
                    "DeleteRolePolicy",
                    iam.delete_role_policy()
                        .role_name(name)
                        .policy_name(policy)
                        .send(),
                )
                .await,
            )?;
        }
        let pages = iam
            .list_attached_role_policies()
            .role_name(name)
            .into_paginator()
            .items()
            .send();
        for policy in call("ListAttachedRolePolicies", pages.try_collect()).await? {
            let request = iam
                .detach_role_policy()
                .role_name(name)
                .set_policy_arn(policy.policy_arn);
            unless(Class::Gone, call("DetachRolePolicy", request.send()).await)?;
        }
        call("DeleteRole", iam.delete_role().role_name(name).send())
            .await
            .map(drop)
    })
}
