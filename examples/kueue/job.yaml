# For the hosted cluster: four pods of two CPUs, for five simulated seconds.
apiVersion: batch/v1
kind: Job
metadata:
  name: solve
  namespace: default
  labels: {kueue.x-k8s.io/queue-name: batch}
spec:
  parallelism: 4
  completions: 4
  template:
    metadata:
      annotations: {hostel.dev/simulated-duration: 5s}
    spec:
      restartPolicy: Never
      containers:
        - {name: solve, image: any, resources: {requests: {cpu: 2}}}
