# For the management cluster: Kueue's workloads may have four simulated nodes, in two zones.
apiVersion: hypershift.openshift.io/v1beta1
kind: NodePool
metadata: {name: batch, namespace: clusters}
spec:
  clusterName: demo
  release: {image: "1.34.3"}
  replicas: 0
  management: {upgradeType: Replace}
  platform: {type: Local, local: {simulated: true}}
---
apiVersion: hostel.dev/v1alpha1
kind: CapacityPolicy
metadata: {name: demo, namespace: clusters}
spec:
  clusterName: demo
  template: batch
  instanceTypes: [m5.xlarge]
  zones: [{name: zone-a}, {name: zone-b}]
  nodeLabels:
    example.com/tier: [standard, premium]
  maxNodes: 4
