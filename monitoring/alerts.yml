# The thresholds are starting points.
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
          description: >-
            See the target's error in Prometheus. 401 means that its key is wrong or revoked, and
            503 that Redis is down. With no answer at all, read the gateway's log; in Kubernetes no
            gateway is ready while Redis is down. Once Redis is back, the roles resume by
            themselves.

      - alert: CeleriacModelUnserved
        # A paused model's waiting jobs are not in its backlog.
        expr: >-
          max by (model) (celeriac_backlog_jobs) > 0
          unless max by (model) (celeriac_replicas{state="ready"}) > 0
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.model }} has {{ $value }} jobs and no ready replica."
          description: >-
            The jobs are safe until their deadlines. Check that a worker has the model in --models,
            that its pod isn't waiting for a GPU, and that KEDA can read /metrics (kubectl -n
            celeriac describe scaledobject). If loading takes this long, check the model cache.

      - alert: CeleriacLoadFailed
        # While a replica tries again, its state is "loading".
        expr: max by (model) (max_over_time(celeriac_replicas{state="failed"}[3m])) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} replicas can't load {{ $labels.model }}."
          description: >-
            The worker's log has the cause. It is usually a missing HF_TOKEN, a full cache, a
            missing package or too little memory. The replica keeps trying. After the fix, replay
            the jobs that failed with `celeriac jobs retry`.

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
          description: >-
            Add workers, or drop an unwanted backlog with `celeriac jobs cancel --model NAME`. The
            oldest job may have low priority and wait behind steady traffic; the dashboard shows the
            queue by priority.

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
          description: >-
            The dashboard's Admissions panel names the limit. For max_jobs or max_bytes, add
            workers, or raise the model's queue limits if the load comes in bursts. For deadline or
            running_deadlines, add workers or lengthen the deadline. For redis_memory, see
            CeleriacRedisFilling.

      - alert: CeleriacJobsFailing
        expr: >-
          sum by (model) (max by (model, status) (rate(celeriac_jobs_total{status=~"failed|expired"}[5m])))
          / sum by (model) (max by (model, status) (rate(celeriac_jobs_total[5m])))
          > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of {{ $labels.model }}'s jobs fail or expire."
          description: >-
            `celeriac jobs list --model NAME --status failed` shows the error codes. invalid_input
            is the caller's mistake. For model_error, search the worker's log for the job's id to
            find the traceback. Jobs that expire need more workers or a longer deadline.

      - alert: CeleriacReplicasRestarting
        expr: max by (model) (increase(celeriac_replica_restarts_total[15m])) > 5
        labels: {severity: warning}
        annotations:
          summary: "Replicas of {{ $labels.model }} keep being replaced."
          description: >-
            The worker's log gives each cause. Signal 9 usually means too little memory, so raise
            the limit or lower batch.max_size. For timeouts, raise timeout_s. If one input is to
            blame, its job ends as model_timeout or model_crashed.

      - alert: CeleriacRedisFilling
        # Low priority is refused from 0.45, and the rest from 0.6.
        expr: max(celeriac_redis_memory_ratio) > 0.4
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Redis uses {{ $value | humanizePercentage }} of its memory."
          description: >-
            Refusals start at 45%. If celeriac_unarchived_jobs is high, see CeleriacArchiveBehind.
            Otherwise work off or cancel the backlog, or raise maxmemory and the container's limit.
            For models that keep no history, lower CELERIAC_RESULT_TTL_S. Never turn on eviction,
            which deletes accepted jobs.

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
          description: >-
            Check that the keeper runs, read its log, and check PostgreSQL's disk. Nothing is lost
            and the keeper catches up by itself, but meanwhile Redis fills until new jobs are
            refused.

      - alert: CeleriacWebhooksBehind
        expr: max(celeriac_pending_webhooks) > 1000
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} webhooks wait to be delivered."
          description: >-
            Usually a receiver is down or slow. Each delivery is retried for about 17 hours, and the
            keeper logs those that it gives up. If none is ever delivered, check that the keeper has
            CELERIAC_WEBHOOK_SECRET.

      - alert: CeleriacGatewaySaturated
        expr: max by (gateway) (celeriac_gateway_cpu_ratio) > 0.85
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Gateway {{ $labels.gateway }} uses {{ $value | humanizePercentage }} of a core."
          description: >-
            Add gateways. If only one is busy, the load balancer is spreading connections and not
            requests. Callers that poll should pass wait_s instead.
