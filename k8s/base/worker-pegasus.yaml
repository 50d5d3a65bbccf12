# One GPU model. For another, copy this file and replace the name. patches/ has the rest of a worker.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: worker-pegasus
  labels: {role: worker}
spec:
  selector:
    matchLabels: {role: worker, pool: pegasus}
  strategy:
    # Needs no spare GPU. While a lone pod is replaced, its jobs wait in the queue.
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  template:
    metadata:
      labels: {role: worker, pool: pegasus}
    spec:
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: main
          args: [worker, /models, --models, pegasus]
          resources:
            limits: {cpu: "2", memory: 10Gi, nvidia.com/gpu: 1}
