//! Finding out, before a drain, whether the node could boot an update.

use std::{path::Path, process::Stdio, time::Duration};

use hostel_api::{node_spec::NodeSpec, version::KubeVersion};
use hostel_linux::Attempt;
use hostel_machine_config::{PROGRAMS_PATH, Payload};
use hostel_packages::{Installed, NodePrograms, Toolchain};

use super::{Node, files, kubelet, output};

const TRIAL_TIME: Duration = Duration::from_secs(30);
/// The kubelet has no dry run. Given this flag without a lock file, it reads and validates its
/// configuration and then stops, before it has touched anything.
const STOP_EARLY: &str = "--exit-on-lock-contention";

/// Where the programs of a later boot come from.
#[derive(Clone)]
pub enum ProgramSource {
    /// The node fetches them itself.
    Toolchain(Toolchain),
    /// The payload lists them, and they are fetched with it.
    Payload,
    /// The sandbox's host has them, and its operator offers no update before it does.
    Sandbox,
}

impl Node {
    /// The error says why the node could not run `payload`.
    pub(super) async fn could_boot(&self, payload: &Payload) -> Result<(), String> {
        let spec: NodeSpec = payload.node_spec().map_err(|error| error.to_string())?;
        let Some(programs) = self.programs_for(payload, spec.kubernetes_version).await? else {
            return Ok(());
        };
        let next = Self {
            spec,
            programs,
            ..self.clone()
        };
        match next.kubelets_objection().await {
            Ok(None) => Ok(()),
            Ok(Some(objection)) => Err(format!(
                "the kubelet refuses its configuration: {}",
                next.reporter().without_secrets(&objection)
            )),
            Err(error) => Err(error.to_string()),
        }
    }

    /// `None` if they are at hand where the node cannot see them yet.
    async fn programs_for(
        &self,
        payload: &Payload,
        version: KubeVersion,
    ) -> Result<Option<NodePrograms>, String> {
        match &self.program_source {
            ProgramSource::Toolchain(toolchain) => {
                let fetched = toolchain.node_programs(version).await;
                fetched.map(Some).map_err(|error| error.to_string())
            }
            ProgramSource::Payload => {
                let index = payload.file(PROGRAMS_PATH).unwrap_or_default();
                let installed: Installed = serde_json::from_slice(index)
                    .map_err(|error| format!("the payload lists no programs: {error}"))?;
                Ok(Some(installed.programs))
            }
            ProgramSource::Sandbox if version == self.spec.kubernetes_version => {
                Ok(Some(self.programs.clone()))
            }
            ProgramSource::Sandbox => {
                let kubelet = self.programs.cached_kubelet(version);
                Ok(kubelet.map(|kubelet| NodePrograms {
                    kubelet,
                    ..self.programs.clone()
                }))
            }
        }
    }

    async fn kubelets_objection(&self) -> hostel_linux::Result<Option<String>> {
        let scratch = tempfile::tempdir().to("make a directory to try the kubelet in")?;
        let config = scratch.path().join("kubelet.json");
        files::write_json(&config, &kubelet::config(self))?;
        let flag = |name: &str, path: &Path| format!("--{name}={}", path.display());
        let mut command = self.command(&self.programs.kubelet)?;
        command
            .args([flag("config", &config), STOP_EARLY.to_owned()])
            .args(["root-dir", "cert-dir"].map(|name| flag(name, scratch.path())))
            .stdin(Stdio::null())
            .kill_on_drop(true);
        let Ok(ended) = tokio::time::timeout(TRIAL_TIME, command.output()).await else {
            return Ok(None);
        };
        let ended = ended.on("run", &self.programs.kubelet)?;
        let printed = String::from_utf8_lossy(&ended.stderr);
        let error = printed.lines().rev().find_map(output::error_in);
        // The first is where the trial should end. A kubelet that lacks the flag says the second.
        let is_about_trial =
            |error: &String| error.contains("no lock file specified") || error.contains(STOP_EARLY);
        // The payload may bring a file that the configuration names, and it is not written yet.
        let lacks_file = |error: &String| error.contains("no such file or directory");
        Ok(error.filter(|error| !is_about_trial(error) && !lacks_file(error)))
    }
}

#[cfg(test)]
mod tests {
    use hostel_packages::DEFAULT_VERSION;
    use serde_json::json;

    use super::*;

    #[tokio::test]
    async fn the_real_kubelet_judges_a_configuration_without_starting() {
        if !hostel_testkit::require_root() {
            return;
        }
        let toolchain = Toolchain::from_env().unwrap();
        let mut node = Node::example();
        node.programs = toolchain.node_programs(DEFAULT_VERSION).await.unwrap();
        let cached = node.programs.cached_kubelet(DEFAULT_VERSION);
        assert!(cached.is_some() || !toolchain.program_dirs().is_empty());

        let scratch = tempfile::tempdir().unwrap();
        let unwritten = scratch.path().join("not-written-yet");
        for (settings, objection) in [
            (json!({"maxPods": 50}), None),
            (json!({"tlsCertFile": unwritten}), None),
            (json!({"featureGates": {"Gone": true}}), Some("Gone")),
            (json!({"maxPods": -5}), Some("maxPods")),
        ] {
            node.spec.kubelet = serde_json::from_value(settings).unwrap();
            match (node.kubelets_objection().await.unwrap(), objection) {
                (Some(found), Some(words)) => assert!(found.contains(words), "{found}"),
                (found, expected) => assert_eq!(found.as_deref(), expected),
            }
        }
    }
}
