"""The few keys that are used outside scripts. `lua/lib/keys.lua` explains them all."""

FORMAT = "celeriac:format"
MODELS = "celeriac:models"
SIGNATURES = "celeriac:signatures"
API_KEYS = "celeriac:api_keys"
FLEET_CHANGED = "celeriac:fleet_changed"
BELL_PREFIX = "celeriac:bell:"


def result(job_id: str) -> str:
    return f"celery-task-meta-{job_id}"


def message(job_id: str) -> str:
    return f"celeriac:message:{job_id}"


def wake(listener: str) -> str:
    return f"celeriac:wake:{listener}"
