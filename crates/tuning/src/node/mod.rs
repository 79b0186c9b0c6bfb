//! The node's side of tuning: it applies its Profile, reads the settings back and reports on each.

mod apply;
mod daemon;
mod facts;
#[doc(hidden)]
pub mod fuzzing;
mod kernel_files;
mod modules;
mod real;
mod report;
mod simulated;
mod system;
#[cfg(test)]
mod tests;
mod undo;

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use hostel_api::node_pool::Arch;
use hostel_api::tuned::{NAMESPACE, Profile};
use hostel_reconcile::{Cache, Connection, Controller, Filter, Next, ObjectKey, describe};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;
use serde_json::json;

pub(crate) use self::report::{APPLIED, DEGRADED};
use self::system::System;
use crate::arguments::{EDITION, REPORTED_LINE};

/// How often settings that something else has changed are put right.
const RECHECK: Duration = Duration::from_secs(600);

/// The machine to tune, for one boot.
#[derive(Clone)]
pub struct Host(Arc<dyn System>);

impl Host {
    /// The machine whose files are under `root`. With `shares_kernel`, only settings of its own
    /// network namespace are changed.
    pub fn real(root: &Path, shares_kernel: bool) -> Self {
        Self(Arc::new(real::Real::new(root, shares_kernel)))
    }

    /// A simulated machine, which notes settings down and touches nothing.
    pub fn paper(cpus: u32, arch: Option<Arch>, kernel_arguments: Vec<String>) -> Self {
        Self(Arc::new(simulated::Simulated::new(
            cpus,
            arch,
            &kernel_arguments,
        )))
    }
}

/// Runs until it is dropped. `connection` has the node's own identity.
pub async fn run(connection: Connection, node_name: String, host: Host) {
    let profiles =
        connection.cache_where::<Profile>(Filter::name(&node_name).in_namespace(NAMESPACE));
    Controller::new("tuning-node")
        .watches_changes(&profiles, |old, new| {
            new.filter(|new| old.is_none_or(|old| asks_anew(old, new)))
                .map(ObjectKey::of)
        })
        .run(|key| tune(&connection, &profiles, &host, key))
        .await;
}

/// Takes back what would outlast a reboot: options of modules, and TuneD's profile.
pub fn uninstall() -> std::io::Result<()> {
    let system = real::Real::new(Path::new("/"), false);
    daemon::apply(&system, &[], &Default::default());
    system.store(modules::OPTIONS_FILE, None)
}

/// The node's own report must not start another reconcile: with a value that differs each time, such
/// as a command's output, that would never end.
fn asks_anew(old: &Profile, new: &Profile) -> bool {
    let answered = new.status.as_ref().and_then(|it| it.observed_generation);
    answered != new.metadata.generation || old.annotations() != new.annotations()
}

/// A missing Profile changes nothing: the operator makes it again, and says in it what to undo.
async fn tune(
    connection: &Connection,
    profiles: &Cache<Profile>,
    host: &Host,
    key: ObjectKey,
) -> Result<Next, String> {
    let Some(profile) = profiles.find(&key) else {
        return Ok(Next::Idle);
    };
    let (system, spec) = (Arc::clone(&host.0), profile.spec.clone());
    let outcome = tokio::task::spawn_blocking(move || apply::tune(&*system, &spec))
        .await
        .map_err(|error| describe(&error))?;

    let line = outcome
        .as_ref()
        .ok()
        .and_then(|tuned| tuned.kernel_line.as_ref());
    let edition = profile.annotations().get(EDITION);
    let status = report::status(&profile, &outcome, Timestamp::now());
    let publish = async {
        if let Some(node) = connection.get::<Node>("", &key.name).await?
            && (
                node.annotations().get(REPORTED_LINE),
                node.annotations().get(EDITION),
            ) != (line, edition)
        {
            connection
                .patch(
                    &node,
                    json!({"metadata": {"annotations": {REPORTED_LINE: line, EDITION: edition}}}),
                )
                .await?;
        }
        connection.patch_status(&*profile, &status).await
    };
    if publish.await.map_err(|error| describe(&error))?.is_some() {
        tracing::info!(
            "tuning with profile {}: {}",
            profile.spec.config.tuned_profile,
            report::summary(&outcome)
        );
    }
    Ok(Next::After(RECHECK))
}
