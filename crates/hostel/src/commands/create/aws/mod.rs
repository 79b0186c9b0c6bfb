//! The flags of the commands for AWS. They are there in every binary, so that one without the SDK can say how to get it.
#![cfg_attr(not(feature = "aws"), allow(dead_code))]

#[cfg(feature = "aws")]
pub mod checks;
#[cfg(feature = "aws")]
mod cluster;
pub mod nodes;
#[cfg(feature = "aws")]
mod objects;
#[cfg(feature = "aws")]
mod resources;

use std::path::PathBuf;

#[cfg(feature = "aws")]
pub use cluster::{create_cluster, default_infra_id, refuse_other_users};
use ipnet::Ipv4Net;
#[cfg(feature = "aws")]
pub use resources::{create_bucket, create_iam, create_infra, show_progress};
#[cfg(not(feature = "aws"))]
pub use without_sdk::{
    create_cluster, refuse, refuse as create_bucket, refuse as create_iam, refuse as create_infra,
};

use super::cluster::key_value;
use super::dns_label;
use crate::output::OutputArgs;

/// Who acts, and where.
#[derive(clap::Args)]
#[command(next_help_heading = "AWS account")]
pub struct Account {
    /// The region [default: the description's or the cluster's, else us-east-1]
    #[arg(long, value_parser = dns_label)]
    pub region: Option<String>,
    /// A credentials file [default: the AWS SDK's usual sources, such as AWS_PROFILE]
    #[arg(long, value_name = "FILE")]
    aws_creds: Option<PathBuf>,
    /// A role to assume with those credentials
    #[arg(long, value_name = "ARN")]
    role_arn: Option<String>,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Network")]
pub struct Network {
    /// The domain that the cluster's names would lie below
    #[arg(long, value_parser = domain, value_name = "DOMAIN")]
    base_domain: Option<String>,
    /// What stands before the base domain in the private zone, or `none` [default: the cluster's name]
    #[arg(long, value_parser = domain, value_name = "PREFIX")]
    base_domain_prefix: Option<String>,
    /// Also make HyperShift's two private DNS zones. Until you fill them, they hide the public names below them
    #[arg(long, requires = "base_domain")]
    private_zones: bool,
    /// Availability zones, separated by commas [default: the region's first]
    #[arg(long, value_delimiter = ',', value_parser = dns_label)]
    zones: Vec<String>,
    /// The VPC's addresses, from a /16 to a /24
    #[arg(long, default_value = "10.0.0.0/16", value_name = "CIDR")]
    vpc_cidr: Ipv4Net,
    /// One NAT gateway for all zones: cheaper, and lost with the first zone
    #[arg(long, conflicts_with = "public_only")]
    single_nat_gateway: bool,
    /// No private subnets and no NAT gateways; nodes get public addresses
    #[arg(long)]
    public_only: bool,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Token issuer")]
pub struct Issuer {
    /// The bucket in which the operator publishes issuers [default: the one given to `hostel install`]
    #[arg(long = "oidc-storage-provider-s3-bucket-name", value_name = "BUCKET")]
    bucket: Option<String>,
    /// That bucket's region [default: likewise]
    #[arg(long = "oidc-storage-provider-s3-region", value_name = "REGION")]
    bucket_region: Option<String>,
    /// An issuer that you publish yourself, and whose OIDC provider exists
    #[arg(long, conflicts_with_all = ["bucket", "bucket_region"], value_name = "URL")]
    oidc_issuer_url: Option<String>,
}

#[derive(clap::Args)]
pub struct Workers {
    /// Let nodes pull images from ECR; --ecr-pull=false takes that away
    #[arg(long, num_args = 0..=1, require_equals = true, default_missing_value = "true", value_name = "BOOL")]
    ecr_pull: Option<bool>,
}

#[derive(clap::Args)]
#[command(after_help = "Examples:
  hostel create bucket aws --name example-issuers --region eu-west-1")]
pub struct BucketFlags {
    /// The bucket's name, which no other AWS account may have taken
    #[arg(long, value_parser = dns_label)]
    name: String,
    #[command(flatten)]
    account: Account,
}

#[derive(clap::Args)]
pub struct ExtraTags {
    /// Tags for every resource, separated by commas
    #[arg(long, value_delimiter = ',', value_parser = key_value, value_name = "KEY=VALUE")]
    additional_tags: Vec<(String, String)>,
}

/// What `create infra` and `create iam` share.
#[derive(clap::Args)]
pub struct Described {
    /// The name that marks the resources; unique in the account
    #[arg(long, value_parser = dns_label, value_name = "ID")]
    infra_id: String,
    #[command(flatten)]
    tags: ExtraTags,
    /// Write the description to this file [default: standard output]
    #[arg(long, value_name = "FILE")]
    output_file: Option<PathBuf>,
    /// Make every check, list what would be created, and create nothing
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    output: OutputArgs,
}

#[derive(clap::Args)]
#[command(after_help = "Examples:
  hostel create infra aws --infra-id dev-1 --output-file infra.json
  hostel create infra aws --infra-id dev-1 --region eu-west-1 --zones eu-west-1a,eu-west-1b --dry-run")]
pub struct InfraFlags {
    /// The cluster's name, for its private DNS zones
    #[arg(long, default_value = "example", value_parser = dns_label)]
    name: String,
    #[command(flatten)]
    described: Described,
    #[command(flatten)]
    network: Network,
    #[command(flatten)]
    account: Account,
}

#[derive(clap::Args)]
#[command(after_help = "Examples:
  hostel create iam aws --infra-id dev-1 --output-file iam.json
  hostel create iam aws --infra-id dev-1 --oidc-storage-provider-s3-bucket-name issuers --oidc-storage-provider-s3-region us-east-1")]
pub struct IamFlags {
    #[command(flatten)]
    described: Described,
    /// The VPC that the roles are held to [default: the one that has the infra ID's tag, or its nodes]
    #[arg(long, value_parser = nodes::id("vpc-"), value_name = "ID")]
    vpc_id: Option<String>,
    #[command(flatten)]
    workers: Workers,
    // HyperShift requires these three, for roles that only OpenShift has.
    #[arg(long = "public-zone-id", hide = true)]
    _public_zone: Option<String>,
    #[arg(long = "private-zone-id", hide = true)]
    _private_zone: Option<String>,
    #[arg(long = "local-zone-id", hide = true)]
    _local_zone: Option<String>,
    #[command(flatten)]
    issuer: Issuer,
    #[command(flatten)]
    account: Account,
}

#[derive(clap::Args)]
#[command(after_help = "Examples:
  hostel create cluster aws --name prod --zones us-east-1a,us-east-1b --node-pool-replicas 2
  hostel create cluster aws --name prod --infra-json infra.json --iam-json iam.json --render")]
pub struct ClusterFlags {
    // HyperShift's other values would be a promise that the endpoints are private.
    #[arg(long = "endpoint-access", hide = true, value_parser = ["Public"])]
    _endpoint_access: Option<String>,
    /// Use the network that this description names, and create none
    #[arg(long, conflicts_with_all = ["zones", "vpc_cidr", "single_nat_gateway", "public_only", "private_zones"], value_name = "FILE")]
    infra_json: Option<PathBuf>,
    /// Use the roles that this description names, and create none
    #[arg(long, conflicts_with_all = ["bucket", "bucket_region", "oidc_issuer_url", "ecr_pull"], value_name = "FILE")]
    iam_json: Option<PathBuf>,
    /// Go on although the control plane has a private address, because you will connect the new VPC to it
    #[arg(long)]
    private_control_plane: bool,
    #[command(flatten)]
    workers: Workers,
    /// The PEM private key of an issuer that you publish yourself
    #[arg(long, value_name = "FILE")]
    sa_token_issuer_private_key_path: Option<PathBuf>,
    #[command(flatten)]
    tags: ExtraTags,
    #[command(flatten)]
    instances: nodes::Instances,
    #[command(flatten)]
    network: Network,
    #[command(flatten)]
    issuer: Issuer,
    #[command(flatten)]
    account: Account,
}

fn domain(text: &str) -> Result<String, std::convert::Infallible> {
    Ok(text.trim_end_matches('.').to_lowercase())
}

#[cfg(not(feature = "aws"))]
mod without_sdk {
    use anyhow::{Result, bail};

    use crate::context::Context;

    pub async fn refuse<Flags>(_: Flags, _: &Context) -> Result<()> {
        bail!(
            "this hostel was built without AWS support; get one with it by `cargo install --locked --path crates/hostel --features aws`"
        )
    }

    pub async fn create_cluster<Shared, Flags>(
        _: Shared,
        flags: Flags,
        context: &Context,
    ) -> Result<()> {
        refuse(flags, context).await
    }
}
