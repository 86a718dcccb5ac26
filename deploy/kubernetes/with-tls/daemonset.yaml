apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: lodserve
spec:
  template:
    metadata:
      annotations:
        prometheus.io/scheme: https
    spec:
      securityContext:
        fsGroup: 10001
      containers:
        - name: lodserve
          env:
            - name: LODSERVE_TLS_CERT
              value: /secrets/tls.crt
            - name: LODSERVE_TLS_KEY
              value: /secrets/tls.key
            - name: LODSERVE_TOKEN_FILE
              value: /secrets/tokens
            - name: LODSERVE_METRICS_TLS
              value: "true"
            # For mutual TLS:
            # - name: LODSERVE_TLS_CLIENT_CA
            #   value: /secrets/ca.crt
            # The kubelet's probes cannot use TLS.
            - name: LODSERVE_HEALTH_PORT
              value: "8003"
          startupProbe:
            grpc:
              port: 8003
          readinessProbe:
            grpc:
              port: 8003
          livenessProbe:
            grpc:
              port: 8003
          # No subPath, with which the files would never change.
          volumeMounts:
            - name: secrets
              mountPath: /secrets
              readOnly: true
      volumes:
        - name: secrets
          projected:
            defaultMode: 288 # 0440
            sources:
              - secret:
                  name: lodserve-tls
              - secret:
                  name: lodserve-tokens
