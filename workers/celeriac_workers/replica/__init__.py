"""A replica: the process that holds models, and claims, runs and settles their jobs."""
