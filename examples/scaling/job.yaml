# For the hosted cluster: the job that request.yaml asked for. It takes ten simulated seconds.
apiVersion: batch/v1
kind: Job
metadata: {name: train, namespace: default}
spec:
  parallelism: 4
  completions: 4
  template:
    metadata:
      annotations:
        autoscaling.x-k8s.io/consume-provisioning-request: train
        autoscaling.x-k8s.io/provisioning-class-name: atomic.hostel.dev
        hostel.dev/simulated-duration: 10s
    spec:
      restartPolicy: Never
      containers:
        - name: train
          image: any
          resources:
            limits: {cpu: 8, memory: 32Gi, nvidia.com/gpu: 2}
