# Lets servers queue more connections. Running nodes take it at once, with no rollout.
#
#   hostel tuning render -f examples/tuning-sysctl.yaml
#   kubectl apply -f examples/tuning-sysctl.yaml
#   kubectl -n clusters patch nodepool demo --type merge -p '{"spec":{"tuningConfig":[{"name":"sysctl"}]}}'
apiVersion: v1
kind: ConfigMap
metadata:
  name: sysctl
  namespace: clusters
data:
  tuning: |
    apiVersion: tuned.openshift.io/v1
    kind: Tuned
    metadata:
      name: busy-server
    spec:
      profile:
        - name: busy-server
          data: |
            [main]
            include=openshift-node
            [sysctl]
            net.core.somaxconn=16384
            net.ipv4.tcp_max_syn_backlog=>16384
      recommend:
        - profile: busy-server
          priority: 20
