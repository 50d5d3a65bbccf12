"""The HTTP status of each error code, for the gateway's answers and the lines of a batch."""

STATUS_OF = {
    "unauthorized": 401,
    "forbidden": 403,
    "unknown_model": 404,
    "unknown_job": 404,
    "request_timeout": 408,
    "canceled": 409,
    "too_large": 413,
    "invalid_request": 422,
    "invalid_input": 422,
    "idempotency_conflict": 422,
    "queue_full": 429,
    "deadline_unreachable": 429,
    "quota_exceeded": 429,
    "gateway_busy": 429,
    "store_unavailable": 503,
    "expired": 504,
}
"""On Celeriac's own routes. Any other code is the model's fault, and a 500."""

COMPATIBLE_STATUS_OF = STATUS_OF | {"invalid_request": 400, "invalid_input": 400, "not_ready": 503}
"""What the routes of all other protocols share."""
