apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: redis
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {role: redis}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: sentinel
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {role: sentinel}
