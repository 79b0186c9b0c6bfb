# Sets aside 256 MiB of huge pages at boot. A new pool starts with them; a running one is rolled once.
#
#   hostel tuning render -f examples/tuning-hugepages.yaml
#   kubectl apply -f examples/tuning-hugepages.yaml
#   kubectl -n clusters patch nodepool demo --type merge -p '{"spec":{"tuningConfig":[{"name":"hugepages"}]}}'
apiVersion: v1
kind: ConfigMap
metadata:
  name: hugepages
  namespace: clusters
data:
  tuning: |
    apiVersion: tuned.openshift.io/v1
    kind: Tuned
    metadata:
      name: hugepages
    spec:
      profile:
        - name: hugepages
          data: |
            [main]
            include=openshift-node
            [bootloader]
            cmdline_hugepages=hugepagesz=2M hugepages=128
      recommend:
        - profile: hugepages
          priority: 20
