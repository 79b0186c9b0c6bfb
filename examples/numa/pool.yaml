# A pool of the cluster that `hostel up` made, whose kubelets give a Guaranteed pod CPUs of its own
# from one NUMA zone. It is for the management cluster; topology.yaml is the next step.
#   kubectl apply -f examples/numa/pool.yaml
apiVersion: v1
kind: ConfigMap
metadata: {name: pinning, namespace: clusters}
data:
  config: |
    apiVersion: machineconfiguration.openshift.io/v1
    kind: KubeletConfig
    metadata: {name: pinning}
    spec:
      kubeletConfig:
        cpuManagerPolicy: static
        reservedSystemCPUs: "0"
        topologyManagerPolicy: single-numa-node
        topologyManagerScope: pod
---
apiVersion: hypershift.openshift.io/v1beta1
kind: NodePool
metadata: {name: fast, namespace: clusters}
spec:
  clusterName: demo
  release: {image: "1.34.3"}
  replicas: 1
  management: {upgradeType: Replace}
  platform: {type: Local, local: {}}
  config: [{name: pinning}]
