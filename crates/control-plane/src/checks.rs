//! Whether a HostedCluster's spec can be run, and which of its fields have no effect.

use hostel_api::{
    hosted_cluster::{EtcdManagementType, HostedCluster, HostedClusterSpec, SecretEncryptionType},
    version::{KubeVersion, Release},
};
use ipnet::Ipv4Net;

use crate::PodNetwork;

/// The version that the plane last started, whose format its data may already have.
pub(crate) fn installed_version(cluster: &HostedCluster) -> Option<KubeVersion> {
    cluster
        .status
        .as_ref()?
        .version
        .as_ref()?
        .history
        .first()?
        .version
        .parse()
        .ok()
}

/// The version that the spec asks for, if the plane can go there.
pub(crate) fn release(cluster: &HostedCluster) -> Result<KubeVersion, String> {
    let release: Release = cluster
        .spec
        .release
        .image
        .parse()
        .map_err(|error| format!("{error}"))?;
    let wanted = release.version;
    let Some(installed) = installed_version(cluster) else {
        return Ok(wanted);
    };
    let versions = cluster
        .status
        .as_ref()
        .and_then(|status| status.version.as_ref());
    let completed = versions
        .and_then(|versions| versions.current().parse::<KubeVersion>().ok())
        .unwrap_or(installed);
    if wanted.minor < installed.minor {
        Err(format!(
            "a control plane cannot go back from {installed} to {wanted}; restore the earlier value"
        ))
    } else if wanted.minor > completed.minor + 1 {
        Err(format!(
            "a control plane moves one minor version at a time; go from {completed} to 1.{} first",
            completed.minor + 1
        ))
    } else {
        Ok(wanted)
    }
}

/// Why the operator would refuse to run the cluster as its spec says.
pub fn problems(cluster: &HostedCluster) -> Vec<String> {
    let problems = [
        release(cluster).err(),
        blockers(&cluster.spec).err(),
        networks(&cluster.spec, None).err(),
    ];
    problems.into_iter().flatten().collect()
}

/// Refuses what would be unsafe to ignore.
pub(crate) fn blockers(spec: &HostedClusterSpec) -> Result<(), String> {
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
                .is_some_and(|api| !api.allowed_cidr_blocks.is_empty()),
        ),
        (
            "spec.etcd.unmanaged",
            etcd.is_some_and(|etcd| etcd.management_type == EtcdManagementType::Unmanaged),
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

pub(crate) fn unsupported_fields(spec: &HostedClusterSpec) -> Vec<String> {
    let networking = spec.networking.clone().unwrap_or_default();
    let api = spec.api_server_networking();
    let volume = spec
        .etcd
        .as_ref()
        .and_then(|etcd| etcd.managed.as_ref()?.storage.persistent_volume.as_ref());
    let mut fields = spec.unsupported_fields();
    fields.extend(named([
        (
            "spec.auditWebhook",
            hostel_api::common::referenced_name(&spec.audit_webhook).is_some(),
        ),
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
            "spec.kubeAPIServerDNSName",
            spec.kube_api_server_dns_name
                .as_ref()
                .is_some_and(|name| !name.is_empty()),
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
        ("spec.platform.aws", spec.platform.aws.is_some()),
        ("spec.services", !spec.services.is_empty()),
    ]));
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
            (blockers(&spec), unsupported_fields(&spec)),
            (Ok(()), vec![])
        );
        assert_eq!(networks(&spec, None).unwrap().0.host_prefix, 24);
    }

    #[test]
    fn what_protects_a_cluster_blocks_it_and_the_rest_is_named() {
        let spec = cluster(json!({"fips": true, "channel": "stable", "networking": {"apiServer": {"port": 1, "allowedCIDRBlocks": ["10.0.0.0/8"]}}})).spec;
        assert!(
            blockers(&spec)
                .unwrap_err()
                .starts_with("spec.fips, spec.networking.apiServer.allowedCIDRBlocks:")
        );
        assert_eq!(
            unsupported_fields(&spec),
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

    #[test]
    fn versions_move_forward_one_minor_at_a_time() {
        let from_1_32 = |image: &str| {
            let mut cluster = cluster(json!({"release": {"image": image}}));
            let entry = json!({"state": "Completed", "version": "1.32.3", "image": "1.32.3", "verified": false});
            let version = json!({"desired": {"image": "", "version": ""}, "observedGeneration": 1, "history": [entry]});
            cluster.status = serde_json::from_value(json!({"version": version})).unwrap();
            release(&cluster).is_ok()
        };
        assert_eq!(
            ["1.31.4", "1.32.2", "1.33.4", "1.34.3"].map(from_1_32),
            [false, true, true, false]
        );
    }
}
