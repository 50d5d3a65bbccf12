runtime: seq2seq
source: google-t5/t5-small
options:
  prefix: "summarize: "
  # A piece that doesn't fit would fail its run, and not be cut in silence.
  truncate: false
params:
  max_new_tokens: 64
  no_repeat_ngram_size: 3
