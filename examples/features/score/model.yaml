runtime: pipeline
source: pipeline.py:score
examples:
  - {customer: 7}
options:
  store: http://127.0.0.1:8100
