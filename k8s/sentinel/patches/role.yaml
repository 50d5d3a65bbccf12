# Every role asks the Sentinels for the primary, and waits for its replica.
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
            # Listed again, since a patch's variables come first, and the URL refers to this one.
            - name: REDIS_PASSWORD
            - name: CELERIAC_REDIS_URL
              value: "sentinel://:$(REDIS_PASSWORD)@sentinel-0.sentinel:26379/0;\
                sentinel://:$(REDIS_PASSWORD)@sentinel-1.sentinel:26379/0;\
                sentinel://:$(REDIS_PASSWORD)@sentinel-2.sentinel:26379/0"
            - {name: CELERIAC_SENTINEL_MASTER, value: celeriac}
            - name: CELERIAC_SENTINEL_PASSWORD
              valueFrom:
                secretKeyRef: {name: celeriac, key: SENTINEL_PASSWORD}
            - {name: CELERIAC_DURABILITY, value: replica}
