apiVersion: apps/v1
kind: Deployment
metadata:
  name: flower
  labels: {role: flower}
spec:
  replicas: 1
  selector:
    matchLabels: {role: flower}
  template:
    metadata:
      labels: {role: flower}
    spec:
      containers:
        - name: main
          image: celeriac-gateway
          args: [flower, --host, 0.0.0.0]
          env:
            - name: FLOWER_PASSWORD
              valueFrom:
                secretKeyRef: {name: celeriac, key: FLOWER_PASSWORD}
            - name: FLOWER_BASIC_AUTH
              value: admin:$(FLOWER_PASSWORD)
          ports:
            - {name: http, containerPort: 5555}
          startupProbe:
            httpGet: {path: /healthcheck, port: http}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthcheck, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /ready, port: http}
            timeoutSeconds: 5
          resources:
            requests: {cpu: 100m, memory: 256Mi}
            limits: {memory: 512Mi}
---
apiVersion: v1
kind: Service
metadata:
  name: flower
spec:
  selector: {role: flower}
  ports:
    - {name: http, port: 5555, targetPort: http}
