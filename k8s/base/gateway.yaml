apiVersion: apps/v1
kind: Deployment
metadata:
  name: gateway
  labels: {role: gateway}
spec:
  replicas: 2
  selector:
    matchLabels: {role: gateway}
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  template:
    metadata:
      labels: {role: gateway}
    spec:
      terminationGracePeriodSeconds: 30
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {role: gateway}
      containers:
        - name: main
          image: celeriac-gateway
          # With the repository, it takes jobs for models whose workers are scaled to zero.
          args: [gateway, /models, --host, 0.0.0.0]
          ports:
            - {name: http, containerPort: 8000}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            failureThreshold: 300
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          lifecycle:
            # Requests still arrive until every node has heard that this pod is going.
            preStop:
              exec: {command: [sleep, "5"]}
          resources:
            requests: {cpu: 500m, memory: 256Mi}
            limits: {memory: 1Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: gateway
spec:
  selector: {role: gateway}
  ports:
    - {name: http, port: 8000, targetPort: http}
