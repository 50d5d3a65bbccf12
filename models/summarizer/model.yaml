# Small enough to be ready within seconds on a laptop's CPU.
runtime: seq2seq
source: google-t5/t5-small
dtype: int16
options:
  prefix: "summarize: "
params:
  max_new_tokens: 96
  no_repeat_ngram_size: 3
