apiVersion: v1
kind: Namespace
metadata:
  name: celeriac
  labels:
    pod-security.kubernetes.io/enforce: restricted
    pod-security.kubernetes.io/warn: restricted
