# Three simulated pools, two of which share a ConfigMap. ../after holds edits to try:
#   hostel plan -f examples/plan/after --from examples/plan/before
apiVersion: hypershift.openshift.io/v1beta1
kind: HostedCluster
metadata: {name: research, namespace: clusters}
spec:
  release: {image: "1.34.3"}
  platform: {type: Local}
---
apiVersion: v1
kind: ConfigMap
metadata: {name: hardening, namespace: clusters}
data:
  config: |
    apiVersion: machineconfiguration.openshift.io/v1
    kind: MachineConfig
    metadata: {name: 50-hardening}
    spec:
      config:
        ignition: {version: 3.2.0}
        storage:
          files:
            - path: /etc/motd
              mode: 0644
              contents: {source: "data:,Research%20cluster"}
---
apiVersion: hypershift.openshift.io/v1beta1
kind: NodePool
metadata: {name: batch, namespace: clusters}
spec:
  clusterName: research
  release: {image: "1.34.3"}
  replicas: 12
  config: [{name: hardening}]
  management:
    upgradeType: Replace
    replace: {strategy: RollingUpdate, rollingUpdate: {maxSurge: 25%, maxUnavailable: 0}}
  platform:
    type: Local
    local: {simulated: true, instanceType: m5.4xlarge}
---
apiVersion: hypershift.openshift.io/v1beta1
kind: NodePool
metadata: {name: gpu, namespace: clusters}
spec:
  clusterName: research
  release: {image: "1.34.3"}
  replicas: 4
  config: [{name: hardening}]
  management:
    upgradeType: InPlace
    inPlace: {maxUnavailable: 2}
  platform:
    type: Local
    local: {simulated: true, instanceType: g4dn.xlarge}
---
apiVersion: hypershift.openshift.io/v1beta1
kind: NodePool
metadata: {name: web, namespace: clusters}
spec:
  clusterName: research
  release: {image: "1.34.3"}
  replicas: 2
  management: {upgradeType: Replace}
  platform:
    type: Local
    local: {simulated: true, instanceType: m5.xlarge}
