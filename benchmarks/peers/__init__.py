"""Celeriac against other model servers and inference engines, alternated in one run.

`lineup` says who runs what, `starting` starts them, `trials` loads them, and `targets`, `table`
and `plots` read the saved results. `servers/` and `engines/` hold the code that each peer runs.
"""
