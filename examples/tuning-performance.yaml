# Keeps CPU 0 for the system, so that a Guaranteed pod that asks for one CPU has another to itself.
#
#   hostel tuning render -f examples/tuning-performance.yaml
#   kubectl apply -f examples/tuning-performance.yaml
#   kubectl -n clusters patch nodepool demo --type merge -p '{"spec":{"tuningConfig":[{"name":"performance"}]}}'
apiVersion: v1
kind: ConfigMap
metadata:
  name: performance
  namespace: clusters
data:
  tuning: |
    apiVersion: performance.openshift.io/v2
    kind: PerformanceProfile
    metadata:
      name: pinned
    spec:
      cpu:
        reserved: "0"
        isolated: "1"
      nodeSelector:
        node-role.kubernetes.io/worker: ""
