"""`celeriac bulk`: rows in, one job each, and result lines out."""

MAX_CONCURRENCY = 1000
CONCURRENCY = 128
# Each row under way has its whole file in the gateway's store.
FILE_CONCURRENCY = 32
