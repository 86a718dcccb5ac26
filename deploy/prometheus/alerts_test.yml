# For `promtool test rules`. In each case only the instance "bad" may fire, and not too early.
rule_files: [alerts.yml]

tests:
  - interval: 1m
    input_series:
      - series: up{job="lodserve", instance="bad"}
        values: 0x20
      - series: up{job="lodserve", instance="good"}
        values: 1x20
      - series: up{job="other", instance="good"}
        values: 0x20
    alert_rule_test:
      - {alertname: LodserveDown, eval_time: 1m, exp_alerts: []}
      - alertname: LodserveDown
        eval_time: 4m
        exp_alerts:
          - exp_labels: {instance: bad, job: lodserve, severity: critical}
            exp_annotations:
              summary: bad does not answer scrapes.

  - interval: 1m
    input_series:
      - series: lodserve_requests_total{instance="bad", target="detect", code="INTERNAL"}
        values: 0+2x20
      - series: lodserve_requests_total{instance="bad", target="detect", code="OK"}
        values: 0+100x20
      - series: lodserve_requests_total{instance="good", target="detect", code="INTERNAL"}
        values: 0+2x20
      - series: lodserve_requests_total{instance="good", target="detect", code="OK"}
        values: 0+1000x20
      - series: lodserve_requests_total{instance="good", target="detect", code="NOT_FOUND"}
        values: 0+500x20
    alert_rule_test:
      - {alertname: LodserveInternalErrors, eval_time: 4m, exp_alerts: []}
      - alertname: LodserveInternalErrors
        eval_time: 7m
        exp_alerts:
          - exp_labels: {instance: bad, target: detect, severity: critical}
            exp_annotations:
              summary: Calls to detect fail inside bad. Read its log.

  - interval: 1m
    input_series:
      - series: lodserve_requests_total{instance="bad", target="detect", code="RESOURCE_EXHAUSTED"}
        values: 0+10x20
      - series: lodserve_requests_total{instance="bad", target="detect", code="OK"}
        values: 0+100x20
      - series: lodserve_requests_total{instance="good", target="detect", code="RESOURCE_EXHAUSTED"}
        values: 0+10x20
      - series: lodserve_requests_total{instance="good", target="detect", code="OK"}
        values: 0+1000x20
      - series: lodserve_requests_total{instance="good", target="detect", code="NOT_FOUND"}
        values: 0+500x20
    alert_rule_test:
      - {alertname: LodserveSheddingCalls, eval_time: 4m, exp_alerts: []}
      - alertname: LodserveSheddingCalls
        eval_time: 7m
        exp_alerts:
          - exp_labels: {instance: bad, target: detect, severity: warning}
            exp_annotations:
              summary: Calls to detect on bad are refused or run out of time.

  - interval: 1m
    input_series:
      - series: lodserve_stage_duration_seconds_bucket{instance="bad", stage="queue", le="0.25"}
        values: 0+80x20
      - series: lodserve_stage_duration_seconds_bucket{instance="bad", stage="queue", le="0.5"}
        values: 0+100x20
      - series: lodserve_stage_duration_seconds_bucket{instance="bad", stage="queue", le="+Inf"}
        values: 0+100x20
      - series: lodserve_stage_duration_seconds_bucket{instance="good", stage="queue", le="0.25"}
        values: 0+99x20
      - series: lodserve_stage_duration_seconds_bucket{instance="good", stage="queue", le="0.5"}
        values: 0+100x20
      - series: lodserve_stage_duration_seconds_bucket{instance="good", stage="queue", le="+Inf"}
        values: 0+100x20
      - series: lodserve_stage_duration_seconds_bucket{instance="good", stage="compute", le="0.25"}
        values: 0+0x20
      - series: lodserve_stage_duration_seconds_bucket{instance="good", stage="compute", le="0.5"}
        values: 0+100x20
      - series: lodserve_stage_duration_seconds_bucket{instance="good", stage="compute", le="+Inf"}
        values: 0+100x20
    alert_rule_test:
      - {alertname: LodserveQueueing, eval_time: 9m, exp_alerts: []}
      - alertname: LodserveQueueing
        eval_time: 12m
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning}
            exp_annotations:
              summary: Calls wait for a worker on bad. Add cores or boxes.

  - interval: 1m
    input_series:
      - series: lodserve_cpu_throttled_periods_total{instance="bad"}
        values: 0+90x20
      - series: lodserve_cpu_periods_total{instance="bad"}
        values: 0+600x20
      - series: lodserve_cpu_throttled_periods_total{instance="good"}
        values: 0+30x20
      - series: lodserve_cpu_periods_total{instance="good"}
        values: 0+600x20
    alert_rule_test:
      - {alertname: LodserveCpuThrottled, eval_time: 9m, exp_alerts: []}
      - alertname: LodserveCpuThrottled
        eval_time: 12m
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning}
            exp_annotations:
              summary: A CPU quota stalls bad. Use a cpuset instead.

  - interval: 1m
    input_series:
      - series: lodserve_worker_clock_hertz{instance="bad", worker="lodserve-w0"}
        values: 1.5e9x20
      - series: lodserve_worker_max_clock_hertz{instance="bad", worker="lodserve-w0"}
        values: 2.4e9x20
      - series: lodserve_worker_busy_seconds_total{instance="bad", worker="lodserve-w0"}
        values: 0+50x20
      - series: lodserve_worker_clock_hertz{instance="idle", worker="lodserve-w0"}
        values: 0.6e9x20
      - series: lodserve_worker_max_clock_hertz{instance="idle", worker="lodserve-w0"}
        values: 2.4e9x20
      - series: lodserve_worker_busy_seconds_total{instance="idle", worker="lodserve-w0"}
        values: 0+5x20
      - series: lodserve_worker_clock_hertz{instance="fast", worker="lodserve-w0"}
        values: 2.4e9x20
      - series: lodserve_worker_max_clock_hertz{instance="fast", worker="lodserve-w0"}
        values: 2.4e9x20
      - series: lodserve_worker_busy_seconds_total{instance="fast", worker="lodserve-w0"}
        values: 0+50x20
    alert_rule_test:
      - {alertname: LodserveClockLow, eval_time: 9m, exp_alerts: []}
      - alertname: LodserveClockLow
        eval_time: 15m
        exp_alerts:
          - exp_labels: {instance: bad, worker: lodserve-w0, severity: warning}
            exp_annotations:
              summary: lodserve-w0 of bad is busy at a low clock. Check cooling, power and the governor.

  - interval: 1m
    input_series:
      - series: lodserve_temperature_celsius{instance="bad", zone="thermal_zone0"}
        values: 50x20
      - series: lodserve_temperature_celsius{instance="bad", zone="thermal_zone1"}
        values: 83x20
      - series: lodserve_temperature_celsius{instance="good", zone="thermal_zone0"}
        values: 78x20
    alert_rule_test:
      - {alertname: LodserveHot, eval_time: 4m, exp_alerts: []}
      - alertname: LodserveHot
        eval_time: 7m
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning}
            exp_annotations:
              summary: bad is hot enough to slow down. Check its cooling.

  - interval: 1m
    input_series:
      - series: lodserve_memory_used_bytes{instance="bad"}
        values: 93x20
      - series: lodserve_memory_limit_bytes{instance="bad"}
        values: 100x20
      - series: lodserve_memory_used_bytes{instance="good"}
        values: 88x20
      - series: lodserve_memory_limit_bytes{instance="good"}
        values: 100x20
    alert_rule_test:
      - {alertname: LodserveMemoryNearLimit, eval_time: 4m, exp_alerts: []}
      - alertname: LodserveMemoryNearLimit
        eval_time: 7m
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning}
            exp_annotations:
              summary: bad is near its memory limit. Raise it, or lower --max-queue.

  - interval: 1m
    input_series:
      - series: lodserve_pipeline_broken{instance="bad", target="detect"}
        values: 1x20
      - series: lodserve_pipeline_broken{instance="copying", target="detect"}
        values: 0x5 1x2 0x10
      - series: lodserve_pipeline_broken{instance="good", target="detect"}
        values: 0x20
    alert_rule_test:
      - {alertname: LodservePipelineBroken, eval_time: 4m, exp_alerts: []}
      - alertname: LodservePipelineBroken
        eval_time: 7m
        exp_alerts:
          - exp_labels: {instance: bad, target: detect, severity: warning}
            exp_annotations:
              summary: The pipeline detect does not load on bad. See lodserve status.

  - interval: 1m
    input_series:
      - series: lodserve_worker_stuck{instance="bad", worker="lodserve-w1"}
        values: 0x4 1x5
      - series: lodserve_worker_stuck{instance="good", worker="lodserve-w1"}
        values: 0x10
    alert_rule_test:
      - {alertname: LodserveWorkerStuck, eval_time: 4m, exp_alerts: []}
      - alertname: LodserveWorkerStuck
        eval_time: 6m
        exp_alerts:
          - exp_labels: {instance: bad, worker: lodserve-w1, severity: critical}
            exp_annotations:
              summary: lodserve-w1 of bad is stuck in one job. The log names the target.
