apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: redis
spec:
  replicas: 2
  # Either may be the primary, so neither waits for the other.
  podManagementPolicy: Parallel
  template:
    spec:
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels: {role: redis}
      containers:
        - name: main
          command: [sh, /scripts/redis.sh]
          env:
            - name: POD
              valueFrom:
                fieldRef: {fieldPath: metadata.name}
            - {name: OWN_ADDRESS, value: "$(POD):6379"}
            - {name: FIRST_PRIMARY, value: "redis-0:6379"}
          volumeMounts:
            - {name: scripts, mountPath: /scripts}
      volumes:
        - name: scripts
          configMap: {name: redis-scripts}
