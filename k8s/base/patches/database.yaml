# The roles that use PostgreSQL migrate it first. A lock makes that safe for many pods at once,
# and unlike a Job it holds each pod back until the tables fit its image.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: any
spec:
  template:
    spec:
      initContainers:
        - name: migrate
          image: celeriac-gateway
          args: [migrate]
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          env:
            - name: POSTGRES_PASSWORD
              valueFrom:
                secretKeyRef: {name: celeriac, key: POSTGRES_PASSWORD}
            - name: CELERIAC_DATABASE_URL
              value: postgresql://celeriac:$(POSTGRES_PASSWORD)@postgres:5432/celeriac
          resources:
            requests: {cpu: 100m, memory: 128Mi}
            limits: {memory: 512Mi}
      containers:
        - name: main
          env:
            - name: POSTGRES_PASSWORD
              valueFrom:
                secretKeyRef: {name: celeriac, key: POSTGRES_PASSWORD}
            - name: CELERIAC_DATABASE_URL
              value: postgresql://celeriac:$(POSTGRES_PASSWORD)@postgres:5432/celeriac
            - name: CELERIAC_WEBHOOK_SECRET
              valueFrom:
                secretKeyRef: {name: celeriac, key: CELERIAC_WEBHOOK_SECRET, optional: true}
