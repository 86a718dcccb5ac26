apiVersion: v1
kind: Namespace
metadata:
  name: lodserve
  labels:
    pod-security.kubernetes.io/enforce: restricted
