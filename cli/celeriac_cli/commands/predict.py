"""`celeriac predict`."""

import sys
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, BadParameter, Option

from celeriac.errors import CeleriacError
from celeriac_cli.commands import remote

if TYPE_CHECKING:
    from celeriac._client.calls import Calls
    from celeriac._jobs import Job

_RETRY_S = 60


def predict(
    model: Annotated[str, Argument(metavar="MODEL", help="The model's name.")],
    input: Annotated[
        str | None,
        Argument(metavar="INPUT", help="JSON, or else plain text. - reads standard input."),
    ] = None,
    file: Annotated[
        Path | None, Option(exists=True, dir_okay=False, help="Send this file as the input.")
    ] = None,
    params: remote.Params = "{}",
    priority: Annotated[
        Literal["high", "normal", "low"] | None,
        Option(help="Higher goes first. By default normal, or the key's limit if that is lower."),
    ] = None,
    deadline_s: Annotated[
        float | None, Option(help="Refuse or expire the job if it can't end in this time.")
    ] = None,
    timeout_s: Annotated[
        float | None, Option(min=0, help="Stop waiting after this time. The job goes on.")
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print the whole job.")] = False,
    stream: Annotated[bool, Option("--stream", help="Print the text as it is generated.")] = False,
    url: remote.Url = None,
    api_key: remote.ApiKey = None,
) -> None:
    """Run one job, and print its output as JSON. Ctrl-C cancels it."""
    import asyncio

    from celeriac._client.calls import job_path, output_of
    from celeriac._client.shared import new_stream
    from celeriac_cli.commands.streaming import print_stream, wait_showing_progress

    if stream and as_json:
        raise BadParameter(
            "It prints plain text, so it can't go with --json.", param_hint="--stream"
        )
    if (input is None) == (file is None):
        raise BadParameter("Give either INPUT or --file.", param_hint="INPUT")
    value, job_params = file if input is None else _read_input(input), remote.read_params(params)

    async def run(calls: "Calls") -> "Job":
        await remote.check_model(calls, model)
        if stream:
            return await print_stream(
                new_stream(calls, model, value, job_params, priority, deadline_s, timeout_s)
            )
        # Submitted apart from the wait, so that the id is known if Ctrl-C comes.
        job = await calls.submit(
            model, value, job_params, priority, deadline_s, timeout_s=timeout_s
        )
        try:
            return await wait_showing_progress(calls, job, timeout_s)
        except asyncio.CancelledError:
            with suppress(CeleriacError):
                left = await remote.ask(calls, "POST", job_path(job.id) + "/cancel")
                remote.tell(f"Job {job.id} is {left['status']}.")
            raise

    job = remote.talk(url, api_key, run, _RETRY_S)
    if as_json:
        remote.print_json(job)
    output_of(job)
    if not as_json:
        if not stream:
            remote.print_json(job.output, indent=0)
        for warning in job.warnings:
            remote.tell(f"Warning: {warning}")


def _read_input(text: str) -> Any:
    import msgspec

    try:
        if text == "-":
            text = sys.stdin.buffer.read().decode("utf-8-sig").rstrip("\r\n")
        return msgspec.json.decode(text)
    except UnicodeError:
        raise BadParameter("It is not UTF-8 text.", param_hint="INPUT") from None
    except (ValueError, RecursionError):
        return text
