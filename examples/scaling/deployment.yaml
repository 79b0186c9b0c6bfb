# For the hosted cluster: six pods that only the pool of autoscaled-pool.yaml can take.
apiVersion: apps/v1
kind: Deployment
metadata: {name: render, namespace: default}
spec:
  replicas: 6
  selector: {matchLabels: {app: render}}
  template:
    metadata:
      labels: {app: render}
    spec:
      nodeSelector: {example.com/tier: burst}
      tolerations: [{key: example.com/tier, value: burst}]
      containers:
        - name: render
          image: any
          resources:
            requests: {cpu: 1500m, memory: 2Gi}
