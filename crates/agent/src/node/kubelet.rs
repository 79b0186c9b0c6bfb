//! The kubelet's configuration and first credentials.

use std::{fs, net::IpAddr, time::Duration};

use hostel_api::node_model::default_reserve;
use hostel_linux::{Attempt, Error, Result, resolver::Resolver};
use parking_lot::Mutex;
use serde_json::{Map, Value, json};
use tokio::{process::Command, sync::Notify, time::Instant};

use super::{Node, containerd, files, trust};
use crate::ec2::Metadata;

/// The kubelet writes it, and it names [`CERTIFICATE`].
pub(super) const KUBECONFIG: &str = "/var/lib/kubelet/kubeconfig";
/// A link to the newest client certificate and its key.
pub(super) const CERTIFICATE: &str = "/var/lib/kubelet/pki/kubelet-client-current.pem";
/// The kubelet refuses to start when these were written under another policy.
const CHECKPOINTS: [&str; 2] = [
    "/var/lib/kubelet/cpu_manager_state",
    "/var/lib/kubelet/memory_manager_state",
];
/// The same for its server.
pub(super) const SERVING_CERTIFICATE: &str = "/var/lib/kubelet/pki/kubelet-server-current.pem";
/// The kubelet reads it again when it changes.
pub(super) const CLUSTER_CA: &str = "/etc/hostel/cluster-ca.crt";

/// A way to have the kubelet started anew, which leaves its pods running.
#[derive(Default)]
pub(super) struct Restart {
    asked: Notify,
    last: Mutex<Option<Instant>>,
}

impl Restart {
    pub fn ask(&self) {
        *self.last.lock() = Some(Instant::now());
        self.asked.notify_one();
    }

    pub async fn asked(&self) {
        self.asked.notified().await;
    }

    pub fn was_within(&self, time: Duration) -> bool {
        self.last.lock().is_some_and(|last| last.elapsed() < time)
    }
}

pub(super) fn configure(node: &Node) -> Result<Command> {
    let (config_path, bootstrap_path) = (
        files::generated("kubelet.json"),
        files::generated("bootstrap-kubeconfig"),
    );
    let config = config(node);
    // The same file is there only if the agent alone restarted, and then pods still hold their CPUs.
    if files::read_json::<Value>(&config_path).ok().as_ref() != Some(&config) {
        for path in CHECKPOINTS {
            Error::unless_missing(fs::remove_file(path).on("remove", path))?;
        }
    }
    files::write_json(&config_path, &config)?;
    files::write_json(&bootstrap_path, &bootstrap_kubeconfig(node))?;
    files::write(
        CLUSTER_CA.as_ref(),
        trust::authorities(&node.spec).as_bytes(),
    )?;
    write_pod_resolver(node)?;

    let mut command = node.command(&node.programs.kubelet)?;
    command
        .arg(format!("--config={}", config_path.display()))
        .arg(format!(
            "--bootstrap-kubeconfig={}",
            bootstrap_path.display()
        ))
        .arg(format!("--kubeconfig={KUBECONFIG}"))
        .arg(format!("--hostname-override={}", node.identity.node_name))
        .arg(format!("--node-ip={}", node.identity.address))
        .arg(format!("--node-labels={}", labels(node)));
    if let Some(metadata) = &node.ec2 {
        pull_from_ecr(&mut command, metadata)?;
    }
    Ok(command)
}

/// The kubelet runs the agent for each ECR registry. The worker role decides whether that gets a password.
fn pull_from_ecr(kubelet: &mut Command, Metadata(url): &Metadata) -> Result<()> {
    let agent = std::env::current_exe().to("find the agent's own program")?;
    let provider = json!({
        "name": agent.file_name().map(|it| it.to_string_lossy()),
        "apiVersion": "credentialprovider.kubelet.k8s.io/v1",
        "matchImages": ["*.dkr.ecr.*.amazonaws.com", "*.dkr.ecr.*.amazonaws.com.cn"],
        // A password lasts twelve hours.
        "defaultCacheDuration": "6h",
        "args": ["node", "ecr-credentials", "--metadata-endpoint", url],
    });
    let path = files::generated("credential-providers.json");
    files::write_json(
        &path,
        &json!({"apiVersion": "kubelet.config.k8s.io/v1", "kind": "CredentialProviderConfig", "providers": [provider]}),
    )?;
    kubelet.arg("--image-credential-provider-config").arg(path);
    kubelet
        .arg("--image-credential-provider-bin-dir")
        .args(agent.parent());
    Ok(())
}

/// What pods with `dnsPolicy: Default` get, the cluster's DNS server among them.
fn write_pod_resolver(node: &Node) -> Result<()> {
    // CoreDNS does not start without a server to forward to. The node's own address refuses at
    // once, so that outside names fail quickly and no query leaves an isolated node.
    let own = match node.identity.address {
        IpAddr::V4(address) => vec![address],
        IpAddr::V6(_) => Vec::new(),
    };
    let resolver = Resolver::of_this_machine().unwrap_or(Resolver {
        servers: own,
        search: Vec::new(),
    });
    files::write(
        &files::generated("resolv.conf"),
        resolver.render().as_bytes(),
    )
}

