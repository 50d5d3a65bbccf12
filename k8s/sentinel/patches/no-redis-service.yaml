# It would lead to the replica half of the time.
$patch: delete
apiVersion: v1
kind: Service
metadata:
  name: redis
