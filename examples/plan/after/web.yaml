apiVersion: hypershift.openshift.io/v1beta1
kind: NodePool
metadata: {name: web, namespace: clusters}
spec:
  clusterName: research
  release: {image: "1.34.3"}
  replicas: 5
  nodeLabels: {tier: web}
  management: {upgradeType: Replace}
  platform:
    type: Local
    local: {simulated: true, instanceType: m5.xlarge}
