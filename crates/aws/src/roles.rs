//! The names of a cluster's IAM roles, and who may assume them.

use hostel_api::name_syntax::is_dns_label;

use crate::error::{Error, Result};

/// What a cluster's tokens may be issued for.
pub const AUDIENCES: [&str; 2] = ["openshift", "sts.amazonaws.com"];

/// The namespace and name of the ConfigMap whose `name` and `region` are the operator's bucket for issuers.
pub const BUCKET_CONFIG_MAP: (&str, &str) = ("kube-public", "oidc-storage-provider-s3-config");

/// A role that is opened by a token of the cluster's issuer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Role {
    CloudController,
    NodePool,
    ControlPlaneOperator,
    Storage,
}

impl Role {
    pub const ALL: [Self; 4] = [
        Self::CloudController,
        Self::NodePool,
        Self::ControlPlaneOperator,
        Self::Storage,
    ];

    fn job(self) -> &'static str {
        match self {
            Self::CloudController => "cloud-controller",
            Self::NodePool => "node-pool",
            Self::ControlPlaneOperator => "control-plane-operator",
            Self::Storage => "aws-ebs-csi-driver-controller",
        }
    }

    pub fn name(self, infra_id: &str) -> String {
        format!("{infra_id}-{}", self.job())
    }

    /// The `sub` claim that it trusts. A hosted cluster's administrator can get a token for any service
    /// account, so only the role of a driver that runs there trusts one.
    pub fn subject(self) -> String {
        match self {
            Self::Storage => self.account_subject(),
            _ => format!("hostel:{}", self.job()),
        }
    }

    /// What it trusts if HyperShift or the first release made it.
    pub fn account_subject(self) -> String {
        let account = match self {
            Self::CloudController => "kube-controller-manager",
            Self::NodePool => "capa-controller-manager",
            Self::ControlPlaneOperator => "control-plane-operator",
            Self::Storage => "ebs-csi-controller-sa",
        };
        format!("system:serviceaccount:kube-system:{account}")
    }
}

pub fn worker_role(infra_id: &str) -> String {
    format!("{infra_id}-worker-role")
}

pub(crate) fn default_group(infra_id: &str) -> String {
    format!("{infra_id}-default-sg")
}

pub fn worker_profile(infra_id: &str) -> String {
    format!("{infra_id}-worker")
}

/// A cluster's token issuer, whose discovery documents are in an S3 bucket.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Issuer {
    pub bucket: String,
    pub region: String,
    pub infra_id: String,
}

impl Issuer {
    pub fn url(&self) -> String {
        let suffix = if self.region.starts_with("cn-") {
            ".cn"
        } else {
            ""
        };
        format!(
            "https://{}.s3.{}.amazonaws.com{suffix}/{}",
            self.bucket, self.region, self.infra_id
        )
    }

    /// S3's certificate does not cover a name with dots.
    pub(crate) fn check_bucket(&self) -> Result<()> {
        let Self { bucket, region, .. } = self;
        if is_dns_label(bucket) && bucket.len() >= 3 && is_dns_label(region) {
            return Ok(());
        }
        Err(Error::invalid(format!(
            "the bucket {bucket:?} in region {region:?} cannot serve an issuer; its name must be 3 to 63 lowercase letters, digits and dashes"
        )))
    }

    /// The reverse of [`Self::url`].
    pub fn parse(url: &str) -> Option<Self> {
        let (host, infra_id) = url.strip_prefix("https://")?.split_once('/')?;
        let (bucket, domain) = host.rsplit_once(".s3.")?;
        let issuer = Self {
            bucket: bucket.to_owned(),
            region: domain.split('.').next()?.to_owned(),
            infra_id: infra_id.to_owned(),
        };
        (issuer.url() == url && !infra_id.is_empty() && !infra_id.contains('/')).then_some(issuer)
    }

    /// The keys of the discovery document and of the key set.
    pub fn documents(&self) -> [String; 2] {
        [".well-known/openid-configuration", "openid/v1/jwks"]
            .map(|path| format!("{}/{path}", self.infra_id))
    }
}
