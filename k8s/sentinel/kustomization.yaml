# The base, with a Redis replica and three Sentinels. Needs SENTINEL_PASSWORD in the Secret.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: celeriac

resources:
  - ../base
  - redis-services.yaml
  - sentinel.yaml
  - disruption-budgets.yaml
  - network-policies.yaml

configMapGenerator:
  - name: redis-scripts
    files: [redis.sh, sentinel.sh]

patches:
  - path: patches/redis.yaml
  - path: patches/no-redis-service.yaml
  - path: patches/role.yaml
    target: {kind: Deployment}

labels:
  - pairs: {app.kubernetes.io/name: celeriac}
    includeTemplates: true
