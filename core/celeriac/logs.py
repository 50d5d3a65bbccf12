"""Log set-up, and a reporter for outages that would otherwise flood the log."""

import logging


def configure_logging(role: str, level: str) -> None:
    logging.basicConfig(
        format=f"%(asctime)s %(levelname)-7s {role}: %(message)s", datefmt="%H:%M:%S", force=True
    )
    for package in ("celeriac", "celeriac_api", "celeriac_cli", "celeriac_workers"):
        logging.getLogger(package).setLevel(level.upper())


class Outage:
    """Logs once when something stops working, and once when it works again."""

    def __init__(self, log: logging.Logger, subject: str) -> None:
        self._log = log
        self._subject = subject
        self.is_on = False

    def begin(self, error: BaseException) -> None:
        if not self.is_on:
            cause = str(error.__cause__ or error).partition("\n")[0]
            self._log.warning(
                "%s is unavailable, and will be tried again: %s", self._subject, cause
            )
        self.is_on = True

    def end(self) -> None:
        if self.is_on:
            self._log.info("%s is back.", self._subject)
        self.is_on = False
