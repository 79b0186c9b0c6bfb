//! Who may reach a plane's pods, and how many of them a drain may take.

use k8s_openapi::{
    api::{
        networking::v1::{
            NetworkPolicy, NetworkPolicyIngressRule, NetworkPolicyPeer, NetworkPolicyPort,
            NetworkPolicySpec,
        },
        policy::v1::{PodDisruptionBudget, PodDisruptionBudgetSpec},
    },
    apimachinery::pkg::{apis::meta::v1::LabelSelector, util::intstr::IntOrString},
};

use super::{
    COMPONENT, metadata,
    publish::{API_PORT, PUBLISHED, TUNNEL_PORT},
    workloads::selector,
};
use crate::{Plane, Role};

/// Another tenant's pods get what the whole world gets: the two published ports.
pub(super) fn network_policies(plane: &Plane, operator_namespace: &str) -> [NetworkPolicy; 2] {
    let policy = |name: &str, pods, from, ports| NetworkPolicy {
        metadata: metadata(plane, name),
        spec: Some(NetworkPolicySpec {
            pod_selector: Some(pods),
            policy_types: Some(vec!["Ingress".to_owned()]),
            ingress: Some(vec![NetworkPolicyIngressRule { from, ports }]),
            egress: None,
        }),
    };
    let namespaces = [&plane.name, operator_namespace].map(|name| NetworkPolicyPeer {
        namespace_selector: Some(selector("kubernetes.io/metadata.name", name)),
        ..Default::default()
    });
    let ports = [API_PORT, TUNNEL_PORT].map(|port| NetworkPolicyPort {
        port: Some(IntOrString::Int(port.into())),
        ..Default::default()
    });
    [
        policy(
            "internal",
            LabelSelector::default(),
            Some(namespaces.into()),
            None,
        ),
        policy(
            "published",
            selector(PUBLISHED, true),
            None,
            Some(ports.into()),
        ),
    ]
}

pub(super) fn disruption_budget(plane: &Plane, role: Role) -> PodDisruptionBudget {
    PodDisruptionBudget {
        metadata: metadata(plane, &role.to_string()),
        spec: Some(PodDisruptionBudgetSpec {
            selector: Some(selector(COMPONENT, role)),
            // Not maxUnavailable, which would overlook a member whose pod is gone.
            min_available: Some(IntOrString::Int(if role == Role::Etcd { 2 } else { 1 })),
            max_unavailable: None,
            unhealthy_pod_eviction_policy: Some("AlwaysAllow".to_owned()),
        }),
        status: None,
    }
}
