# Prometheus rules for any operator built on operator-runtime. They take each operator to be one `job`.
# `--prometheus-rule` adds the operator's `job` to each query. Without that option, give each operator
# a copy of OperatorDown with its `job`.
groups:
  - name: operator-runtime
    rules:
      - alert: OperatorDown
        expr: absent(operator_shards)
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "No pod of {{ $labels.job }} is running, or Prometheus cannot scrape any."
      - alert: OperatorWatchDown
        expr: operator_watch_up == 0
        for: 3m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.job }} cannot watch {{ $labels.watch }}; /readyz has the cause."
      - alert: OperatorShardsUnheld
        expr: sum by (job) (operator_shards_held) < max by (job) (operator_shards)
        for: 3m
        labels:
          severity: critical
        annotations:
          summary: "Some objects of {{ $labels.job }} are handled by no replica; run `doctor`."
      - alert: OperatorLosingLeases
        expr: increase(operator_leases_lost_total[1h]) > 2 * operator_shards
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} keeps losing its Lease; look at its CPU limit and at the API server."
      - alert: OperatorLoginFailing
        expr: rate(operator_logins_total{outcome="error"}[5m]) > 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.job }} cannot renew its credentials; its log has the cause."
      - alert: OperatorQueueSlow
        expr: operator_queue_oldest_wait_seconds > 300
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.resource }} wait over five minutes for a worker of {{ $labels.job }}; look for handlers that hang, or raise --concurrency."
      - alert: OperatorHandlerHanging
        expr: operator_running_oldest_seconds > 1800
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: "A handler for {{ $labels.resource }} has run for half an hour in {{ $labels.job }}; its log names it."
      - alert: OperatorObjectsFailing
        expr: operator_failing_objects > 0
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: "{{ $value }} {{ $labels.resource }} keep failing in {{ $labels.job }}; run `inspect`."
      - alert: OperatorObjectsNeedAPerson
        expr: operator_parked_objects + operator_held_objects > 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "{{ $value }} {{ $labels.resource }} are parked or held in {{ $labels.job }}; run `inspect`."
      - alert: OperatorDeletionStuck
        expr: operator_stuck_deletion_oldest_seconds > 1800
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "One of {{ $labels.resource }} has waited over half an hour for the finalizer of {{ $labels.job }}; run `inspect`."
      - alert: OperatorTickOverdue
        expr: operator_tick_overdue_seconds > 1800
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "A timer's tick for one of {{ $labels.resource }} is over half an hour late in {{ $labels.job }}; run `inspect`."
      - alert: OperatorRolloutHalted
        expr: sum by (job) (operator_rollout_halted) > 0
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "A workload of {{ $labels.job }} is not ready after its restart, so the rollout has halted; run `rollout`."
      - alert: OperatorRequestsRefused
        expr: sum by (job, class) (rate(operator_api_requests_total{class=~"unauthenticated|forbidden|throttled"}[10m])) > 0
        for: 20m
        labels:
          severity: warning
        annotations:
          summary: "Requests of {{ $labels.job }} come back {{ $labels.class }}; run `doctor`."
      - alert: OperatorDroppingEvents
        expr: rate(operator_events_dropped_total[10m]) > 0
        for: 30m
        labels:
          severity: info
        annotations:
          summary: "{{ $labels.job }} drops Events; its log has the cause."
