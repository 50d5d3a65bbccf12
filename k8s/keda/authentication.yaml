apiVersion: keda.sh/v1alpha1
kind: TriggerAuthentication
metadata:
  name: metrics-key
spec:
  secretTargetRef:
    - {parameter: token, name: metrics-key, key: key}
