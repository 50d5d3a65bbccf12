runtime: pipeline
source: pipeline.py:score
examples:
  - {customer: 7}
params:
  models: [churn, fraud, upsell]
options:
  store: http://127.0.0.1:8100
