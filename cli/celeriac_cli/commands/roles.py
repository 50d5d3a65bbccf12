"""The commands that run Celeriac: everything at once, or one role each."""

import os
import signal
import socket
from typing import TYPE_CHECKING, Annotated, Any

from typer import Exit, Option

from celeriac_cli.commands import options
from celeriac_cli.serving.exposure import require_flower_login, require_keys

if TYPE_CHECKING:
    from celeriac._settings import Settings

SUPERVISED = "CELERIAC_SUPERVISED"
"""Set by `serve` for its children, which must not outlive it."""
# On a shared machine, bursts of work that no caller waits for would set the tail latency.
_BACKGROUND_NICENESS = 10


def serve(
    source: options.Source = None,
    dtype: options.Dtype = None,
    host: options.Host = None,
    port: options.Port = None,
    flower_port: options.FlowerPort = None,
    no_flower: Annotated[bool, Option("--no-flower", help="Don't start Flower.")] = False,
    state_dir: options.StateDir = None,
    redis_url: options.RedisUrl = None,
    database_url: options.DatabaseUrl = None,
    durability: options.Durability = None,
    memory_budget: options.MemoryBudget = None,
    gateways: Annotated[
        int | None, Option(help="Gateway processes on the one port. [default: 1]")
    ] = None,
    reload: options.Reload = False,
    allow_anonymous: options.AllowAnonymous = False,
) -> None:
    """Run everything on this machine: Redis, gateway, worker, keeper and Flower."""
    from celeriac_cli.serving.serve import Serve

    settings = _begin(
        "serve",
        source=source,
        dtype=dtype,
        host=host,
        http_port=port,
        flower_http_port=flower_port,
        flower=False if no_flower else None,
        state_dir=state_dir,
        redis_url=redis_url,
        database_url=database_url,
        durability=durability,
        memory_budget=memory_budget,
        gateways=gateways,
        reload=reload or None,
        allow_anonymous=allow_anonymous or None,
    )
    require_keys(settings)
    if settings.flower:
        require_flower_login(settings)
    Serve(settings).run()


def gateway(
    source: options.Source = None,
    host: options.Host = None,
    port: options.Port = None,
    state_dir: options.StateDir = None,
    redis_url: options.RedisUrl = None,
    durability: options.Durability = None,
    database_url: options.DatabaseUrl = None,
    allow_anonymous: options.AllowAnonymous = False,
    fd: Annotated[int | None, Option(hidden=True)] = None,
) -> None:
    """Run the HTTP gateway. With a SOURCE, it takes its jobs before any worker is up."""
    settings = _begin(
        "gateway",
        source=source,
        host=host,
        http_port=port,
        state_dir=state_dir,
        redis_url=redis_url,
        durability=durability,
        database_url=database_url,
        allow_anonymous=allow_anonymous or None,
    )
    require_keys(settings)
    from celeriac_api.server import run_gateway
    from celeriac_cli.serving.ports import listen

    run_gateway(
        settings,
        socket.socket(fileno=fd) if fd else listen(settings.host, settings.http_port, "--port"),
    )


def worker(
    source: options.Source = None,
    models: options.Models = None,
    dtype: options.Dtype = None,
    state_dir: options.StateDir = None,
    redis_url: options.RedisUrl = None,
    durability: options.Durability = None,
    memory_budget: options.MemoryBudget = None,
    reload: options.Reload = False,
) -> None:
    """Run a Celery worker and its replicas."""
    # Until the pool takes it over, a request to reload must not end the process.
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    settings = _begin(
        "worker",
        source=source,
        models=models,
        dtype=dtype,
        state_dir=state_dir,
        redis_url=redis_url,
        durability=durability,
        memory_budget=memory_budget,
        reload=reload or None,
    )
    from celeriac_workers.bridge.roles import run_worker

    # The pool reads the variables, as it must under `celery worker`.
    os.environ.update(settings.environment())
    raise Exit(run_worker(settings))


def keeper(
    state_dir: options.StateDir = None,
    redis_url: options.RedisUrl = None,
    durability: options.Durability = None,
    database_url: options.DatabaseUrl = None,
) -> None:
    """Run the keeper: history, webhooks, expiry and retention."""
    settings = _begin(
        "keeper",
        state_dir=state_dir,
        redis_url=redis_url,
        durability=durability,
        database_url=database_url,
    )
    from celeriac_workers.keeper.main import run_keeper

    os.nice(_BACKGROUND_NICENESS)
    run_keeper(settings)


def flower(
    host: options.Host = None,
    port: Annotated[int | None, Option("--port", "--flower-port", help="[default: 5555]")] = None,
    state_dir: options.StateDir = None,
    redis_url: options.RedisUrl = None,
    allow_anonymous: options.AllowAnonymous = False,
) -> None:
    """Run Flower."""
    settings = _begin(
        "flower",
        host=host,
        flower_http_port=port,
        state_dir=state_dir,
        redis_url=redis_url,
        allow_anonymous=allow_anonymous or None,
    )
    require_flower_login(settings)
    from celeriac_cli.serving.ports import listen
    from celeriac_workers.bridge.flower.server import run_flower

    listen(settings.host, settings.flower_http_port, "--flower-port").close()
    os.nice(_BACKGROUND_NICENESS)
    run_flower(settings)


def migrate(state_dir: options.StateDir = None, database_url: options.DatabaseUrl = None) -> None:
    """Bring the database's tables up to date."""
    settings = _begin("migrate", state_dir=state_dir, database_url=database_url)
    from celeriac._sql.database import Database

    Database(settings.database).migrate()


def _begin(role: str, **flags: Any) -> "Settings":
    from celeriac import _tracing as tracing
    from celeriac._logs import configure_logging
    from celeriac._processes import die_with_parent
    from celeriac._settings import load_settings

    if is_supervised := bool(os.environ.pop(SUPERVISED, None)):
        die_with_parent()
    settings = load_settings(**flags)
    configure_logging(role, settings.log_level, settings.log_format)
    tracing.start(role, is_child=is_supervised)
    return settings
