"""Celeriac's Python interface. Names that are not exported here are private."""

from importlib import import_module
from typing import TYPE_CHECKING

from celeriac.errors import (
    CeleriacError,
    ConfigError,
    DeadlineUnreachable,
    Forbidden,
    GatewayBusy,
    IdempotencyConflict,
    InvalidInput,
    InvalidRequest,
    JobFailed,
    JobWarning,
    QueueFull,
    QuotaExceeded,
    RetryLater,
    StoreUnavailable,
    TooLarge,
    Unauthorized,
    UnknownFile,
    UnknownJob,
    UnknownModel,
)
from celeriac.model import Model

# Imported on first use: a replica needs no HTTP client, and a script may need only an error.
_MODULE_OF = {
    "AsyncClient": "_client.asynchronous",
    "AsyncJob": "_client.asynchronous",
    "Client": "_client.blocking",
    "Job": "_client.blocking",
    "GatewayUnreachable": "_client.errors",
    "StreamRestarted": "_client.errors",
    "UnexpectedAnswer": "_client.errors",
    "WaitTimeout": "_client.errors",
    "RunningJob": "_running",
    "current_jobs": "_running",
}

if TYPE_CHECKING:
    from celeriac._client.asynchronous import AsyncClient, AsyncJob
    from celeriac._client.blocking import Client, Job
    from celeriac._client.errors import (
        GatewayUnreachable,
        StreamRestarted,
        UnexpectedAnswer,
        WaitTimeout,
    )
    from celeriac._running import RunningJob, current_jobs
else:

    def __getattr__(name):
        if name not in _MODULE_OF:
            raise AttributeError(f"module 'celeriac' has no attribute {name!r}")
        return getattr(import_module(f"celeriac.{_MODULE_OF[name]}"), name)

    def __dir__():
        return __all__


__all__ = [
    "AsyncClient",
    "AsyncJob",
    "CeleriacError",
    "Client",
    "ConfigError",
    "DeadlineUnreachable",
    "Forbidden",
    "GatewayBusy",
    "GatewayUnreachable",
    "IdempotencyConflict",
    "InvalidInput",
    "InvalidRequest",
    "Job",
    "JobFailed",
    "JobWarning",
    "Model",
    "QueueFull",
    "QuotaExceeded",
    "RetryLater",
    "RunningJob",
    "StoreUnavailable",
    "StreamRestarted",
    "TooLarge",
    "Unauthorized",
    "UnexpectedAnswer",
    "UnknownFile",
    "UnknownJob",
    "UnknownModel",
    "WaitTimeout",
    "current_jobs",
]
