apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: lodserve
spec:
  # Lets DNS caches and clients learn each new pod before the next old one goes.
  minReadySeconds: 40
  template:
    metadata:
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8002"
    spec:
      nodeSelector:
        kubernetes.io/os: linux
        kubernetes.io/arch: arm64
      # The link to our own Service would set LODSERVE_PORT=tcp://..., which the server reads.
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 15 # More than the server's --grace of 8.
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: lodserve
          image: lodserve
          env:
            - name: LODSERVE_PIPELINES
              value: /pipelines
            - name: LODSERVE_HTTP_PORT
              value: "8000"
            # For the console behind an Ingress; see docs/http.md.
            # - name: LODSERVE_ALLOWED_ORIGINS
            #   value: https://lodserve.example.com
            # The kubelet chooses the cores, whatever their class; leave none of them idle.
            - name: LODSERVE_CORES
              value: all
          ports:
            - name: grpc
              containerPort: 8001
            - name: metrics
              containerPort: 8002
            - name: http
              containerPort: 8000
          # Whole CPUs with requests equal to limits are exclusive, under the kubelet's static
          # CPU manager policy.
          resources:
            requests:
              cpu: "2"
              memory: 1Gi
            limits:
              cpu: "2"
              memory: 1Gi
          startupProbe:
            grpc:
              port: 8001
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 60
          readinessProbe:
            grpc:
              port: 8001
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe:
            grpc:
              port: 8001
              service: liveness
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: pipelines
              mountPath: /pipelines
              readOnly: true
      volumes:
        # Empty until an overlay gives it a source; see docs/deployment.md.
        - name: pipelines
          emptyDir: {}
