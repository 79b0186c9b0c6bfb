//! From flags to a pool's options on AWS. This needs no SDK.

use anyhow::{Context as _, Result, ensure};
use hostel_api::hosted_cluster::HostedCluster;
use hostel_api::keys::IMDS_TOKENS;
use hostel_api::node_pool::{
    Arch, AwsPlatform, AwsResourceRef, NodePool, PlatformType, RootVolume,
};
use kube::ResourceExt;

#[derive(clap::Args)]
#[command(next_help_heading = "Instances")]
pub struct Instances {
    /// The EC2 instance type [default: m5.large; on arm64, m6g.large]
    #[arg(long, value_name = "TYPE")]
    instance_type: Option<String>,
    /// A machine image that boots by Ignition [default: looked up once by the operator]
    #[arg(long, value_parser = id("ami-"), value_name = "ID")]
    ami: Option<String>,
    /// The root volume's type
    #[arg(long, default_value = "gp3", value_parser = ["gp2", "gp3", "io1", "io2", "standard"], value_name = "TYPE")]
    root_volume_type: String,
    /// The root volume's size
    #[arg(long, default_value_t = 120, value_parser = clap::value_parser!(i64).range(8..=65_536), value_name = "GIB")]
    root_volume_size: i64,
    /// The root volume's provisioned operations a second
    #[arg(long, required_if_eq_any = [("root_volume_type", "io1"), ("root_volume_type", "io2")], value_parser = clap::value_parser!(i64).range(100..), value_name = "N")]
    root_volume_iops: Option<i64>,
    /// The ID or ARN of the KMS key that encrypts the root volume [default: the account's]
    #[arg(long, value_name = "KEY")]
    root_volume_kms_key: Option<String>,
}

#[derive(clap::Args)]
#[command(after_help = "Examples:
  hostel create nodepool aws --cluster-name prod --name big --instance-type m5.4xlarge
  hostel create nodepool aws --cluster-name prod --name arm --arch arm64 --subnet-id subnet-0a1b2c --render")]
pub struct PoolFlags {
    #[command(flatten)]
    instances: Instances,
    /// The IAM instance profile [default: <infra ID>-worker]
    #[arg(long, value_name = "NAME")]
    instance_profile: Option<String>,
    /// The subnet [default: the cluster's]
    #[arg(long, value_parser = id("subnet-"), value_name = "ID")]
    subnet_id: Option<String>,
    /// A security group besides the cluster's own; may be repeated
    #[arg(long, value_parser = id("sg-"), value_name = "ID")]
    securitygroup_id: Vec<String>,
}

pub(super) fn id(
    prefix: &'static str,
) -> impl Fn(&str) -> Result<String, String> + Clone + Send + Sync {
    move |text| {
        let checked = super::dns_label(text)
            .ok()
            .filter(|id| id.starts_with(prefix));
        checked.ok_or_else(|| format!("write an ID that begins with {prefix}"))
    }
}

pub fn by_id(id: &str) -> AwsResourceRef {
    AwsResourceRef {
        id: Some(id.to_owned()),
        filters: Vec::new(),
    }
}

impl Instances {
    pub fn place(
        &self,
        pool: &mut NodePool,
        subnet: AwsResourceRef,
        profile: String,
        groups: &[String],
    ) {
        let default_type = if pool.spec.arch == Arch::Arm64 {
            "m6g.large"
        } else {
            "m5.large"
        };
        pool.annotations_mut()
            .insert(IMDS_TOKENS.to_owned(), "required".to_owned());
        pool.spec.platform.aws = Some(AwsPlatform {
            instance_type: self
                .instance_type
                .as_deref()
                .unwrap_or(default_type)
                .to_owned(),
            ami: self.ami.clone(),
            subnet,
            instance_profile: Some(profile),
            security_groups: groups.iter().map(|id| by_id(id)).collect(),
            root_volume: Some(RootVolume {
                size: self.root_volume_size,
                type_: self.root_volume_type.clone(),
                iops: self.root_volume_iops,
                encrypted: Some(true),
                encryption_key: self.root_volume_kms_key.clone(),
            }),
            ..AwsPlatform::default()
        });
    }
}

impl PoolFlags {
    pub fn needs_cluster(&self) -> bool {
        self.subnet_id.is_none() || self.instance_profile.is_none()
    }

    pub fn place(&self, pool: &mut NodePool, cluster: Option<&HostedCluster>) -> Result<()> {
        let spec = cluster.map(|cluster| &cluster.spec);
        ensure!(
            spec.is_none_or(|spec| spec.platform.type_ == PlatformType::Aws),
            "cluster {} is not on AWS",
            pool.spec.cluster_name
        );
        let of_cluster = || {
            spec?
                .platform
                .aws
                .as_ref()?
                .cloud_provider_config
                .as_ref()?
                .subnet
                .clone()
        };
        let subnet = self.subnet_id.as_deref().map(by_id).or_else(of_cluster);
        let profile = self
            .instance_profile
            .clone()
            .or_else(|| Some(format!("{}-worker", spec?.infra_id.as_ref()?)));
        self.instances.place(
            pool,
            subnet.context("the cluster names no subnet; give --subnet-id")?,
            profile.context("the cluster has no infra ID yet; give --instance-profile")?,
            &self.securitygroup_id,
        );
        Ok(())
    }
}
