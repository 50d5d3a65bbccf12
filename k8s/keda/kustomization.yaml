# The base, with GPU workers scaled on their backlog. Needs KEDA, and the Secret metrics-key.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: celeriac

resources:
  - ../base
  - authentication.yaml
  - scale-pegasus.yaml
