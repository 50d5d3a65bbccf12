"""Refuses to let the gateway or Flower listen beyond loopback with nothing in front of them."""

import os
from contextlib import suppress
from typing import TYPE_CHECKING

from celeriac.errors import ConfigError, StoreUnavailable

if TYPE_CHECKING:
    from celeriac._settings import Settings

_OR_ALLOW = "or let everyone in with --allow-anonymous (CELERIAC_ALLOW_ANONYMOUS=true)."


def require_keys(settings: "Settings") -> None:
    if not settings.needs_login:
        return
    from celeriac._sql.api_keys import all_keys
    from celeriac._sql.database import Database

    database = Database(settings.database)
    # A gateway that can't read the keys starts, but lets nobody in without one.
    with suppress(StoreUnavailable):
        database.create_if_missing()
        if not all_keys(database):
            raise ConfigError(
                f"The gateway won't listen on {settings.host} while there is no API key. "
                f"Make one with `celeriac keys create NAME`, {_OR_ALLOW}"
            )
    database.engine.dispose()


def flower_has_login() -> bool:
    return bool(os.environ.get("FLOWER_BASIC_AUTH") or os.environ.get("FLOWER_AUTH"))


def require_flower_login(settings: "Settings") -> None:
    if settings.needs_login and not flower_has_login():
        raise ConfigError(
            f"Flower won't listen on {settings.host} without a login. "
            f"Set FLOWER_BASIC_AUTH=user:password, {_OR_ALLOW}"
        )
