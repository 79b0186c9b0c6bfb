# A pool of the cluster that `hostel up` made, with a file, a kernel argument, kubelet settings and
# an image mirror. Editing the ConfigMap replaces its nodes.
#   kubectl apply -f examples/node-config.yaml
apiVersion: v1
kind: ConfigMap
metadata: {name: batch-nodes, namespace: clusters}
data:
  config: |
    apiVersion: machineconfiguration.openshift.io/v1
    kind: MachineConfig
    metadata: {name: 50-batch}
    spec:
      kernelArguments: [transparent_hugepage=never]
      config:
        ignition: {version: 3.2.0}
        storage:
          files:
            - path: /etc/motd
              mode: 0644
              contents: {source: "data:,Batch%20jobs%20only%0A"}
    ---
    apiVersion: machineconfiguration.openshift.io/v1
    kind: KubeletConfig
    metadata: {name: batch}
    spec:
      kubeletConfig: {maxPods: 50}
    ---
    apiVersion: config.openshift.io/v1
    kind: ImageDigestMirrorSet
    metadata: {name: batch}
    spec:
      imageDigestMirrors:
        - source: images.example/batch
          mirrors: [mirror.example/cache/batch]
---
apiVersion: hypershift.openshift.io/v1beta1
kind: NodePool
metadata: {name: batch, namespace: clusters}
spec:
  clusterName: demo
  release: {image: "1.34.3"}
  replicas: 1
  management: {upgradeType: Replace}
  config: [{name: batch-nodes}]
  platform: {type: Local, local: {}}
