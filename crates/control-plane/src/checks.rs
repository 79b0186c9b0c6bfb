//! Whether a HostedCluster's spec can be run, and which of its fields have no effect.

use std::net::Ipv4Addr;

use hostel_api::hosted_cluster::{
    HostedCluster, HostedClusterSpec, SecretEncryptionType, controls::Rotated,
};
use ipnet::Ipv4Net;
use kube::ResourceExt;

use crate::{PodNetwork, Settings, Site, plane};

/// The fields that only an orchestrated runtime acts on.
const ORCHESTRATED_FIELDS: [&str; 6] = [
    "spec.etcd.managed.storage.persistentVolume.storageClassName",
    "spec.labels",
    "spec.nodeSelector",
    "spec.platform.aws.rolesRef.kubeCloudControllerARN",
    "spec.services",
    "spec.tolerations",
];

/// For those who see only the object. Local nodes need the local runtime.
pub(crate) fn may_be_orchestrated(cluster: &HostedCluster) -> bool {
    !cluster.spec.platform.type_.describe().needs_local_runtime
}

/// Refuses what would be unsafe to ignore.
pub(crate) fn blockers(spec: &HostedClusterSpec, orchestrated: bool) -> Result<(), String> {
    let etcd = spec.etcd.as_ref();
    let access = spec
        .platform
        .aws
        .as_ref()
        .and_then(|aws| aws.endpoint_access.as_deref());
    let blocking = named([
        ("spec.fips", spec.fips == Some(true)),
        (
            "spec.secretEncryption.kms",
            spec.secret_encryption
                .as_ref()
                .is_some_and(|e| e.type_ == SecretEncryptionType::Kms),
        ),
        (
            "spec.platform.aws.endpointAccess",
            access.is_some_and(|access| access != "Public"),
        ),
        (
            "spec.networking.apiServer.allowedCIDRBlocks",
            spec.api_server_networking()
                .is_some_and(|api| !orchestrated && !api.allowed_cidr_blocks.is_empty()),
        ),
        (
            "spec.etcd.managed.storage.restoreSnapshotURL",
            etcd.and_then(|etcd| etcd.managed.as_ref())
                .is_some_and(|etcd| !etcd.storage.restore_snapshot_url.is_empty()),
        ),
    ]);
    if blocking.is_empty() {
        return Ok(());
    }
    Err(format!(
        "{}: not supported, and not safe to ignore; remove it to run the cluster without it",
        blocking.join(", ")
    ))
}

/// The fields and annotations that have no effect.
pub(crate) fn without_effect(cluster: &HostedCluster, orchestrated: bool) -> Vec<String> {
    let is_known = |key: &str| orchestrated && plane::is_requests_annotation(key);
    let annotations =
        hostel_api::annotations::without_effect_on_cluster(&cluster.metadata, is_known);
    // The user replaces a key of their own by editing the spec.
    let is_idle = |it: &Rotated| {
        cluster.own_key_field(*it).is_some() && cluster.annotations().contains_key(&it.annotation())
    };
    let rotations = Rotated::ALL
        .into_iter()
        .filter(is_idle)
        .map(|it| format!("annotation {}", it.annotation()));
    let for_services = plane::service_annotation_keys(cluster).filter(|_| !orchestrated);
    [
        unsupported_fields(&cluster.spec, orchestrated),
        annotations,
        for_services
            .map(|key| format!("annotation {key}"))
            .collect(),
        rotations.collect(),
    ]
    .concat()
}

fn unsupported_fields(spec: &HostedClusterSpec, orchestrated: bool) -> Vec<String> {
    let networking = spec.networking.clone().unwrap_or_default();
    let api = spec.api_server_networking();
    let volume = spec
        .etcd
        .as_ref()
        .and_then(|etcd| etcd.managed.as_ref()?.storage.persistent_volume.as_ref());
    let mut fields = spec.unsupported_fields();
    fields.extend(named([
        (
            "spec.configuration.proxy.readinessEndpoints",
            spec.proxy()
                .is_some_and(|proxy| !proxy.readiness_endpoints.is_empty()),
        ),
        (
            "spec.etcd.managed.storage.persistentVolume.storageClassName",
            volume.is_some_and(|v| v.storage_class_name.is_some()),
        ),
        (
            "spec.networking.allocateNodeCIDRs",
            networking.allocate_node_cidrs.as_deref() == Some("Disabled"),
        ),
        (
            "spec.networking.apiServer.advertiseAddress",
            api.is_some_and(|api| api.advertise_address.is_some()),
        ),
        (
            "spec.networking.apiServer.port",
            api.is_some_and(|api| api.port.is_some()),
        ),
        (
            "spec.networking.clusterNetwork[1]",
            networking.cluster_network.len() > 1,
        ),
        (
            "spec.networking.networkType",
            matches!(
                networking.network_type.as_deref(),
                Some("Calico" | "OpenShiftSDN")
            ),
        ),
        (
            "spec.networking.serviceNetwork[1]",
            networking.service_network.len() > 1,
        ),
        ("spec.services", !spec.services.is_empty()),
    ]));
    let roles = (spec.platform.aws.as_ref())
        .and_then(|aws| aws.roles_ref.clone())
        .unwrap_or_default();
    let roles = [
        ("imageRegistry", roles.image_registry),
        ("ingress", roles.ingress),
        ("kubeCloudController", roles.kube_cloud_controller),
        ("network", roles.network),
    ];
    let roles = (roles.iter()).filter(|(_, arn)| arn.as_ref().is_some_and(|arn| !arn.is_empty()));
    fields.extend(roles.map(|(name, _)| format!("spec.platform.aws.rolesRef.{name}ARN")));
    if orchestrated {
        fields.retain(|field| !ORCHESTRATED_FIELDS.contains(&field.as_str()));
        let services = spec.services.iter().map(|entry| entry.service.as_str());
        let others = services.filter(|name| !["APIServer", "Konnectivity"].contains(name));
        fields.extend(others.map(|name| format!("spec.services[{name}]")));
    }
    fields.sort();
    fields
}

