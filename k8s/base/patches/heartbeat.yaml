# Workers and keepers have no port, so their main loops touch a file. They go on doing so while
# a model loads and while Redis or PostgreSQL is down: a restart would help with none of those.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: any
spec:
  template:
    spec:
      containers:
        - name: main
          env:
            - {name: CELERIAC_HEARTBEAT_FILE, value: /tmp/heartbeat}
          startupProbe:
            exec:
              command: [sh, -c, 'find "$CELERIAC_HEARTBEAT_FILE" -mmin -1 | grep -q .']
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 300
          livenessProbe:
            exec:
              command: [sh, -c, 'find "$CELERIAC_HEARTBEAT_FILE" -mmin -1 | grep -q .']
            periodSeconds: 20
            timeoutSeconds: 10
