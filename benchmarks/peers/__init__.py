"""Celeriac against other model servers, alternated in one run.

`lineup` says who runs what, `running` starts them, `trials` loads them, and `targets`, `table`
and `plots` read the saved results. `servers/` holds the code that each peer runs.
"""
