"""`celeriac pause` and `celeriac resume`."""

from typing import Annotated

from typer import Argument, echo

from celeriac_cli.commands import options, remote

_Model = Annotated[str, Argument(metavar="MODEL")]


def pause(
    model: _Model,
    as_json: options.AsJson = False,
    url: remote.Url = None,
    api_key: remote.ApiKey = None,
) -> None:
    """Start no more of a model's jobs. New ones wait, and running ones finish."""
    _change(model, "pause", as_json, url, api_key)


def resume(
    model: _Model,
    as_json: options.AsJson = False,
    url: remote.Url = None,
    api_key: remote.ApiKey = None,
) -> None:
    """Run a paused model's jobs again."""
    _change(model, "resume", as_json, url, api_key)


def _change(model: str, action: str, as_json: bool, url: str | None, api_key: str | None) -> None:
    status = remote.talk(
        url, api_key, lambda calls: remote.ask_model(calls, "POST", model, f"/{action}")
    )
    if as_json:
        remote.print_json(status)
    else:
        counts = f"{status['queued']:,} queued and {status['running']:,} running"
        echo(remote.printable(f"{model} is {action}d, with {counts}."))
