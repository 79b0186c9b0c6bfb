//! Labels, annotations and well-known names that more than one controller uses.

/// Finalizer on HostedClusters and NodePools.
pub const FINALIZER: &str = "hypershift.openshift.io/finalizer";
/// Finalizer on a HostedCluster with resources in a cloud. Its control plane outlasts it, because
/// the credentials that remove them come from its API server.
pub const CLOUD_FINALIZER: &str = "hostel.dev/cloud-resources";
/// As an annotation, `namespace/pool`; as a label, the pool's bare name.
pub const NODE_POOL: &str = "hypershift.openshift.io/nodePool";
/// Annotation `namespace/name` on what belongs to a HostedCluster.
pub const CLUSTER: &str = "hypershift.openshift.io/cluster";

/// Label on the built-in kinds that hostel writes, so that its watches see nothing else.
/// The value names the controller.
pub const MANAGED_BY: &str = "hostel.dev/managed-by";
/// Annotation with a digest of what was last applied.
pub const APPLIED: &str = "hostel.dev/applied";
/// Taint that keeps pods off a new Node until it has the labels that its kubelet may not set.
pub const INITIALIZING_TAINT: &str = "hostel.dev/initializing";
/// Label `true` on simulated Nodes.
pub const SIMULATED: &str = "hostel.dev/simulated";

/// Annotation on a restored Machine with the UID that its host was made under.
pub const HOST_UID: &str = "hostel.dev/host-uid";
/// Label `true` on a ConfigMap whose key `config` holds the KubeletConfig of a pool.
pub const KUBELET_CONFIG: &str = "hypershift.openshift.io/kubeletconfig-config";

/// Annotation on a Node with the name of its Machine.
pub const NODE_MACHINE: &str = "cluster.x-k8s.io/machine";
/// Annotation on a Node with the namespace of its Machine.
pub const NODE_MACHINE_NAMESPACE: &str = "cluster.x-k8s.io/cluster-namespace";

/// Secret in a control plane namespace; key `tls.crt`.
pub const IGNITION_CA_SECRET: &str = "ignition-server-ca-cert";
/// Secret in a control plane namespace; key `token`, which opens the cloud controller manager's role.
pub const CLOUD_CONTROLLER_TOKEN_SECRET: &str = "cloud-controller-token";
/// ConfigMap in a control plane namespace; key `ca.crt`.
pub const CLUSTER_CA_CONFIG_MAP: &str = "cluster-ca";

/// hostel's namespace in a hosted cluster.
pub const SYSTEM_NAMESPACE: &str = "hostel-system";
/// Where a hosted cluster keeps Tuned and Profile objects.
pub const TUNING_NAMESPACE: &str = "openshift-cluster-node-tuning-operator";
