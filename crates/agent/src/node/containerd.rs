//! containerd's configuration.

use std::{collections::BTreeSet, fs, io, path::Path, time::Duration};

use hostel_linux::{Attempt, Result};
use hostel_machine_config::MIRRORS_DIR;
use hostel_packages::PAUSE_IMAGE;
use nix::sys::statfs::{FsType, OVERLAYFS_SUPER_MAGIC, statfs};
use serde_json::{Value, json};
use tokio::{net::UnixStream, process::Command};

use super::{Node, files, kubelet::merge, pod_network};

const DROP_INS: &str = "/etc/containerd/conf.d";
const SOCKET_POLL: Duration = Duration::from_millis(20);
const ZFS_SUPER_MAGIC: FsType = FsType(0x2fc1_2fc1);

pub(super) fn configure(node: &Node) -> Result<Command> {
    let path = files::generated("containerd.toml");
    let mut config = config(node, snapshotter());
    add_drop_ins(&mut config, DROP_INS.as_ref())?;
    let text = toml::to_string(&config)
        .map_err(io::Error::other)
        .on("encode", &path)?;
    files::write(&path, text.as_bytes())?;
    let mut command = node.command(&node.programs.containerd)?;
    command.arg("--config").arg(path);
    Ok(command)
}

/// Merges the `plugins` table of each `*.toml`, key by key. containerd's own `imports` would replace
/// a plug-in's whole section, and could move the socket or the state.
fn add_drop_ins(config: &mut Value, directory: &Path) -> Result<()> {
    let files = fs::read_dir(directory)
        .into_iter()
        .flatten()
        .flatten()
        .map(|it| it.path());
    for path in
        BTreeSet::from_iter(files.filter(|it| it.extension().is_some_and(|end| end == "toml")))
    {
        let text = fs::read_to_string(&path).on("read", &path)?;
        // The error's own text quotes the file, which may hold a registry's password.
        let parsed =
            toml::from_str::<Value>(&text).map_err(|it| io::Error::other(it.message().to_owned()));
        if let Some(plugins) = parsed.on("parse", &path)?.get_mut("plugins") {
            merge(&mut config["plugins"], plugins.take());
        }
    }
    Ok(())
}

/// A local node has the usual paths, where DaemonSets look. A user's machine may well have a
/// containerd of its own there, for Docker.
fn directories(node: &Node) -> (&'static str, &'static str) {
    if node.host.is_sandbox {
        ("/var/lib/containerd", "/run/containerd")
    } else {
        ("/var/lib/hostel/containerd", "/run/hostel/containerd")
    }
}

pub(super) fn socket(node: &Node) -> String {
    let (_, state) = directories(node);
    format!("{state}/containerd.sock")
}

pub(super) async fn wait_until_listening(node: &Node) {
    while UnixStream::connect(socket(node)).await.is_err() {
        tokio::time::sleep(SOCKET_POLL).await;
    }
}

/// overlayfs cannot write to another overlayfs, as in a container, nor to older ZFS.
pub(super) fn snapshotter() -> &'static str {
    match statfs("/var/lib").map(|found| found.filesystem_type()) {
        Ok(OVERLAYFS_SUPER_MAGIC | ZFS_SUPER_MAGIC) => "native",
        _ => "overlayfs",
    }
}

/// In format 2, which containerd 1.6 reads and 2.x converts.
fn config(node: &Node, snapshotter: &str) -> Value {
    let (root, state) = directories(node);
    let runc = json!({
        "runtime_type": "io.containerd.runc.v2",
        "options": {"BinaryName": node.programs.runc, "SystemdCgroup": node.host.has_systemd},
    });
    // A plug-in that the user installs puts its files in the usual places.
    let (cni_programs, cni_config) = if node.spec.manage_pod_network {
        (
            pod_network::plugin_directory(),
            pod_network::config_directory(),
        )
    } else {
        ("/opt/cni/bin".into(), "/etc/cni/net.d".into())
    };
    let unused_snapshotters = ["aufs", "btrfs", "devmapper", "zfs"]
        .map(|name| format!("io.containerd.snapshotter.v1.{name}"));
    json!({
        "version": 2,
        "root": root,
        "state": state,
        "disabled_plugins": ([&unused_snapshotters[..], &["io.containerd.internal.v1.opt".to_owned()]].concat()),
        "grpc": {"address": socket(node)},
        "debug": {"level": node.spec.container_runtime.log_level.as_deref().unwrap_or("warn")},
        "plugins": {"io.containerd.grpc.v1.cri": {
            "sandbox_image": PAUSE_IMAGE,
            // Both reach beyond a sandbox: profiles are loaded host-wide, and a low score takes a capability that it may lack.
            "disable_apparmor": node.identity.shares_kernel,
            "restrict_oom_score_adj": node.identity.shares_kernel,
            "enable_cdi": true,
            "cni": {"bin_dir": cni_programs, "conf_dir": cni_config},
            "registry": {"config_path": MIRRORS_DIR},
            "containerd": {
                "snapshotter": snapshotter,
                "default_runtime_name": "runc",
                // The RuntimeClass of a PerformanceProfile names the second.
                "runtimes": {"runc": runc, "high-performance": runc},
            },
        }},
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_users_machine_keeps_its_own_containerd_and_network_plug_in() {
        let mut node = Node::example();
        node.host.is_sandbox = false;
        node.spec.manage_pod_network = false;
        node.spec.container_runtime.log_level = Some("debug\"\nroot = \"/".to_owned());
        let config: toml::Table = toml::to_string(&config(&node, "overlayfs"))
            .unwrap()
            .parse()
            .unwrap();
        assert_eq!(config["root"].as_str(), Some("/var/lib/hostel/containerd"));
        assert_eq!(
            config["grpc"]["address"].as_str(),
            Some("/run/hostel/containerd/containerd.sock")
        );
        assert_eq!(
            config["debug"]["level"].as_str(),
            node.spec.container_runtime.log_level.as_deref()
        );
        assert_eq!(
            config["plugins"]["io.containerd.grpc.v1.cri"]["cni"]["conf_dir"].as_str(),
            Some("/etc/cni/net.d")
        );
    }

    #[test]
    fn a_drop_in_adds_a_runtime_and_moves_nothing() {
        let directory = tempfile::tempdir().unwrap();
        let drop_in = "root = '/other'
[plugins.'io.containerd.grpc.v1.cri'.containerd.runtimes.gpu]
runtime_type = 'x'";
        fs::write(directory.path().join("99-gpu.toml"), drop_in).unwrap();
        let mut merged = config(&Node::example(), "native");
        let mut expected = merged.clone();
        add_drop_ins(&mut merged, directory.path()).unwrap();
        let cri = &mut expected["plugins"]["io.containerd.grpc.v1.cri"];
        cri["containerd"]["runtimes"]["gpu"] = json!({"runtime_type": "x"});
        assert_eq!(merged, expected);
    }
}
