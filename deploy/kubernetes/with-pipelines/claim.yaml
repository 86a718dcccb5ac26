apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: lodserve-pipelines
spec:
  # Needs shared storage such as NFS: k3s's default class, local-path, serves one node only.
  accessModes: [ReadWriteMany]
  resources:
    requests:
      storage: 2Gi
