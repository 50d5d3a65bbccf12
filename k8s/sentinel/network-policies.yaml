apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: redis-replication
spec:
  podSelector:
    matchLabels: {role: redis}
  ingress:
    - ports: [{port: 6379}]
      from:
        - podSelector:
            matchExpressions:
              - {key: role, operator: In, values: [redis, sentinel]}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: sentinel
spec:
  podSelector:
    matchLabels: {role: sentinel}
  ingress:
    - ports: [{port: 26379}]
      from:
        - podSelector:
            matchExpressions:
              - {key: role, operator: In, values: [gateway, worker, keeper, flower, sentinel]}
