"""Log set-up, and a reporter for outages that would otherwise flood the log."""

import json
import logging
from datetime import UTC, datetime

# Below warnings these log each request, with its URL, or draw progress bars.
_CHATTY = (
    *("aiobotocore", "asyncio", "botocore", "filelock", "fsspec", "httpcore", "httpx"),
    *("httpcore2", "httpx2", "matplotlib", "PIL", "s3fs", "sentence_transformers", "urllib3"),
)


class _JsonLines(logging.Formatter):
    def __init__(self, role: str) -> None:
        super().__init__()
        self._role = role

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "role": self._role,
            "pid": record.process,
            "message": record.getMessage(),
            "job": getattr(record, "job", None),
            "traceback": self.formatException(record.exc_info) if record.exc_info else None,
        }
        return json.dumps({name: value for name, value in line.items() if value is not None})


def configure_logging(role: str, level: str, log_format: str) -> None:
    """A line about a job gives its id as `extra={"job": id}`."""
    text = logging.Formatter(f"%(asctime)s %(levelname)-7s {role}: %(message)s", "%H:%M:%S")
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonLines(role) if log_format == "json" else text)
    logging.basicConfig(handlers=[handler], force=True)
    logging.captureWarnings(True)
    for package in ("celeriac", "celeriac_api", "celeriac_cli", "celeriac_workers"):
        logging.getLogger(package).setLevel(level.upper())


def show_models_logs(level: str) -> None:
    """For a replica, where a model's own code may log under any name."""
    logging.getLogger().setLevel(level.upper())
    for library in _CHATTY:
        logging.getLogger(library).setLevel(max(logging.WARNING, logging.getLogger().level))


class Outage:
    """Logs once when something stops working, and once when it works again."""

    def __init__(self, log: logging.Logger, subject: str) -> None:
        self._log = log
        self._subject = subject
        self.is_on = False

    def begin(self, error: BaseException) -> None:
        if not self.is_on:
            root = error.__cause__ or error
            cause = str(root).partition("\n")[0] or type(root).__name__
            self._log.warning(
                "%s is unavailable, and will be tried again: %s", self._subject, cause
            )
        self.is_on = True

    def end(self) -> None:
        if self.is_on:
            self._log.info("%s is back.", self._subject)
        self.is_on = False
