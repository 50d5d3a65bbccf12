# One-sentence news summaries. Its 2.3 GB of weights are downloaded at its first job.
runtime: seq2seq
source: google/pegasus-xsum
preload: false
