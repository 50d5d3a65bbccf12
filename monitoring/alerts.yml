# docs/operations.md says what to do about each alert.
# Every gateway reports the whole system, so each expression takes the max over instances first.
groups:
  - name: celeriac
    rules:
      - alert: CeleriacDown
        expr: absent(celeriac_redis_memory_ratio)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No gateway answers with metrics.

      - alert: CeleriacModelUnserved
        # A paused model's waiting jobs are not in its backlog.
        expr: >-
          max by (model) (celeriac_backlog_jobs) > 0
          unless max by (model) (celeriac_replicas{state="ready"}) > 0
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.model }} has {{ $value }} jobs and no ready replica."

      - alert: CeleriacLoadFailed
        # While a replica tries again, its state is "loading".
        expr: max by (model) (max_over_time(celeriac_replicas{state="failed"}[3m])) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} replicas can't load {{ $labels.model }}."

      - alert: CeleriacQueueSlow
        # A backlog of low priority alone is meant to wait, and so is a paused model's.
        expr: >-
          max by (model) (celeriac_oldest_queued_seconds) > 300
          and max by (model) (celeriac_queued_jobs{priority!="low"}) > 0
          unless max by (model) (celeriac_paused) == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "A job of {{ $labels.model }} has waited {{ $value | humanizeDuration }}."

      - alert: CeleriacRefusingJobs
        # A caller that is over its own quota is no fault of the system.
        expr: >-
          sum by (model) (max by (model, result) (rate(celeriac_admissions_total{result!~"accepted|quota"}[5m])))
          / sum by (model) (max by (model, result) (rate(celeriac_admissions_total[5m])))
          > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} refuses {{ $value | humanizePercentage }} of its jobs."

      - alert: CeleriacJobsFailing
        expr: >-
          sum by (model) (max by (model, status) (rate(celeriac_jobs_total{status=~"failed|expired"}[5m])))
          / sum by (model) (max by (model, status) (rate(celeriac_jobs_total[5m])))
          > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of {{ $labels.model }}'s jobs fail or expire."

      - alert: CeleriacReplicasRestarting
        expr: max by (model) (increase(celeriac_replica_restarts_total[15m])) > 5
        labels: {severity: warning}
        annotations:
          summary: "Replicas of {{ $labels.model }} keep being replaced."

      - alert: CeleriacRedisFilling
        # Low priority is refused from 0.45, and the rest from 0.6.
        expr: max(celeriac_redis_memory_ratio) > 0.4
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Redis uses {{ $value | humanizePercentage }} of its memory."

      - alert: CeleriacArchiveBehind
        # Far behind, or never once shrinking, as when a quiet system has no keeper.
        expr: >-
          max(min_over_time(celeriac_unarchived_jobs[5m])) > 10000
          or (max(min_over_time(celeriac_unarchived_jobs[5m])) > 0
          and max(resets(celeriac_unarchived_jobs[5m])) == 0)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} outcomes have not reached the database."

      - alert: CeleriacWebhooksBehind
        expr: max(celeriac_pending_webhooks) > 1000
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} webhooks wait to be delivered."

      - alert: CeleriacGatewaySaturated
        expr: max by (gateway) (celeriac_gateway_cpu_ratio) > 0.85
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Gateway {{ $labels.gateway }} uses {{ $value | humanizePercentage }} of a core."
