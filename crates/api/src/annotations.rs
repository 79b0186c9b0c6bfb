//! Which of HyperShift's annotations hostel acts on. The others are reported like unsupported fields.

use kube::api::ObjectMeta;

const DOMAIN: &str = "hypershift.openshift.io";

/// Names after the domain's slash. Health check settings count on a pool and on its cluster.
const HEALTH_CHECKS: [&str; 3] = [
    "machine-health-check-timeout",
    "machine-health-check-node-startup-timeout",
    "machine-health-check-max-unhealthy",
];
const ON_CLUSTERS: [&str; 10] = [
    "aws-machine-public-ips",
    "event-ttl-minutes",
    "kube-apiserver-goaway-chance",
    "kube-apiserver-gogc",
    "kube-apiserver-gomemlimit",
    "kube-apiserver-max-mutating-requests-inflight",
    "kube-apiserver-max-requests-inflight",
    "kube-apiserver-verbosity-level",
    "restart-date",
    "skip-release-image-validation",
];
/// The last three are the controller's own notes.
const ON_POOLS: [&str; 5] = [
    "ec2-instance-metadata-http-tokens",
    "enable-spot",
    "nodePoolCurrentConfig",
    "nodePoolCurrentConfigVersion",
    "nodePoolPlatformMachineTemplate",
];

/// `is_known` tells the annotations whose names depend on the control plane's components.
pub fn without_effect_on_cluster(
    cluster: &ObjectMeta,
    is_known: impl Fn(&str) -> bool,
) -> Vec<String> {
    without_effect(cluster, &ON_CLUSTERS, &is_known)
}

pub fn without_effect_on_pool(pool: &ObjectMeta) -> Vec<String> {
    without_effect(pool, &ON_POOLS, &|_| false)
}

fn without_effect(
    object: &ObjectMeta,
    own: &[&str],
    is_known: &dyn Fn(&str) -> bool,
) -> Vec<String> {
    let is_ignored = |key: &&String| {
        let (domain, name) = key.split_once('/').unwrap_or_default();
        let is_listed = domain == DOMAIN && (own.contains(&name) || HEALTH_CHECKS.contains(&name));
        domain.ends_with(DOMAIN) && !is_listed && !is_known(key)
    };
    let keys = object.annotations.iter().flat_map(|all| all.keys());
    Vec::from_iter(
        keys.filter(is_ignored)
            .map(|key| format!("annotation {key}")),
    )
}
