//! What a node runs of hostel. `hostel-node` has these commands alone, so that an instance need
//! not download the operator. `hostel` has them too.

mod agent;
pub mod allocator;
mod ec2;
mod join;
pub mod process;
mod system;

use std::process::ExitCode;

use clap::Parser;
use tokio::runtime::Builder;

#[derive(clap::Subcommand)]
pub enum Command {
    Join(join::Args),
    /// What a local node's init runs
    #[command(hide = true)]
    Agent,
    /// What the systemd unit of an EC2 instance runs
    #[command(hide = true)]
    Ec2(ec2::Args),
}

impl Command {
    pub async fn run(self) -> anyhow::Result<ExitCode> {
        match self {
            Self::Join(args) => join::run(args).await,
            Self::Agent => agent::run().await,
            Self::Ec2(args) => ec2::run(args).await,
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
    let Cli::Node(command) = Cli::parse();
    allocator::configure();
    process::run(Builder::new_multi_thread(), command.run())
}
