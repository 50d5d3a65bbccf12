# Turns a text into 384 floats of unit length. Its 90 MB of weights are downloaded at its first job.
runtime: embedding
source: sentence-transformers/all-MiniLM-L6-v2
dtype: int16
preload: false
