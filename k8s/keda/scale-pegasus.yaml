apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: worker-pegasus
spec:
  scaleTargetRef:
    name: worker-pegasus
  minReplicaCount: 0
  maxReplicaCount: 4
  pollingInterval: 5
  cooldownPeriod: 600
  triggers:
    # KEDA reads the gateway itself, so scaling needs no Prometheus. The backlog counts running
    # jobs too, so a worker that holds the last of them isn't taken for idle.
    - type: metrics-api
      metadata:
        url: http://gateway.celeriac.svc:8000/metrics
        format: prometheus
        valueLocation: celeriac_backlog_jobs{model="pegasus"}
        targetValue: "64"
        authMode: bearer
      authenticationRef:
        name: metrics-key
