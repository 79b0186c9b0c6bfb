//! What the fuzz targets need of private parsers.

use clap::{Arg, CommandFactory};
use hostel_scaler::backend::ocm::Credentials;
use k8s_openapi::api::core::v1::{ConfigMap, Secret};

use super::scaler::instascale;

/// For each flag that takes a value, a command with that flag's parser alone, named like `hostel up --timeout`.
pub fn flags() -> Vec<clap::Command> {
    let (mut flags, mut commands) = (Vec::new(), vec![(String::new(), crate::Cli::command())]);
    while let Some((above, command)) = commands.pop() {
        let path = format!("{above}{} ", command.get_name());
        let with_values = command
            .get_arguments()
            .filter(|it| it.get_action().takes_values());
        flags.extend(with_values.map(|flag| {
            let name = flag.get_long().unwrap_or(flag.get_id().as_str());
            let value = Arg::new("value").value_parser(flag.get_value_parser().clone());
            let alone = clap::Command::new("flag").arg(value);
            alone.bin_name(format!("{path}--{name}"))
        }));
        commands.extend((command.get_subcommands()).map(|it| (path.clone(), it.clone())));
    }
    flags
}

pub fn instascale_max_nodes(map: &ConfigMap) -> Option<u32> {
    instascale::Config::parse(map).ok().map(|it| it.max_nodes)
}

pub fn instascale_credentials(secret: &Secret) -> Option<Credentials> {
    instascale::credentials(secret)
}
