//! The flags of `destroy cluster|infra|iam aws`.
#![cfg_attr(not(feature = "aws"), allow(dead_code))]

#[cfg(feature = "aws")]
mod resources;

use std::time::Duration;

use crate::commands::create::aws::Account;
#[cfg(not(feature = "aws"))]
pub(super) use crate::commands::create::aws::{
    refuse as destroy_cluster, refuse as destroy_iam, refuse as destroy_infra,
};
use crate::commands::create::dns_label;
use crate::confirm::Confirmation;
use crate::output::OutputArgs;
#[cfg(feature = "aws")]
pub(super) use resources::{destroy_cluster, destroy_iam, destroy_infra};

#[derive(clap::Args)]
pub struct Options {
    /// List what would go, and remove nothing
    #[arg(long)]
    pub dry_run: bool,
    /// How long to wait for resources that are in use or on their way out
    #[arg(long, default_value = "15m", value_parser = hostel_api::duration::parse, value_name = "DURATION")]
    pub aws_infra_grace_period: Duration,
    #[command(flatten)]
    pub account: Account,
}

#[derive(clap::Args)]
#[command(after_help = "Examples:
  hostel destroy iam aws --infra-id dev-1")]
pub struct IamFlags {
    /// The name that marks the resources
    #[arg(long, value_parser = dns_label, value_name = "ID")]
    pub infra_id: String,
    #[command(flatten)]
    pub confirmation: Confirmation,
    #[command(flatten)]
    pub output: OutputArgs,
    #[command(flatten)]
    pub options: Options,
}

#[derive(clap::Args)]
pub struct Leftovers {
    /// Also delete the EBS volumes that bear the cluster's tag, with their data
    #[arg(long)]
    pub delete_volumes: bool,
    // HyperShift needs these to find DNS zones.
    #[arg(long = "base-domain", hide = true)]
    _base_domain: Option<String>,
    #[arg(long = "base-domain-prefix", hide = true)]
    _base_domain_prefix: Option<String>,
}

#[derive(clap::Args)]
#[command(after_help = "Examples:
  hostel destroy infra aws --infra-id dev-1 --region eu-west-1 --dry-run
  hostel destroy infra aws --infra-id dev-1 --region eu-west-1 --delete-volumes")]
pub struct InfraFlags {
    #[arg(long = "name", hide = true)]
    _name: Option<String>,
    #[command(flatten)]
    pub leftovers: Leftovers,
    #[command(flatten)]
    pub common: IamFlags,
}

#[derive(clap::Args)]
pub struct ClusterFlags {
    /// For a cluster that is gone or was never finished [default: the cluster's, else the one that `create` derives]
    #[arg(long, value_parser = dns_label, value_name = "ID")]
    pub infra_id: Option<String>,
    /// Keep the roles, the instance profile and the OIDC provider
    #[arg(long)]
    pub preserve_iam: bool,
    /// Remove the instances and the network even if the operator has not finished within --timeout
    #[arg(long)]
    pub force: bool,
    #[command(flatten)]
    pub leftovers: Leftovers,
    #[command(flatten)]
    pub options: Options,
}
