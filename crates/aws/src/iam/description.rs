//! The description of a cluster's IAM resources, in HyperShift's format.

use std::path::Path;

use hostel_api::hosted_cluster::AwsRoles;
use serde::Serialize;

use crate::error::Result;
use crate::file::{self, Fields};

/// The order of the fields is part of the format.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Description {
    pub region: String,
    pub profile_name: String,
    #[serde(rename = "infraID")]
    pub infra_id: String,
    #[serde(rename = "issuerURL")]
    pub issuer_url: String,
    pub roles: Roles,
    /// Always empty, like the next.
    #[serde(rename = "kmsKeyARN")]
    pub kms_key_arn: String,
    #[serde(rename = "kmsProviderRoleARN")]
    pub kms_provider_role_arn: String,
}

/// The three that only OpenShift uses are empty.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Roles {
    #[serde(rename = "ingressARN")]
    pub ingress: String,
    #[serde(rename = "imageRegistryARN")]
    pub image_registry: String,
    #[serde(rename = "storageARN")]
    pub storage: String,
    #[serde(rename = "networkARN")]
    pub network: String,
    #[serde(rename = "kubeCloudControllerARN")]
    pub cloud_controller: String,
    #[serde(rename = "nodePoolManagementARN")]
    pub node_pool: String,
    #[serde(rename = "controlPlaneOperatorARN")]
    pub control_plane_operator: String,
}

impl Description {
    pub fn read(path: &Path) -> Result<Self> {
        file::read("--iam-json", path, Self::from_fields)
    }

    fn from_fields(fields: &Fields) -> Result<Self> {
        let is_name = |text: &str| {
            (1..=128).contains(&text.len())
                && text
                    .chars()
                    .all(|c| c.is_ascii_alphanumeric() || "+=,.@_-".contains(c))
        };
        let roles = fields.object("roles")?;
        let arn = |key: &str, is_optional: bool| {
            let is_arn = |text: &str| {
                text.starts_with("arn:")
                    && text.contains(":role/")
                    && text.bytes().all(|byte| byte.is_ascii_graphic())
            };
            roles.checked(key, "the ARN of a role", |text| {
                is_arn(text) || (is_optional && text.is_empty())
            })
        };
        Ok(Self {
            region: fields.text("region")?,
            infra_id: fields.label("infraID")?,
            profile_name: fields.checked(
                "profileName",
                "the name of an instance profile",
                is_name,
            )?,
            issuer_url: fields.checked("issuerURL", "an https:// URL", super::is_issuer_url)?,
            roles: Roles {
                node_pool: arn("nodePoolManagementARN", false)?,
                control_plane_operator: arn("controlPlaneOperatorARN", false)?,
                cloud_controller: arn("kubeCloudControllerARN", true)?,
                storage: arn("storageARN", true)?,
                ..Roles::default()
            },
            kms_key_arn: fields.checked(
                "kmsKeyARN",
                "empty, as hostel cannot encrypt Secrets with KMS",
                str::is_empty,
            )?,
            kms_provider_role_arn: String::new(),
        })
    }

    /// Those that hostel acts on.
    pub fn roles_ref(&self) -> AwsRoles {
        let given = |arn: &String| Some(arn.clone()).filter(|arn| !arn.is_empty());
        AwsRoles {
            node_pool_management: given(&self.roles.node_pool),
            control_plane_operator: given(&self.roles.control_plane_operator),
            kube_cloud_controller: given(&self.roles.cloud_controller),
            storage: given(&self.roles.storage),
            ..AwsRoles::default()
        }
    }
}
