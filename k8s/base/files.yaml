# Uploads, and jobs' large values. On a cluster of one node, ReadWriteOnce does too.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: files
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 50Gi}
