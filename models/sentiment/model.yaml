# Labels English text POSITIVE or NEGATIVE. Its 270 MB of weights are downloaded at its first job.
runtime: text-classification
source: distilbert/distilbert-base-uncased-finetuned-sst-2-english
dtype: int16
preload: false
