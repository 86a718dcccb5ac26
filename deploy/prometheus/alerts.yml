groups:
  - name: lodserve
    rules:
      - alert: LodserveDown
        expr: up{job="lodserve"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer scrapes."

      - alert: LodserveInternalErrors
        expr: |
          sum by (instance, target) (rate(lodserve_requests_total{code="INTERNAL"}[5m]))
            / sum by (instance, target) (rate(lodserve_requests_total[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Calls to {{ $labels.target }} fail inside {{ $labels.instance }}. Read its log."

      - alert: LodserveSheddingCalls
        expr: |
          sum by (instance, target) (rate(lodserve_requests_total{code=~"RESOURCE_EXHAUSTED|DEADLINE_EXCEEDED"}[5m]))
            / sum by (instance, target) (rate(lodserve_requests_total[5m])) > 0.05
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Calls to {{ $labels.target }} on {{ $labels.instance }} are refused or run out of time."

      - alert: LodserveQueueing
        expr: |
          histogram_quantile(0.95,
            sum by (instance, le) (rate(lodserve_stage_duration_seconds_bucket{stage="queue"}[5m]))
          ) > 0.25
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Calls wait for a worker on {{ $labels.instance }}. Add cores or boxes."

      - alert: LodserveCpuThrottled
        expr: |
          rate(lodserve_cpu_throttled_periods_total[5m]) / rate(lodserve_cpu_periods_total[5m]) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "A CPU quota stalls {{ $labels.instance }}. Use a cpuset instead."

      - alert: LodserveClockLow
        expr: |
          avg_over_time(lodserve_worker_clock_hertz[5m]) / lodserve_worker_max_clock_hertz < 0.7
            and rate(lodserve_worker_busy_seconds_total[5m]) > 0.5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.worker }} of {{ $labels.instance }} is busy at a low clock. Check cooling, power and the governor."

      - alert: LodserveHot
        expr: max by (instance) (lodserve_temperature_celsius) > 80
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is hot enough to slow down. Check its cooling."

      - alert: LodserveMemoryNearLimit
        expr: lodserve_memory_used_bytes / lodserve_memory_limit_bytes > 0.9
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is near its memory limit. Raise it, or lower --max-queue."

      - alert: LodservePipelineBroken
        expr: lodserve_pipeline_broken == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The pipeline {{ $labels.target }} does not load on {{ $labels.instance }}. See lodserve status."

      - alert: LodserveWorkerStuck
        expr: lodserve_worker_stuck == 1
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.worker }} of {{ $labels.instance }} is stuck in one job. The log names the target."
