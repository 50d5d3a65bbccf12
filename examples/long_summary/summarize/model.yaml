runtime: pipeline
source: pipeline.py:summarize
examples:
  - The council voted on Monday to repair the old bridge. Work starts in May and takes two years.
options:
  tokenizer: google-t5/t5-small
  # The summarizer reads 512 tokens, its prefix and its end token included.
  piece_tokens: 480
