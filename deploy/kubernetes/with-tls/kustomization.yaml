# The base, with TLS and tokens from the Secrets lodserve-tls and lodserve-tokens.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: lodserve
resources:
  - ../base
patches:
  - path: daemonset.yaml
  - target:
      kind: Service
    patch: |
      - op: replace
        path: /spec/ports/0/appProtocol
        value: https
      - op: replace
        path: /spec/ports/2/appProtocol
        value: https
