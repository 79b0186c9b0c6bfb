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
/// Label on the pods of an add-on, which is no reason to buy or to keep a node.
pub const ADD_ON: &str = "hostel.dev/add-on";
/// Annotation with a digest of what was last applied.
pub const APPLIED: &str = "hostel.dev/applied";
/// Taint that keeps pods off a new Node until it has the labels that its kubelet may not set.
pub const INITIALIZING_TAINT: &str = "hostel.dev/initializing";
/// Label `true` on simulated Nodes.
pub const SIMULATED: &str = "hostel.dev/simulated";
/// Annotation on a NodePool that the scaler made: the pool that it was made from.
pub const SCALER_TEMPLATE: &str = "hostel.dev/scaler-template";
/// Annotation on a NodePool. A new value rolls it onto today's programs and defaults.
pub const REFRESH: &str = "hostel.dev/refresh";
/// The controller's copy of [`REFRESH`], which counts once that is removed.
pub const REFRESHED: &str = "hostel.dev/refreshed";
/// Annotation with a digest of the programs from the Ignition server: on a token Secret those that
/// it hands out, and on a Node and its Machine those that run there.
pub const PROGRAMS: &str = "hostel.dev/programs";

/// Annotation on a restored Machine with the UID that its host was made under.
pub const HOST_UID: &str = "hostel.dev/host-uid";
/// Annotation on a Machine whose Node is not in the restored data, which is no reason to repair it.
pub const JOINED_AFTER_BACKUP: &str = "hostel.dev/joined-after-backup";
/// Label `true` on a ConfigMap whose key `config` holds the KubeletConfig of a pool.
pub const KUBELET_CONFIG: &str = "hypershift.openshift.io/kubeletconfig-config";
/// Label `true` on the copy of a ConfigMap that holds a Tuned.
pub const TUNED_CONFIG: &str = "hypershift.openshift.io/tuned-config";
/// Label `true` on the copy of a ConfigMap that holds a PerformanceProfile.
pub const PERFORMANCE_CONFIG: &str = "hypershift.openshift.io/performanceprofile-config";
/// Label `true` on a ConfigMap that a tuning controller generated for one pool.
pub const GENERATED_LABEL: &str = "hypershift.openshift.io/nto-generated-machine-config";
/// Label on the two Secrets of a pool's revision, `token` or `user-data`.
pub const POOL_SECRET: &str = "hostel.dev/pool-secret";
/// Annotation on a token Secret or a MachineSet whose owner has moved on to another.
pub const SUPERSEDED: &str = "hostel.dev/superseded";
/// Annotation on a Machine with the Kubernetes version that it was given.
pub const RELEASE_VERSION: &str = "hypershift.openshift.io/release-version";
/// Annotations with the bounds within which an autoscaler may resize a MachineDeployment or MachineSet.
pub const MIN_SIZE: &str = "cluster.x-k8s.io/cluster-api-autoscaler-node-group-min-size";
pub const MAX_SIZE: &str = "cluster.x-k8s.io/cluster-api-autoscaler-node-group-max-size";

/// Annotation on a pool; `required` allows only IMDSv2.
pub const IMDS_TOKENS: &str = "hypershift.openshift.io/ec2-instance-metadata-http-tokens";
/// Annotation on a pool that marks its machines as interruptible, whatever its value.
pub const SPOT: &str = "hypershift.openshift.io/enable-spot";
/// Annotation `true` on a cluster whose machines get public addresses.
pub const PUBLIC_IPS: &str = "hypershift.openshift.io/aws-machine-public-ips";

/// Annotation on the Pod that stands for a kubelet's static pod.
pub const MIRROR_POD: &str = "kubernetes.io/config.mirror";
/// Annotation on a Node with the name of its Machine.
pub const NODE_MACHINE: &str = "cluster.x-k8s.io/machine";
/// Annotation on a Node with the namespace of its Machine.
pub const NODE_MACHINE_NAMESPACE: &str = "cluster.x-k8s.io/cluster-namespace";

/// Secret in a control plane namespace; key `tls.crt`.
pub const IGNITION_CA_SECRET: &str = "ignition-server-ca-cert";
/// Secret in a control plane namespace; key `token`, which opens the cloud controller manager's role.
pub const CLOUD_CONTROLLER_TOKEN_SECRET: &str = "cloud-controller-token";
/// Secret in a control plane namespace, with the controllers' own way into the cluster.
pub const OPERATOR_KUBECONFIG_SECRET: &str = "operator-kubeconfig";
/// ConfigMap in a control plane namespace; key `ca.crt`.
pub const CLUSTER_CA_CONFIG_MAP: &str = "cluster-ca";

/// hostel's namespace in a hosted cluster.
pub const SYSTEM_NAMESPACE: &str = "hostel-system";
/// Where a hosted cluster keeps Tuned and Profile objects.
pub const TUNING_NAMESPACE: &str = "openshift-cluster-node-tuning-operator";

/// Annotations on an InPlace pool's MachineSet, through which the pool and the updater talk.
pub mod handshake {
    /// The revision that the nodes should run. The pool writes it.
    pub const TARGET: &str = "hypershift.openshift.io/nodePoolTargetConfigVersion";
    /// The revision that all nodes run. The pool writes it on creation, the updater afterwards.
    pub const CURRENT: &str = "hypershift.openshift.io/nodePoolCurrentConfigVersion";
    /// How many nodes may update at once. The pool writes it.
    pub const MAX_UNAVAILABLE: &str = "hypershift.openshift.io/nodePoolMaxUnavailable";
    /// How far the update has come. The updater writes it.
    pub const IN_PROGRESS: &str = "hypershift.openshift.io/nodePoolUpgradeInProgressTrue";
    /// Why the update has halted. The updater writes it.
    pub const FAILED: &str = "hypershift.openshift.io/nodePoolUpgradeInProgressFalse";
}

/// Annotation on a HostedCluster that lets its pools have any release.
pub const SKIP_RELEASE_VALIDATION: &str = "hypershift.openshift.io/skip-release-image-validation";
