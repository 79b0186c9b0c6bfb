# A second cluster with one node, beside the one that `hostel up` made:
#   kubectl apply -f examples/cluster.yaml
apiVersion: hypershift.openshift.io/v1beta1
kind: HostedCluster
metadata: {name: team-a, namespace: clusters}
spec:
  release: {image: "1.34.3"}
  platform: {type: Local}
---
apiVersion: hypershift.openshift.io/v1beta1
kind: NodePool
metadata: {name: team-a, namespace: clusters}
spec:
  clusterName: team-a
  release: {image: "1.34.3"}
  replicas: 1
  management: {upgradeType: Replace}
  platform:
    type: Local
    local: {} # or {simulated: true, instanceType: g4dn.xlarge}
