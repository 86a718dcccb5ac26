apiVersion: v1
kind: Service
metadata:
  name: lodserve
spec:
  # Headless, so that clients see every pod. A cluster IP would tie each to one pod.
  clusterIP: None
  ports:
    - name: grpc
      port: 8001
      targetPort: grpc
      appProtocol: kubernetes.io/h2c
    - name: metrics
      port: 8002
      targetPort: metrics
    - name: http
      port: 8000
      targetPort: http
      appProtocol: http
