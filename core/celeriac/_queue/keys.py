"""The few keys that are used outside scripts. `lua/lib/keys.lua` explains them all."""

SPECS = "celeriac:specs"
SIGNATURES = "celeriac:signatures"
OUTCOMES = "celeriac:outcomes"
CALLERS = "celeriac:callers"
API_KEYS = "celeriac:api_keys"
CLUSTER_CHANGED = "celeriac:cluster_changed"
BARRIER = "celeriac:barrier"

# Each of these is followed by a model's, a listener's or a job's name.
WAKEUP = "celeriac:wakeup:"
LISTENER = "celeriac:wake:"
JOB = "celeriac:job:"
PAYLOAD = "celeriac:message:"
EVENTS = "celeriac:events:"
RESULT = "celery-task-meta-"
