"""`celeriac status`."""

from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option, echo

from celeriac.errors import StoreUnavailable
from celeriac_cli.commands import options, remote

if TYPE_CHECKING:
    from celeriac._client.calls import Calls

_WATCH_EVERY_S = 1
_COMPARED = ("MODEL", "JOBS/S", "ERRORS", "P50", "P99")


def status(
    watch: Annotated[bool, Option("--watch", help="Update every second, until Ctrl-C.")] = False,
    as_json: options.AsJson = False,
    url: remote.Url = None,
    api_key: remote.ApiKey = None,
) -> None:
    """Show queues, speeds and replicas, and name the bottleneck."""
    if watch:
        remote.talk(url, api_key, lambda calls: _watch(calls, as_json))
    elif as_json:
        remote.print_json(remote.talk(url, api_key, _read))
    else:
        echo(render(remote.talk(url, api_key, _read)))


async def _read(calls: "Calls") -> dict[str, Any]:
    return await remote.ask(calls, "GET", "/v1/status")


async def _watch(calls: "Calls", as_json: bool) -> None:
    import asyncio

    from rich.console import Console
    from rich.live import Live
    from rich.text import Text

    from celeriac._client.errors import GatewayUnreachable

    console = Console()
    is_redrawn = console.is_interactive and not as_json
    live = Live(console=console, auto_refresh=False)
    document, outage = await _read(calls), None
    try:
        if is_redrawn:
            live.start()
        while True:
            if is_redrawn:
                text = remote.printable(outage) if outage else render(document)
                live.update(Text(text), refresh=True)
            elif outage:
                remote.tell(outage)
            elif as_json:
                remote.print_json(document, indent=0)
            else:
                echo(render(document) + "\n")
            await asyncio.sleep(_WATCH_EVERY_S)
            try:
                document, outage = await _read(calls), None
            except (GatewayUnreachable, StoreUnavailable) as error:
                outage = f"{error} Still trying."
    finally:
        live.stop()


def render(document: dict[str, Any]) -> str:
    models = document["models"]
    load_errors = {
        f"{model['name']} on {replica['worker']}: {replica['error']}": None
        for model in models
        for replica in model["replicas"]
        if replica["error"]
    }
    gateways = [f"{one['name']} {_share(one['cpu']) or '-'}" for one in document["gateways"]]
    callers = [f"{one['caller']} {one['queued']:,}" for one in document.get("callers", ())]
    notes = [
        *load_errors,
        *(warning for model in models for warning in model.get("warnings", ())),
        *_canaries({model["name"]: model for model in models}),
        *([f"Most queued, by key: {', '.join(callers)}"] if callers else []),
        *([f"Gateway CPU: {', '.join(gateways)}"] if gateways else []),
        document["bottleneck"]["message"],
    ]
    lines = remote.table([_row(model) for model in models]) or ["No models are registered."]
    return "\n".join([*lines, "", *map(remote.printable, notes)])


def _canaries(models: dict[str, dict[str, Any]]) -> Iterator[str]:
    for name, model in models.items():
        canary = model.get("canary")
        if canary and canary["model"] != name and (other := models.get(canary["model"])):
            held = " once neither is paused" if model["paused"] or other["paused"] else ""
            yield f"Canary: {other['name']} gets {100 * canary['share']:g}% of {name}'s jobs{held}."
            sides = [{column: _row(it)[column] for column in _COMPARED} for it in (model, other)]
            yield from (f"  {line}" for line in remote.table(sides))


def _row(model: dict[str, Any]) -> dict[str, object]:
    replicas = model["replicas"]
    states = Counter(replica["state"] for replica in replicas)
    serving = ", ".join(f"{count} {state}" for state, count in states.items()) or "no worker"
    return {
        "MODEL": model["name"],
        "QUEUED": model["queued"],
        "RUNNING": model["running"],
        "OLDEST": remote.duration(model["oldest_s"]),
        "JOBS/S": _figure(model["rate"]),
        "ERRORS": _share(model.get("error_rate"), digits=1),
        "P50": remote.duration(model["p50_s"]),
        "P99": remote.duration(model["p99_s"]),
        "BATCH": _figure(model["batch_size"]),
        "BUSY": _share(model["replica_use"]),
        "REPLICAS": f"paused ({serving})" if model.get("paused") else serving,
        "DEVICES": ",".join(sorted({replica["device"] for replica in replicas})) or None,
    }


def _figure(value: float | None) -> str | None:
    return None if value is None else f"{value:.{0 if value >= 100 else 1}f}"


def _share(value: float | None, digits: int = 0) -> str | None:
    return None if value is None else f"{value:.{digits}%}"
