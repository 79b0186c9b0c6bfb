# For the hosted cluster: room for four pods with two GPUs each, all at once or not at all.
apiVersion: v1
kind: PodTemplate
metadata: {name: train, namespace: default}
template:
  spec:
    containers:
      - name: train
        image: any
        resources:
          limits: {cpu: 8, memory: 32Gi, nvidia.com/gpu: 2}
---
apiVersion: autoscaling.x-k8s.io/v1
kind: ProvisioningRequest
metadata: {name: train, namespace: default}
spec:
  provisioningClassName: atomic.hostel.dev
  podSets:
    - {podTemplateRef: {name: train}, count: 4}
