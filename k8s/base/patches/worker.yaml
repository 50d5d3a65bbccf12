# What every worker has. None sets `replicas`, so that applying it doesn't undo an autoscaler.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: any
spec:
  progressDeadlineSeconds: 3600
  template:
    spec:
      terminationGracePeriodSeconds: 75 # Longer than the drain.
      containers:
        - name: main
          image: celeriac-worker
          env:
            - {name: CELERIAC_DRAIN_S, value: "60"}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: celeriac, key: HF_TOKEN, optional: true}
          # No traffic depends on this. It holds a rollout until the new pod's models have loaded.
          readinessProbe:
            exec:
              command: [sh, -c, 'grep -qx ready "$CELERIAC_HEARTBEAT_FILE"']
            periodSeconds: 5
            timeoutSeconds: 5
          volumeMounts:
            - {name: model-cache, mountPath: /cache}
      volumes:
        - name: model-cache
          persistentVolumeClaim: {claimName: model-cache}
