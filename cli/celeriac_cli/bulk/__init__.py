"""`celeriac bulk`: rows in, one job each, and result lines out."""

MAX_CONCURRENCY = 1000
