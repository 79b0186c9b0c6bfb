# Each value is the flag of `hostel install` with the same name. The operator installs and upgrades the CRDs itself.

# Required. hostel has no published image: build one from its Containerfile, and push it.
image: ""
imagePullPolicy: IfNotPresent
replicas: 2
# Empty for all. Beside HyperShift, only add-ons: scaler, numa, tuning.
controllers: []
# A label selector for the HostedClusters to serve. Empty for all.
clusterSelector: ""
# One more operator for each name, for the clusters labelled hostel.dev/shard=NAME. The first serves the rest.
shards: []
# Variables for the operator, such as HTTPS_PROXY or HOSTEL_LOG.
env: {}

# Publishes API servers and the Ignition server on node ports of this address, not through load balancers.
nodeAddress: ""
# HOST[:PORT] at which machines reach the Ignition server, if not where its Service says.
ignitionAddress: ""
# LoadBalancer, NodePort or ClusterIP. Empty for NodePort with nodeAddress, else LoadBalancer.
ignitionServiceType: ""
ignitionServiceAnnotations: {}

# A prefix for the images of kube-apiserver, etcd and the rest.
imageMirror: ""
dnsImage: ""
# Such as 720h. Empty for a year.
certificateLifetime: ""
# built-in or cluster-api. Empty for Cluster API's while its CRDs are installed.
machineControllers: ""

# These two need the Prometheus Operator.
serviceMonitor: false
alerts: false
dashboard: false

# The bucket in which the operator publishes the OIDC documents of clusters on AWS.
oidcStorageProviderS3:
  bucketName: ""
  region: ""
  # A Secret of yours in the release's namespace, with an AWS credentials file under secretKey.
  secret: ""
  secretKey: credentials
