# For the management cluster: workloads of cluster demo may have up to ten simulated nodes.
apiVersion: hypershift.openshift.io/v1beta1
kind: NodePool
metadata: {name: simulated-template, namespace: clusters}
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
  template: simulated-template
  instanceTypes: [m5.xlarge, m5.4xlarge, g4dn.xlarge, g4dn.12xlarge]
  maxNodes: 10
  keepWarm: 5s
