runtime: pipeline
source: pipeline.py:triage
examples:
  - [1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1]
