//! Flags from annotations and feature gates.

use hostel_api::hosted_cluster::{HostedCluster, configuration::PlaneConfiguration};
use kube::ResourceExt;

use super::{API_SERVER, Options};
use crate::{Component, Role};

/// Followed by the component's name.
const EXTRA_FLAGS: &str = "extra-flags.hostel.dev/";
const HYPERSHIFT: &str = "hypershift.openshift.io/";
/// HyperShift's annotations, with the API server's flag and what follows the value.
const ANNOTATIONS: [(&str, &str, &str); 5] = [
    ("event-ttl-minutes", "event-ttl", "m"),
    ("kube-apiserver-goaway-chance", "goaway-chance", ""),
    (
        "kube-apiserver-max-mutating-requests-inflight",
        "max-mutating-requests-inflight",
        "",
    ),
    (
        "kube-apiserver-max-requests-inflight",
        "max-requests-inflight",
        "",
    ),
    ("kube-apiserver-verbosity-level", "v", ""),
];
const VARIABLES: [(&str, &str); 2] = [
    ("kube-apiserver-gogc", "GOGC"),
    ("kube-apiserver-gomemlimit", "GOMEMLIMIT"),
];

/// Of the flags that hostel sets, those that it does not depend on. A list is added to.
const OVERRIDABLE: [&str; 15] = [
    "audit-log-maxage",
    "audit-log-maxbackup",
    "audit-log-maxsize",
    "controllers",
    "election-timeout",
    "enable-admission-plugins",
    "feature-gates",
    "heartbeat-interval",
    "kube-api-burst",
    "kube-api-qps",
    "log-level",
    "profiling",
    "service-account-extend-token-expiration",
    "snapshot-count",
    "terminated-pod-gc-threshold",
];
/// hostel does not always set these. A component would accept them, and then not find or not
/// keep its data, or not do its work.
const UNSAFE: [&str; 13] = [
    "config",
    "config-file",
    "discovery",
    "discovery-srv",
    "etcd-prefix",
    "etcd-servers-overrides",
    "force-new-cluster",
    "initial-cluster-state",
    "master",
    "quota-backend-bytes",
    "unsafe-no-fsync",
    "wal-dir",
    "write-config-to",
];

fn name_of(flag: &str) -> &str {
    let flag = flag.trim_start_matches('-');
    flag.split_once('=').map_or(flag, |(name, _)| name)
}

/// Flags are separated by white space, which a value may hold too unless `--` follows it.
fn split(text: &str) -> Result<Vec<String>, String> {
    let mut flags: Vec<String> = Vec::new();
    for word in text.split_whitespace() {
        let name = name_of(word);
        let is_plain = !name.is_empty()
            && name
                .bytes()
                .all(|it| matches!(it, b'a'..=b'z' | b'0'..=b'9' | b'-'));
        match flags.last_mut() {
            Some(last) if last.contains('=') && !word.starts_with("--") => {
                *last += &format!(" {word}")
            }
            _ if word.strip_prefix("--").is_none_or(|it| it.starts_with('-')) || !is_plain => {
                return Err(format!("write each flag like --name=value, not {word:?}"));
            }
            _ if UNSAFE.contains(&name) => {
                return Err(format!("--{name} is not safe under hostel; remove it"));
            }
            _ => flags.push(word.to_owned()),
        }
    }
    Ok(flags)
}

impl Options {
    pub(super) fn add_flags(
        &mut self,
        cluster: &HostedCluster,
        configuration: &PlaneConfiguration,
    ) -> Result<(), String> {
        const GATES: &str = "spec.configuration.featureGate";
        for (gate, is_on) in configuration.feature_gate.gates() {
            if gate.is_empty() || !gate.chars().all(|it| it.is_ascii_alphanumeric()) {
                return Err(format!(
                    "{GATES}.customNoUpgrade: {gate:?} is not the name of a feature gate"
                ));
            }
            for role in [Role::ApiServer, Role::ControllerManager, Role::Scheduler] {
                self.flag(role, GATES, format!("--feature-gates={gate}={is_on}"));
            }
        }
        for origin in &configuration.api_server.cors_origins {
            // The flag reads CSV.
            let flag = format!("--cors-allowed-origins=\"{}\"", origin.replace('"', "\"\""));
            self.flag(
                Role::ApiServer,
                &format!("{API_SERVER}.additionalCORSAllowedOrigins"),
                flag,
            );
        }
        for (key, value) in cluster.annotations() {
            let (source, value) = (format!("annotation {key}"), value.trim());
            let own = key.strip_prefix(HYPERSHIFT).unwrap_or_default();
            if let Some((_, flag, unit)) = ANNOTATIONS.iter().find(|it| it.0 == own) {
                self.flag(Role::ApiServer, &source, format!("--{flag}={value}{unit}"));
            } else if let Some((_, variable)) = VARIABLES.iter().find(|it| it.0 == own) {
                self.note(&source, value.to_owned());
                self.api_server_env
                    .insert((*variable).to_owned(), value.to_owned());
            } else if let Some(component) = key.strip_prefix(EXTRA_FLAGS) {
                let mut roles = Role::ALL.into_iter().filter(|role| *role != Role::Tunnel);
                let Some(role) = roles.clone().find(|role| role.to_string() == component) else {
                    let names = Vec::from_iter(roles.by_ref().map(|role| role.to_string()));
                    return Err(format!("{source}: the components are {}", names.join(", ")));
                };
                for flag in split(value).map_err(|problem| format!("{source}: {problem}"))? {
                    self.flag(role, &source, flag);
                }
            }
        }
        Ok(())
    }
}

/// Refuses a flag of the user's that would undo one which hostel depends on.
pub(crate) fn refuse_overrides(options: &Options, components: &[Component]) -> Result<(), String> {
    for Component { role, args, .. } in components {
        let users = options.flags(*role);
        let own = &args[..args.len().saturating_sub(users.len())];
        let clashes = |name: &&str| {
            !OVERRIDABLE.contains(name) && own.iter().any(|flag| name_of(flag) == *name)
        };
        if let Some(name) = users.iter().map(|flag| name_of(flag)).find(clashes) {
            return Err(format!(
                "annotation {EXTRA_FLAGS}{role}: hostel sets --{name} itself; remove it"
            ));
        }
    }
    Ok(())
}
