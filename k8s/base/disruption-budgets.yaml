apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: gateway
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {role: gateway}
---
# Not for GPU workers: one that waits for a GPU counts as unavailable, and would block every drain.
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: worker-cpu
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {role: worker, pool: cpu}
