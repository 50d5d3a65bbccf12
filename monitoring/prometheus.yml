# Every gateway reports the whole system, so one target is enough, also behind a load balancer.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: celeriac
    authorization:
      # celeriac keys create monitoring --max-queued 1 > metrics.key
      credentials_file: metrics.key
    static_configs:
      - targets: ["127.0.0.1:8000"]
