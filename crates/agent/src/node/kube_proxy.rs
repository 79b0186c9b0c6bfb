//! kube-proxy's configuration.

use hostel_linux::Result;
use serde_json::json;
use tokio::process::Command;

use super::{Node, files, kubelet, pod_network};

pub(super) fn configure(node: &Node) -> Result<Command> {
    let mut config = json!({
        "apiVersion": "kubeproxy.config.k8s.io/v1alpha1",
        "kind": "KubeProxyConfiguration",
        "mode": "nftables",
        "clientConnection": {"kubeconfig": kubelet::KUBECONFIG},
        "hostnameOverride": node.identity.node_name,
        "bindAddress": node.identity.address,
        "clusterCIDR": node.spec.pod_cidr,
        // A network plug-in of the user's may switch a pod's answer past the translation.
        "nftables": {"masqueradeAll": !node.spec.manage_pod_network && !pod_network::filters_bridges()},
    });
    if node.identity.shares_kernel {
        config["oomScoreAdj"] = json!(0);
        // The size of the connection table is host-wide.
        config["conntrack"] = json!({"maxPerCore": 0});
    }
    let path = files::generated("kube-proxy.json");
    files::write_json(&path, &config)?;
    let mut command = node.command(&node.programs.kube_proxy)?;
    command.arg("--config").arg(path);
    Ok(command)
}
