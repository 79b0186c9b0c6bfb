//! What a node runs of hostel. `hostel-node` has these commands alone, so that an instance need
//! not download the operator. `hostel` has them too.

mod agent;
pub mod allocator;
mod ec2;
mod installed;
mod join;
mod leave;
pub mod process;
mod system;
mod vm;

use std::process::ExitCode;

use clap::Parser;
use tokio::runtime::Builder;

#[derive(clap::Subcommand)]
pub enum Command {
    Join(join::Args),
    Leave(leave::Args),
    /// What a local node's init runs
    #[command(hide = true)]
    Agent,
    /// What the systemd unit of an EC2 instance runs
    #[command(hide = true)]
    Ec2(ec2::Args),
    /// What an EC2 instance's kubelet runs for a password to ECR
    #[command(hide = true)]
    EcrCredentials(ec2::EcrArgs),
    /// What the systemd unit of a local virtual machine runs
    #[command(hide = true)]
    Vm,
}

impl Command {
    pub async fn run(self) -> anyhow::Result<ExitCode> {
        match self {
            Self::Join(args) => join::run(args).await,
            Self::Leave(args) => leave::run(args).await,
            Self::Vm => vm::run().await,
            Self::Agent => agent::run().await,
            Self::Ec2(args) => ec2::run(args).await,
            Self::EcrCredentials(args) => ec2::print_ecr_credentials(args).await,
        }
    }
}

/// What a node runs of hostel
#[derive(Parser)]
#[command(name = "hostel-node", version)]
enum Cli {
    /// The commands of `hostel node` that run on the node
    #[command(subcommand)]
    Node(Command),
}

pub fn main() -> ExitCode {
    if let Some(code) = hostel_agent::node::run_as_cni_plugin() {
        return code;
    }
    let Cli::Node(command) = Cli::parse();
    allocator::configure();
    process::run(Builder::new_multi_thread(), command.run())
}
