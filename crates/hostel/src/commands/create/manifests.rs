//! The smallest HostedCluster and NodePool, for commands to add to.

use hostel_api::hosted_cluster::{
    AvailabilityPolicy, ClusterPlatform, HostedCluster, HostedClusterSpec,
};
use hostel_api::node_pool::{
    LocalPlatform, Management, NodePool, NodePoolPlatform, NodePoolSpec, PlatformType, ReleaseRef,
    UpgradeType,
};
use hostel_reconcile::ObjectKey;

pub const DEFAULT_NAMESPACE: &str = "clusters";
/// On the Secrets and ConfigMaps that `create cluster` makes and `destroy cluster` removes.
pub const GOES_WITH_CLUSTER: &str = "hypershift.openshift.io/safe-to-delete-with-cluster";

/// Label with the infra ID on what `create cluster aws` makes. By it a rerun knows its own objects.
pub const FOR_INFRA: &str = "hypershift.openshift.io/auto-created-for-infra";

pub fn hosted_cluster(
    key: &ObjectKey,
    release_image: &str,
    platform: PlatformType,
) -> HostedCluster {
    let spec = HostedClusterSpec {
        release: ReleaseRef::new(release_image),
        platform: ClusterPlatform {
            type_: platform,
            ..ClusterPlatform::default()
        },
        controller_availability_policy: Some(AvailabilityPolicy::SingleReplica),
        ..HostedClusterSpec::default()
    };
    let mut cluster = HostedCluster::new(&key.name, spec);
    cluster.metadata.namespace = Some(key.namespace.clone());
    cluster
}

pub fn node_pool(
    cluster: &ObjectKey,
    name: &str,
    release_image: &str,
    replicas: i32,
    platform: NodePoolPlatform,
) -> NodePool {
    // hostel cannot replace a machine that the user brought.
    let upgrade_type = if !platform.type_.describe().makes_machines() {
        UpgradeType::InPlace
    } else {
        UpgradeType::Replace
    };
    let spec = NodePoolSpec {
        cluster_name: cluster.name.clone(),
        release: ReleaseRef::new(release_image),
        platform,
        replicas: Some(replicas),
        management: Management {
            upgrade_type,
            ..Management::default()
        },
        ..NodePoolSpec::default()
    };
    let mut pool = NodePool::new(name, spec);
    pool.metadata.namespace = Some(cluster.namespace.clone());
    pool
}

pub fn local_nodes(local: LocalPlatform) -> NodePoolPlatform {
    NodePoolPlatform {
        type_: PlatformType::Local,
        local: Some(local),
        ..NodePoolPlatform::default()
    }
}

pub fn platform_alone(type_: PlatformType) -> NodePoolPlatform {
    NodePoolPlatform {
        type_,
        ..NodePoolPlatform::default()
    }
}
