//! A fuzz target for each of hostel's parsers. `scripts/fuzz` runs them under libFuzzer, and a test
//! runs them briefly without it. `seeds/NAME/` has the first inputs of each, and those that once failed.
#![allow(clippy::expect_used, clippy::panic, clippy::unwrap_used)]

mod archives;
#[cfg(feature = "aws")]
mod aws;
mod boot;
mod commands;
mod input;
mod manifests;
mod mutation;
mod protocols;
mod scaler;
mod system;
#[cfg(test)]
mod tests;
mod tuning;
mod values;

pub use mutation::mutate;

/// Panics if a property does not hold. `None` if the parser refused the input.
pub type Target = fn(&[u8]) -> Option<()>;

pub const TARGETS: &[(&str, Target)] = &[
    ("quantity", values::quantity),
    ("duration", values::duration),
    ("version", values::version),
    ("names", values::names),
    ("selector", values::selector),
    ("pause", values::pause),
    ("cpu-list", values::cpu_list),
    ("manifest", manifests::manifest),
    ("yaml-copy", manifests::yaml_copy),
    ("admission", manifests::admission),
    ("plan", manifests::plan),
    ("machine-config", boot::machine_config),
    ("payload", boot::payload),
    ("user-data", boot::user_data),
    ("invitation", boot::invitation),
    ("token-secret", boot::token_secret),
    ("ec2-identity", boot::ec2_identity),
    ("tuned", tuning::tuned),
    ("tuning", tuning::tuning),
    ("node-tuning", tuning::node_tuning),
    ("verdict", tuning::verdict),
    ("tunnel-request", protocols::tunnel_request),
    ("tunnel-reply", protocols::tunnel_reply),
    ("ignition-request", protocols::ignition_request),
    ("certificate-request", protocols::certificate_request),
    ("supervisor", protocols::supervisor),
    ("guest-reply", protocols::guest_reply),
    ("app-wrapper", scaler::app_wrapper),
    ("provisioning-request", scaler::provisioning_request),
    ("kubelet-settings", scaler::kubelet_settings),
    ("ocm", scaler::ocm),
    ("machine-set-record", scaler::machine_set_record),
    ("pool-claim", scaler::pool_claim),
    ("autoscaling", scaler::autoscaling),
    ("flags", commands::flags),
    ("instascale", commands::instascale),
    ("backup-objects", commands::backup_objects),
    ("backup-file", archives::backup_file),
    ("backup-members", archives::backup_members),
    ("image", archives::image),
    ("resolv-conf", system::resolv_conf),
    ("passwd", system::passwd),
    ("proc", system::proc),
    ("numa-sysfs", system::numa_sysfs),
    ("numa-config", system::numa_config),
    ("condarc", system::condarc),
    ("package-lists", system::package_lists),
    ("elf", system::elf),
    #[cfg(feature = "aws")]
    ("aws", aws::descriptions),
];
