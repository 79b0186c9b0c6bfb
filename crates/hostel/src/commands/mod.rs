//! One module for each command.

mod backup;
mod completions;
mod create;
mod dashboard;
mod destroy;
mod down;
mod dump;
mod each;
pub mod fuzzing;
mod install;
mod load;
mod logs;
pub mod node;
mod numa;
mod operator;
mod plan;
mod restore;
mod rotate;
mod scaler;
mod sleep;
mod status;
mod supervise;
mod tuning;
mod tunnel;
mod uninstall;
mod up;

use std::process::ExitCode;

use crate::context::Context;

#[derive(clap::Subcommand)]
pub enum Command {
    Up(up::Args),
    Down(down::Args),
    Status(status::Args),
    Dashboard(dashboard::Args),
    Logs(logs::Args),
    Dump(dump::Args),
    Create(create::Args),
    Destroy(destroy::Args),
    Sleep(sleep::SleepArgs),
    Wake(sleep::WakeArgs),
    Rotate(rotate::Args),
    Plan(plan::Args),
    Tuning(tuning::Args),
    Load(load::Args),
    Node(node::Args),
    Install(Box<install::Args>),
    Uninstall(Box<uninstall::Args>),
    Backup(Box<backup::Args>),
    Restore(Box<restore::Args>),
    Numa(Box<numa::Args>),
    Tunnel(Box<tunnel::Args>),
    Operator(Box<operator::Args>),
    Scaler(Box<scaler::Args>),
    Completions(completions::Args),
    /// The daemon that keeps a home's processes running
    #[command(hide = true)]
    Supervise,
}

impl Command {
    pub async fn run(self, context: &Context) -> anyhow::Result<ExitCode> {
        match self {
            Self::Up(args) => up::run(args, context).await,
            Self::Down(args) => down::run(args, context).await,
            Self::Node(args) => node::run(args, context).await,
            Self::Operator(args) => operator::run(*args, context).await,
            Self::Scaler(args) => scaler::run(*args, context).await,
            Self::Status(args) => status::run(args, context).await,
            Self::Create(args) => create::run(args, context).await,
            Self::Destroy(args) => destroy::run(args, context).await,
            Self::Logs(args) => logs::run(args, context).await,
            Self::Dump(args) => dump::run(args, context).await,
            Self::Dashboard(args) => dashboard::run(args, context).await,
            Self::Sleep(args) => sleep::sleep(args, context).await,
            Self::Wake(args) => sleep::wake(args, context).await,
            Self::Rotate(args) => rotate::run(args, context).await,
            Self::Plan(args) => plan::run(args, context).await,
            Self::Tuning(args) => tuning::run(args),
            Self::Load(args) => load::run(args, context).await,
            Self::Install(args) => install::run(*args, context).await,
            Self::Uninstall(args) => uninstall::run(*args, context).await,
            Self::Backup(args) => backup::run(*args, context).await,
            Self::Restore(args) => restore::run(*args, context).await,
            Self::Numa(args) => numa::run(*args, context).await,
            Self::Tunnel(args) => tunnel::run(*args, context).await,
            Self::Completions(args) => completions::run(args),
            Self::Supervise => supervise::run(context).await,
        }
    }
}
