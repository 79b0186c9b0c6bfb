# A pool of the cluster that `hostel up` made, which keeps its machines. Edit the ConfigMap or the
# release and apply again: one node at a time is drained, updated and rebooted.
#   kubectl apply -f examples/in-place.yaml
apiVersion: v1
kind: ConfigMap
metadata: {name: kept-nodes, namespace: clusters}
data:
  config: |
    apiVersion: machineconfiguration.openshift.io/v1
    kind: MachineConfig
    metadata: {name: 50-kept}
    spec:
      kernelArguments: [nosmt]
---
apiVersion: hypershift.openshift.io/v1beta1
kind: NodePool
metadata: {name: kept, namespace: clusters}
spec:
  clusterName: demo
  release: {image: "1.34.3"}
  replicas: 2
  management:
    upgradeType: InPlace
    inPlace: {maxUnavailable: 1}
  nodeDrainTimeout: 10m
  config: [{name: kept-nodes}]
  platform: {type: Local, local: {}}
