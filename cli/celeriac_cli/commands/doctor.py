"""`celeriac doctor`."""

import json
from collections.abc import Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING

from typer import Exit, echo

from celeriac.errors import ConfigError
from celeriac_cli.commands import options
from celeriac_cli.commands.remote import printable

if TYPE_CHECKING:
    from celeriac._settings import Settings
    from celeriac_workers.doctor.diagnosis import Finding


def doctor(
    state_dir: options.StateDir = None,
    redis_url: options.RedisUrl = None,
    database_url: options.DatabaseUrl = None,
    durability: options.Durability = None,
    as_json: options.AsJson = False,
) -> None:
    """Check this machine's GPUs, torch and kernels, and Redis, the database and the file store."""
    from celeriac._settings import load_settings

    settings = load_settings(
        state_dir=state_dir, redis_url=redis_url, database_url=database_url, durability=durability
    )
    findings = []
    for finding in _examine(settings):
        findings.append(finding)
        if not as_json:
            verdict = "PROBLEM" if finding.is_problem else "ok"
            echo(printable(f"{verdict:<8} {finding.subject:<12} {finding.text}"))
    if as_json:
        echo(json.dumps({"findings": list(map(asdict, findings))}, indent=2))
    raise Exit(1 if any(finding.is_problem for finding in findings) else 0)


def _examine(settings: "Settings") -> Iterator["Finding"]:
    from celeriac_cli.serving.state import private_redis_server
    from celeriac_workers.doctor import host, stores
    from celeriac_workers.doctor.diagnosis import Finding

    yield from host.examine_host(uses_torch=True, is_thorough=True)
    if settings.redis_url:
        yield from stores.examine_redis(settings)
    else:
        try:
            server = private_redis_server(settings.durability)
        except ConfigError as error:
            yield Finding("Redis", str(error), is_problem=True)
        else:
            yield Finding("Redis", f"None is set, so `serve` starts its own, with {server}.")
    yield stores.examine_database(settings)
    yield stores.examine_files(settings)
