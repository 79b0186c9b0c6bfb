# For the management cluster: up to five simulated nodes with 4 CPUs, and none while no pod wants one.
apiVersion: hypershift.openshift.io/v1beta1
kind: NodePool
metadata: {name: burst, namespace: clusters}
spec:
  clusterName: demo
  release: {image: "1.34.3"}
  autoScaling: {min: 0, max: 5}
  management: {upgradeType: Replace}
  nodeLabels: {example.com/tier: burst}
  taints: [{key: example.com/tier, value: burst, effect: NoSchedule}]
  platform: {type: Local, local: {simulated: true, instanceType: m5.xlarge}}
