# Has the nodes of pool.yaml report what is free in their NUMA zones. It is for the hosted cluster.
#   (umask 077; hostel create kubeconfig --name demo > demo.kubeconfig)
#   kubectl --kubeconfig demo.kubeconfig apply -f examples/numa/topology.yaml
#   hostel numa show --cluster demo
apiVersion: nodetopology.openshift.io/v1
kind: NUMAResourcesOperator
metadata: {name: numaresourcesoperator}
spec:
  nodeGroups:
    - poolName: fast
      config: {infoRefreshMode: Events}
