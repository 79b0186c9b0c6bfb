# For the hosted cluster: a queue that admits a workload once hostel has its nodes.
apiVersion: kueue.x-k8s.io/v1beta2
kind: ProvisioningRequestConfig
metadata: {name: hostel}
spec:
  provisioningClassName: atomic.hostel.dev
  podSetUpdates:
    nodeSelector:
      - {key: hostel.dev/workload, valueFromProvisioningClassDetail: hostel.dev/workload}
---
apiVersion: kueue.x-k8s.io/v1beta2
kind: AdmissionCheck
metadata: {name: hostel}
spec:
  controllerName: kueue.x-k8s.io/provisioning-request
  parameters: {apiGroup: kueue.x-k8s.io, kind: ProvisioningRequestConfig, name: hostel}
---
apiVersion: kueue.x-k8s.io/v1beta2
kind: ResourceFlavor
metadata: {name: premium}
spec:
  nodeLabels: {example.com/tier: premium, topology.kubernetes.io/zone: zone-b}
---
apiVersion: kueue.x-k8s.io/v1beta2
kind: ClusterQueue
metadata: {name: batch}
spec:
  namespaceSelector: {}
  preemption: {withinClusterQueue: LowerPriority}
  admissionChecksStrategy:
    admissionChecks: [{name: hostel}]
  resourceGroups:
    - coveredResources: [cpu]
      flavors:
        - name: premium
          resources: [{name: cpu, nominalQuota: 8}]
---
apiVersion: kueue.x-k8s.io/v1beta2
kind: LocalQueue
metadata: {name: batch, namespace: default}
spec: {clusterQueue: batch}
