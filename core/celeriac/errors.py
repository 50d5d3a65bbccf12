"""Errors with a stable code. Only the gateway turns them into HTTP."""

from typing import Any


class CeleriacError(Exception):
    """An error whose message is written for the user."""

    code = "error"

    def __reduce__(self) -> tuple[Any, ...]:
        # The default calls the class with `args`, which its subclasses' signatures don't take.
        return Exception.__new__, (type(self), *self.args), vars(self)


class ConfigError(CeleriacError):
    """A setting, a manifest or the environment needs mending."""

    code = "invalid_config"


class InvalidInput(CeleriacError):
    """Raised by a model for an input or a param that it can't use."""

    code = "invalid_input"


class InvalidRequest(CeleriacError):
    code = "invalid_request"


class Unauthorized(CeleriacError):
    code = "unauthorized"


class Forbidden(CeleriacError):
    code = "forbidden"


class TooLarge(CeleriacError):
    code = "too_large"


class IdempotencyConflict(CeleriacError):
    code = "idempotency_conflict"

    def __init__(self) -> None:
        super().__init__("This Idempotency-Key was already used for a different request.")


class UnknownModel(CeleriacError):
    code = "unknown_model"

    def __init__(self, model: str) -> None:
        super().__init__(f"No model is named {model!r}.")


class UnknownJob(CeleriacError):
    code = "unknown_job"

    def __init__(self, job_id: str) -> None:
        super().__init__(f"No job has the id {job_id!r}.")


class UnknownFile(CeleriacError):
    code = "unknown_file"


class RetryLater(CeleriacError):
    """The same request may succeed after `retry_after_s`."""

    def __init__(self, message: str, retry_after_s: float) -> None:
        super().__init__(message)
        self.retry_after_s = retry_after_s


class StoreUnavailable(RetryLater):
    code = "store_unavailable"

    def __init__(self, store: str = "Redis", problem: str = "can't be reached") -> None:
        super().__init__(f"{store} {problem}.", retry_after_s=1)


class Refused(RetryLater):
    """Admission turned a job away because of `limit`."""

    def __init__(self, message: str, retry_after_s: float, limit: str, eta_s: float | None) -> None:
        super().__init__(message, retry_after_s)
        self.limit = limit
        self.eta_s = eta_s


class QueueFull(Refused):
    code = "queue_full"


class DeadlineUnreachable(Refused):
    code = "deadline_unreachable"


class QuotaExceeded(Refused):
    code = "quota_exceeded"


class GatewayBusy(Refused):
    code = "gateway_busy"

    def __init__(self) -> None:
        message = "The gateway has no room for this body now (CELERIAC_BODY_BUDGET). Retry in 1 s."
        super().__init__(message, retry_after_s=1, limit="body_budget", eta_s=None)


class JobFailed(CeleriacError):
    """A job ended without an output. `code` is that of its `error`."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message

    def __str__(self) -> str:
        return self.message


class JobWarning(UserWarning):
    """A job succeeded with one of its `warnings`, as when its input was cut."""
