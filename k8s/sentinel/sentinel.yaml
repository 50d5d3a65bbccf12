apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: sentinel
spec:
  serviceName: sentinel
  replicas: 3
  podManagementPolicy: Parallel
  selector:
    matchLabels: {role: sentinel}
  template:
    metadata:
      labels: {role: sentinel}
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 999
        fsGroup: 999
        seccompProfile: {type: RuntimeDefault}
      # A failover takes two of the three, so no node may hold two.
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels: {role: sentinel}
      containers:
        - name: main
          image: redis:7.2-bookworm
          command: [sh, /scripts/sentinel.sh]
          env:
            - name: POD
              valueFrom:
                fieldRef: {fieldPath: metadata.name}
            - {name: OWN_ADDRESS, value: "$(POD).sentinel:26379"}
            - {name: FIRST_PRIMARY, value: "redis-0:6379"}
            - name: REDIS_PASSWORD
              valueFrom:
                secretKeyRef: {name: celeriac, key: REDIS_PASSWORD}
            - name: REDISCLI_AUTH
              valueFrom:
                secretKeyRef: {name: celeriac, key: SENTINEL_PASSWORD}
          ports:
            - {name: sentinel, containerPort: 26379}
          readinessProbe:
            exec:
              command: [sh, -c, "redis-cli -p 26379 ping | grep -q PONG"]
            periodSeconds: 2
            timeoutSeconds: 5
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          resources:
            requests: {cpu: 100m, memory: 64Mi}
            limits: {memory: 128Mi}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: scripts, mountPath: /scripts}
      volumes:
        - name: scripts
          configMap: {name: redis-scripts}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 1Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: sentinel
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {role: sentinel}
  ports:
    - {name: sentinel, port: 26379, targetPort: sentinel}
