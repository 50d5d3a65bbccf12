# Weights are downloaded once, for all workers. On a cluster of one node, ReadWriteOnce does too.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: model-cache
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 50Gi}
