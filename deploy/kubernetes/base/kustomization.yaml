apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: lodserve
resources:
  - namespace.yaml
  - daemonset.yaml
  - service.yaml
labels:
  - pairs:
      app.kubernetes.io/name: lodserve
    includeSelectors: true
images:
  # Add newName to pull from your own registry.
  - name: lodserve
    newTag: 0.1.0
