"""`celeriac keys`, which works on the database and needs no gateway."""

import json
import time
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Option, Typer, echo

from celeriac.errors import ConfigError, StoreUnavailable
from celeriac_cli.commands import options

if TYPE_CHECKING:
    from celeriac._sql.database import Database

app = Typer(help="Make, list and revoke API keys.", no_args_is_help=True, rich_markup_mode=None)


@app.command()
def create(
    name: str,
    max_queued: Annotated[
        int | None, Option(min=1, max=10**9, help="The most jobs that it may have waiting.")
    ] = None,
    weight: Annotated[
        int, Option(min=1, max=1000, help="Its share of a busy model, against other keys' weights.")
    ] = 1,
    max_priority: Annotated[
        Literal["high", "normal", "low"] | None,
        Option(help="The highest priority that it may use."),
    ] = None,
    admin: Annotated[bool, Option("--admin", help="Let it see and cancel every job.")] = False,
    state_dir: options.StateDir = None,
    database_url: options.DatabaseUrl = None,
) -> None:
    """Make a key and print it, this once. From the first key on, every caller needs one."""
    from celeriac._sql.api_keys import create_key

    database = _database(state_dir, database_url)
    echo(create_key(database, name, admin, max_queued, weight, max_priority))
    _let_gateways_notice()


@app.command("list")
def list_keys(
    state_dir: options.StateDir = None,
    database_url: options.DatabaseUrl = None,
    as_json: options.AsJson = False,
) -> None:
    """List the keys, without their secrets."""
    from celeriac._sql.api_keys import all_keys

    keys = all_keys(_database(state_dir, database_url))
    if as_json:
        rows = [
            {
                "name": key.name,
                "admin": key.admin,
                "max_queued": key.max_queued,
                "weight": key.weight,
                "max_priority": key.max_priority,
                "created_at": _moment(key.created_at),
                "revoked_at": key.revoked_at and _moment(key.revoked_at),
            }
            for key in keys
        ]
        echo(json.dumps({"keys": rows}, indent=2))
        return
    for key in keys:
        facts = [
            f"created {_moment(key.created_at)}",
            "admin" if key.admin else "",
            f"at most {key.max_queued} queued" if key.max_queued else "",
            f"weight {key.weight}" if key.weight != 1 else "",
            f"priority up to {key.max_priority}" if key.max_priority else "",
            f"revoked {_moment(key.revoked_at)}" if key.revoked_at else "",
        ]
        echo(f"{key.name}: {', '.join(filter(None, facts))}")


@app.command()
def revoke(
    name: str,
    state_dir: options.StateDir = None,
    database_url: options.DatabaseUrl = None,
    redis_url: options.RedisUrl = None,
) -> None:
    """Stop a key from working. Its jobs go on."""
    import msgspec

    from celeriac._queue.blocking_connection import BlockingConnection
    from celeriac._settings import load_settings
    from celeriac._sql.api_keys import all_keys, revoke_key

    settings = load_settings(state_dir=state_dir, redis_url=redis_url)
    revoke_key(database := _database(state_dir, database_url), name)
    try:
        redis = BlockingConnection(settings.redis)
        redis.run(redis.script("copy_api_keys", msgspec.json.encode(all_keys(database))))
    except (ConfigError, StoreUnavailable) as error:
        if not database.is_sqlite:
            echo(
                f"The key is revoked, but Redis was not told. {error} If no gateway can reach "
                "the database, they accept the key until one can.",
                err=True,
            )
    _let_gateways_notice()


def _database(state_dir: Path | None, database_url: str | None) -> "Database":
    from celeriac._settings import load_settings
    from celeriac._sql.database import Database

    database = Database(load_settings(state_dir=state_dir, database_url=database_url).database)
    database.migrate()
    return database


def _let_gateways_notice() -> None:
    """So that a script's next line finds the change in force."""
    from celeriac._sql.api_keys import REFRESH_EVERY_S

    time.sleep(2 * REFRESH_EVERY_S)


def _moment(unix_s: float) -> str:
    return datetime.fromtimestamp(unix_s, UTC).isoformat(timespec="seconds")
