# The models that need no GPU share these pods. patches/ has the rest of a worker.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: worker-cpu
  labels: {role: worker}
spec:
  selector:
    matchLabels: {role: worker, pool: cpu}
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  template:
    metadata:
      labels: {role: worker, pool: cpu}
    spec:
      containers:
        - name: main
          args: [worker, /models, --models, "summarizer,chat,embedder,sentiment"]
          env:
            # On a GPU node, a pod that asks for no GPU may otherwise see them all.
            - {name: NVIDIA_VISIBLE_DEVICES, value: none}
          resources:
            # The worker sizes its thread pools and its memory budget by the limits.
            limits: {cpu: "2", memory: 4Gi}
