"""`celeriac usage`."""

from collections import Counter, defaultdict
from datetime import UTC, datetime, timedelta
from typing import Annotated, Any, Literal

from typer import Option, echo

from celeriac_cli.commands import options, remote

_DEFAULT_DAYS = 30
_SUMS = ("jobs", "input_tokens", "output_tokens", "run_s")
_MEMBERS = {"day": "day", "key": "caller", "model": "model"}

_Row = dict[str, Any]


def usage(
    by: Annotated[
        Literal["key", "model", "day"] | None,
        Option(help="Sum up by this alone."),
    ] = None,
    model: remote.OnlyModel = None,
    caller: remote.OnlyCaller = None,
    since: Annotated[
        datetime | None,
        Option(formats=["%Y-%m-%d"], help=f"The first day. [default: {_DEFAULT_DAYS} days' worth]"),
    ] = None,
    until: Annotated[
        datetime | None, Option(formats=["%Y-%m-%d"], help="The last day. [default: today, in UTC]")
    ] = None,
    as_json: options.AsJson = False,
    url: remote.Url = None,
    api_key: remote.ApiKey = None,
) -> None:
    """Show jobs, tokens and run time by API key, model and day."""
    last = (until or datetime.now(UTC)).date()
    first = since.date() if since else last - timedelta(min(_DEFAULT_DAYS, last.toordinal()) - 1)
    query = {"model": model or "", "caller": caller or "", "since": str(first), "until": str(last)}
    rows = remote.talk(url, api_key, lambda calls: remote.ask_pages(calls, "usage", None, **query))
    shown = summed(rows, _MEMBERS[by]) if by else rows
    if as_json:
        remote.print_json({"usage": shown})
    elif not rows:
        remote.tell(f"No such jobs ended from {first} to {last}.")
    else:
        top, total_s = summed(rows, "caller")[0], sum(row["run_s"] for row in rows)
        lines = [*remote.table([_cells(row) for row in shown]), "", f"From {first} to {last}, UTC."]
        if top["caller"] and top["run_s"] < total_s:
            lines[-1] += f" {top['caller']} used the most run time: {top['run_s'] / total_s:.0%}."
        echo("\n".join(map(remote.printable, lines)))


def summed(rows: list[_Row], member: str) -> list[_Row]:
    """One row for each value of the member. Days are in order, and others by their run time."""
    sums: dict[str | None, Counter[str]] = defaultdict(Counter)
    for row in rows:
        sums[row[member]].update({it: row[it] for it in _SUMS})
    totals: list[_Row] = [{member: value, **total} for value, total in sums.items()]
    return sorted(totals, key=lambda row: (row.get("day", ""), -row["run_s"], -row["jobs"]))


def _cells(row: _Row) -> dict[str, object]:
    return {
        **{name.upper(): row[member] for name, member in _MEMBERS.items() if member in row},
        "JOBS": f"{row['jobs']:,}",
        "TOKENS IN": f"{row['input_tokens']:,}",
        "TOKENS OUT": f"{row['output_tokens']:,}",
        "RUN TIME": remote.duration(row["run_s"]),
    }
