# Nothing reaches a pod but what is allowed below. Flower is reached with `kubectl port-forward`.
# Outgoing traffic is open, for downloads, webhooks and pipelines.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: deny-by-default
spec:
  podSelector: {}
  policyTypes: [Ingress]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: gateway
spec:
  podSelector:
    matchLabels: {role: gateway}
  ingress:
    - ports: [{port: 8000}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: redis
spec:
  podSelector:
    matchLabels: {role: redis}
  ingress:
    - ports: [{port: 6379}]
      from:
        - podSelector:
            matchExpressions:
              - {key: role, operator: In, values: [gateway, worker, keeper, flower]}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: postgres
spec:
  podSelector:
    matchLabels: {role: postgres}
  ingress:
    - ports: [{port: 5432}]
      from:
        - podSelector:
            matchExpressions:
              - {key: role, operator: In, values: [gateway, keeper]}
