# A virtual machine with two NUMA zones and the real-time kernel, for the cluster that `hostel up` made.
# The second zone's CPUs are isolated.
#   kubectl apply -f examples/vm/realtime.yaml
apiVersion: v1
kind: ConfigMap
metadata: {name: realtime, namespace: clusters}
data:
  tuning: |
    apiVersion: performance.openshift.io/v2
    kind: PerformanceProfile
    metadata: {name: realtime}
    spec:
      cpu: {reserved: "0-1", isolated: "2-3", balanceIsolated: false}
      hugepages:
        defaultHugepagesSize: 2M
        pages: [{size: 2M, count: 8, node: 0}, {size: 2M, count: 16, node: 1}]
      numa: {topologyPolicy: single-numa-node}
      realTimeKernel: {enabled: true}
      nodeSelector: {node-role.kubernetes.io/worker: ""}
---
apiVersion: v1
kind: ConfigMap
metadata: {name: realtime-extras, namespace: clusters}
data:
  tuning: |
    apiVersion: tuned.openshift.io/v1
    kind: Tuned
    metadata: {name: extras}
    spec:
      profile:
        - name: extras
          data: |
            [main]
            include=openshift-node-performance-realtime
            [sysfs]
            /sys/kernel/mm/ksm/sleep_millisecs=500
            [modules]
            loop=+r max_loop=3
      recommend: [{priority: 10, profile: extras}]
---
apiVersion: hypershift.openshift.io/v1beta1
kind: NodePool
metadata: {name: realtime, namespace: clusters}
spec:
  clusterName: demo
  release: {image: "1.34.3"}
  replicas: 1
  management: {upgradeType: Replace}
  platform:
    type: Local
    local:
      vm: {cpus: 4, numaNodes: 2, memory: 3Gi}
  tuningConfig: [{name: realtime}, {name: realtime-extras}]
