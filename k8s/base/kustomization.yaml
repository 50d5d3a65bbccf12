# docs/deploying.md has the first start: images, the Secret, then an API key.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: celeriac

images:
  - {name: celeriac-gateway, newName: registry.example.com/celeriac-gateway, newTag: 0.1.0}
  - {name: celeriac-worker, newName: registry.example.com/celeriac-worker, newTag: 0.1.0}

resources:
  - namespace.yaml
  - redis.yaml
  - postgres.yaml
  - gateway.yaml
  - keeper.yaml
  - flower.yaml
  - worker-cpu.yaml
  - worker-pegasus.yaml
  - model-cache.yaml
  - files.yaml
  - disruption-budgets.yaml
  - network-policies.yaml

# Every role gets these variables. A change here rolls the pods.
configMapGenerator:
  - name: settings
    literals:
      - CELERIAC_LOG_FORMAT=json

patches:
  - path: patches/role.yaml
    target: {kind: Deployment}
  - path: patches/database.yaml
    target: {kind: Deployment, labelSelector: "role in (gateway, keeper)"}
  - path: patches/files.yaml
    target: {kind: Deployment, labelSelector: "role in (gateway, worker, keeper)"}
  - path: patches/heartbeat.yaml
    target: {kind: Deployment, labelSelector: "role in (worker, keeper)"}
  - path: patches/worker.yaml
    target: {kind: Deployment, labelSelector: role=worker}

labels:
  - pairs: {app.kubernetes.io/name: celeriac}
    includeTemplates: true
