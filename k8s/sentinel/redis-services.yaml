# A Service for each server, so that its name resolves, to one address, even while its pod is gone.
apiVersion: v1
kind: Service
metadata:
  name: redis-0
spec:
  publishNotReadyAddresses: true
  selector: {statefulset.kubernetes.io/pod-name: redis-0}
  ports:
    - {name: redis, port: 6379, targetPort: redis}
---
apiVersion: v1
kind: Service
metadata:
  name: redis-1
spec:
  publishNotReadyAddresses: true
  selector: {statefulset.kubernetes.io/pod-name: redis-1}
  ports:
    - {name: redis, port: 6379, targetPort: redis}
