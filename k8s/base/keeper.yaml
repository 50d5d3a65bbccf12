apiVersion: apps/v1
kind: Deployment
metadata:
  name: keeper
  labels: {role: keeper}
spec:
  replicas: 1
  selector:
    matchLabels: {role: keeper}
  template:
    metadata:
      labels: {role: keeper}
    spec:
      containers:
        - name: main
          image: celeriac-gateway
          args: [keeper]
          resources:
            requests: {cpu: 100m, memory: 256Mi}
            limits: {memory: 1Gi}