fn named<const N: usize>(fields: [(&str, bool); N]) -> Vec<String> {
    fields
        .into_iter()
        .filter(|(_, set)| *set)
        .map(|(name, _)| name.to_owned())
        .collect()
}

/// A node would send what is meant for a published address into its own cluster's networks.
pub(crate) fn reachable(site: &Site, settings: &Settings) -> Result<(), String> {
    let networks = [
        ("serviceNetwork", Some(settings.service_network)),
        ("clusterNetwork", settings.pods.map(|pods| pods.network)),
    ];
    for (field, network) in networks {
        for endpoint in [&site.api_server, &site.tunnel] {
            if let Some(network) = network
                && let Ok(address) = endpoint.published.host.parse::<Ipv4Addr>()
                && network.contains(&address)
            {
                return Err(format!(
                    "spec.networking.{field}: {network} overlaps the control plane's address {address}; create the cluster with another range"
                ));
            }
        }
    }
    Ok(())
}

/// The pod and service networks. `reserved` is the runtime's own.
pub(crate) fn networks(
    spec: &HostedClusterSpec,
    reserved: Option<Ipv4Net>,
) -> Result<(PodNetwork, Ipv4Net), String> {
    const PODS: &str = "spec.networking.clusterNetwork";
    const SERVICES: &str = "spec.networking.serviceNetwork";
    let parse = |field: &str, text: &str| {
        let network = text.parse::<Ipv4Net>().map(|network| network.trunc());
        network.map_err(|_| {
            format!("{field}: {text:?} is not an IPv4 range; write one like 10.132.0.0/14")
        })
    };
    let (pods, services) = (
        parse(PODS, spec.cluster_network())?,
        parse(SERVICES, spec.service_network())?,
    );
    if !(12..=28).contains(&services.prefix_len()) {
        return Err(format!(
            "{SERVICES}: {services} must be between a /12 and a /28"
        ));
    }
    // The controller manager shares a range among at most 2^16 nodes.
    let (shortest, longest) = (pods.prefix_len(), (pods.prefix_len() + 16).min(29));
    let wanted = spec.host_prefix().unwrap_or(24);
    let Some(host_prefix) = u8::try_from(wanted)
        .ok()
        .filter(|prefix| (shortest..=longest).contains(prefix))
    else {
        return Err(format!(
            "{PODS}: {pods} cannot give each node a /{wanted}; use a larger range or another hostPrefix"
        ));
    };

    let machines = spec
        .networking
        .iter()
        .flat_map(|networking| &networking.machine_network);
    let machines = machines
        .filter_map(|entry| Some(("spec.networking.machineNetwork", entry.cidr.parse().ok()?)));
    let mut others: Vec<(&str, Ipv4Net)> = machines
        .chain(reserved.map(|network| ("hostel's own network", network)))
        .collect();
    for (field, network) in [(SERVICES, services), (PODS, pods)] {
        if let Some((name, other)) = others
            .iter()
            .find(|(_, other)| other.contains(&network) || network.contains(other))
        {
            return Err(format!(
                "{field}: {network} overlaps {name} {other}; create the cluster with ranges that are apart"
            ));
        }
        others.push((field, network));
    }
    Ok((
        PodNetwork {
            network: pods,
            host_prefix,
        },
        services,
    ))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::fixtures::cluster;

    #[test]
    fn the_minimal_cluster_has_nothing_to_report() {
        let spec = cluster(json!({})).spec;
        assert_eq!(
            (blockers(&spec, false), unsupported_fields(&spec, false)),
            (Ok(()), vec![])
        );
        assert_eq!(networks(&spec, None).unwrap().0.host_prefix, 24);
    }

    #[test]
    fn what_protects_a_cluster_blocks_it_and_the_rest_is_named() {
        let spec = cluster(json!({"fips": true, "channel": "stable", "networking": {"apiServer": {"port": 1, "allowedCIDRBlocks": ["10.0.0.0/8"]}}})).spec;
        assert!(
            blockers(&spec, false)
                .unwrap_err()
                .starts_with("spec.fips, spec.networking.apiServer.allowedCIDRBlocks:")
        );
        assert_eq!(
            unsupported_fields(&spec, false),
            ["spec.channel", "spec.networking.apiServer.port"]
        );
    }

    #[test]
    fn unusable_networks_are_refused_by_name() {
        let refusal = |networking| {
            networks(
                &cluster(json!({"networking": networking})).spec,
                "10.213.1.0/24".parse().ok(),
            )
            .unwrap_err()
        };
        assert!(
            refusal(json!({"serviceNetwork": [{"cidr": "10.133.0.0/16"}]}))
                .contains("overlaps spec.networking.serviceNetwork")
        );
        assert!(
            refusal(json!({"clusterNetwork": [{"cidr": "10.0.0.0/8"}]}))
                .contains("overlaps hostel's own network")
        );
        assert!(
            refusal(json!({"clusterNetwork": [{"cidr": "10.0.0.0/25"}]}))
                .contains("cannot give each node a /24")
        );
        assert!(
            refusal(json!({"serviceNetwork": [{"cidr": "fd00::/112"}]}))
                .contains("not an IPv4 range")
        );
    }
}
