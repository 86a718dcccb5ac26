# The base, with its pipelines on a volume that every node can read.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: lodserve
resources:
  - ../base
  - claim.yaml
patches:
  - target:
      kind: DaemonSet
    patch: |
      - op: replace
        path: /spec/template/spec/volumes/0
        value:
          name: pipelines
          persistentVolumeClaim:
            claimName: lodserve-pipelines
            readOnly: true
