//! What a payload takes from the cluster as it is now, beside the revision that its token stores.

use std::net::{IpAddr, Ipv6Addr};

use hostel_api::{
    conditions,
    hosted_cluster::HostedCluster,
    node_pool::NodePool,
    node_spec::{DNS_OFFSET, NodeSpec, Registration, V1},
    tuning_status::{STARTUP_TAINT, TUNING_SERVED},
    version::KubeVersion,
};
use ipnet::IpNet;

use crate::{
    guest::{Marks, new_taint},
    tokens::Token,
};

/// Why a payload cannot be built. The text goes on the pool, so it is stable and holds no secret.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Obstacle {
    ClusterNotReady(String),
    InvalidConfig(String),
    /// Also at every start of the server.
    FetchingPrograms(KubeVersion),
}

pub(super) fn node_spec(
    token: &Token,
    cluster: &HostedCluster,
    cluster_ca: &str,
) -> Result<NodeSpec, Obstacle> {
    let endpoint = cluster
        .status
        .as_ref()
        .and_then(|status| status.control_plane_endpoint.as_ref());
    let endpoint = endpoint.ok_or_else(|| {
        Obstacle::ClusterNotReady("the HostedCluster has no status.controlPlaneEndpoint yet".into())
    })?;
    let api_server = match endpoint.host.parse::<Ipv6Addr>() {
        Ok(host) => format!("https://[{host}]:{}", endpoint.port),
        Err(_) => format!("https://{}:{}", endpoint.host, endpoint.port),
    };
    let services = cluster.spec.service_network();
    let cluster_dns = dns_address(services).ok_or_else(|| {
        Obstacle::InvalidConfig(format!(
            "service network {services:?} has no room for the cluster's DNS address"
        ))
    })?;
    Ok(NodeSpec {
        version: V1,
        pool: token.pool.to_string(),
        revision: token.revision.clone(),
        kubernetes_version: token.packed.kubernetes_version,
        api_server,
        cluster_ca: cluster_ca.to_owned(),
        cluster_dns,
        cluster_domain: "cluster.local".to_owned(),
        pod_cidr: cluster.spec.cluster_network().to_owned(),
        service_cidr: services.to_owned(),
        manage_pod_network: cluster.spec.has_own_pod_network(),
        // Rendering fills in the rest from the revision.
        kernel_arguments: Vec::new(),
        real_time_kernel: false,
        first_boot: None,
        kubelet: serde_json::Map::new(),
        container_runtime: Default::default(),
        environment: Default::default(),
    })
}

fn dns_address(services: &str) -> Option<IpAddr> {
    let network: IpNet = services.parse().ok()?;
    network
        .hosts()
        .filter(|host| *host != network.network())
        .nth(DNS_OFFSET as usize - 1)
}

pub(super) fn registration(
    pool: &NodePool,
    cluster: &HostedCluster,
    bootstrap_token: &str,
) -> Registration {
    let mut registration = Marks::of(pool).registration(bootstrap_token);
    // Without a tuning controller, nobody would remove the taint.
    let served = cluster
        .status
        .as_ref()
        .is_some_and(|status| conditions::is_true(&status.conditions, TUNING_SERVED));
    if served && !pool.spec.tuning_config.is_empty() {
        registration
            .taints
            .push(new_taint(STARTUP_TAINT, "NoSchedule"));
    }
    registration
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn dns_is_the_tenth_address_of_the_service_network() {
        assert_eq!(dns_address("172.31.0.0/16"), "172.31.0.10".parse().ok());
        assert_eq!(dns_address("fd02::/112"), "fd02::a".parse().ok());
        assert_eq!(dns_address("10.0.0.0/29"), None);
    }
}