fn labels(node: &Node) -> String {
    let mut labels = node.registration.labels.clone();
    labels.extend(node.identity.labels.clone());
    if let Some(instance_type) = &node.identity.instance_type {
        labels
            .entry("node.kubernetes.io/instance-type".to_owned())
            .or_insert_with(|| instance_type.clone());
    }
    labels
        .iter()
        .map(|(key, value)| format!("{key}={value}"))
        .collect::<Vec<_>>()
        .join(",")
}

fn bootstrap_kubeconfig(node: &Node) -> Value {
    json!({
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "cluster", "cluster": {"server": node.spec.api_server, "certificate-authority": CLUSTER_CA}}],
        "users": [{"name": "bootstrap", "user": {"token": node.registration.bootstrap_token}}],
        "contexts": [{"name": "bootstrap", "context": {"cluster": "cluster", "user": "bootstrap"}}],
        "current-context": "bootstrap",
    })
}

/// Defaults, then the user's settings, then what the node cannot be a member without.
pub(super) fn config(node: &Node) -> Value {
    let mut config = json!({
        "clusterDNS": [node.spec.cluster_dns],
        "clusterDomain": node.spec.cluster_domain,
        "resolvConf": files::generated("resolv.conf"),
        "authentication": {"anonymous": {"enabled": false}, "webhook": {"enabled": true}},
        "authorization": {"mode": "Webhook"},
        "failCgroupV1": false,
        "failSwapOn": false,
        "serializeImagePulls": false,
        "volumePluginDir": "/var/lib/kubelet/volume-plugins",
    });
    if node.identity.shares_kernel {
        // The disk and its free space are the host's, and loaded images could not be pulled again.
        merge(
            &mut config,
            json!({
                "protectKernelDefaults": true,
                "oomScoreAdj": 0,
                "evictionHard": {"memory.available": "100Mi"},
                "imageGCHighThresholdPercent": 100,
                "localStorageCapacityIsolation": node.host.has_plain_disk,
            }),
        );
    }
    if let Some(reserve) =
        default_reserve(&node.spec.kubelet).filter(|_| !node.identity.shares_kernel)
    {
        config["systemReserved"] = reserve;
    }
    if lacks_reserved_cpu(&node.spec.kubelet) {
        merge(&mut config, json!({"systemReserved": {"cpu": "500m"}}));
    }
    merge(&mut config, node.spec.kubelet.clone().into());
    merge(
        &mut config,
        json!({
            "apiVersion": "kubelet.config.k8s.io/v1beta1",
            "kind": "KubeletConfiguration",
            "authentication": {"x509": {"clientCAFile": CLUSTER_CA}},
            "cgroupDriver": if node.host.has_systemd { "systemd" } else { "cgroupfs" },
            "containerRuntimeEndpoint": format!("unix://{}", containerd::socket(node)),
            "providerID": node.identity.provider_id,
            "registerWithTaints": node.registration.taints,
            "rotateCertificates": true,
            "serverTLSBootstrap": true,
        }),
    );
    config
}

/// The static CPU manager does not start unless some CPU is kept for the system.
fn lacks_reserved_cpu(settings: &Map<String, Value>) -> bool {
    let reserves = |key: &str| {
        settings
            .get(key)
            .and_then(|reserved| reserved.get("cpu"))
            .is_some()
    };
    settings
        .get("cpuManagerPolicy")
        .is_some_and(|policy| policy == "static")
        && !settings.contains_key("reservedSystemCPUs")
        && !reserves("systemReserved")
        && !reserves("kubeReserved")
}

/// Objects are merged key by key; anything else replaces.
pub(super) fn merge(base: &mut Value, over: Value) {
    match (base, over) {
        (Value::Object(base), Value::Object(over)) => {
            for (key, value) in over {
                merge(base.entry(key).or_insert(Value::Null), value);
            }
        }
        (base, over) => *base = over,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn config_with(settings: Value) -> Value {
        let mut node = Node::example();
        node.spec.kubelet = serde_json::from_value(settings).unwrap();
        config(&node)
    }

    #[test]
    fn the_user_overrides_defaults_but_not_the_nodes_identity() {
        let config = config_with(json!({
            "evictionHard": {"nodefs.available": "5%"},
            "imageGCHighThresholdPercent": 90,
            "providerID": "local://demo/other",
            "authentication": null,
        }));
        assert_eq!(
            config["evictionHard"],
            json!({"memory.available": "100Mi", "nodefs.available": "5%"})
        );
        assert_eq!(config["imageGCHighThresholdPercent"], 90);
        assert_eq!(config["providerID"], "local://demo/one");
        assert_eq!(config["authentication"]["x509"]["clientCAFile"], CLUSTER_CA);
    }

    #[test]
    fn the_static_cpu_manager_gets_a_reservation_only_if_it_has_none() {
        assert_eq!(
            config_with(json!({"cpuManagerPolicy": "static"}))["systemReserved"]["cpu"],
            "500m"
        );
        for settings in [
            json!({}),
            json!({"cpuManagerPolicy": "static", "reservedSystemCPUs": "0"}),
            json!({"cpuManagerPolicy": "static", "kubeReserved": {"cpu": "1"}}),
        ] {
            assert_eq!(config_with(settings).get("systemReserved"), None);
        }
    }
}
