"""`celeriac jobs`."""

from datetime import UTC, datetime
from typing import Annotated, Any

from typer import Argument, BadParameter, Exit, Option, Typer, echo

from celeriac._jobs import Status
from celeriac_cli.commands import options, remote

app = Typer(help="List, show, retry and cancel jobs.", no_args_is_help=True, rich_markup_mode=None)

_JobId = Annotated[str, Argument(metavar="ID")]


@app.command("list")
def list_jobs(
    model: remote.OnlyModel = None,
    status: Status | None = None,
    caller: remote.OnlyCaller = None,
    limit: Annotated[int, Option(min=1, help="The most jobs to list.")] = 20,
    as_json: options.AsJson = False,
    url: remote.Url = None,
    api_key: remote.ApiKey = None,
) -> None:
    """List jobs that have ended, newest first; or by --status, queued or running ones."""
    query = {"model": model or "", "status": status or ""} | ({"caller": caller} if caller else {})
    jobs = remote.talk(url, api_key, lambda calls: remote.ask_pages(calls, "jobs", limit, **query))
    if as_json:
        remote.print_json({"jobs": jobs})
    elif jobs:
        echo("\n".join(remote.table([_row(job) for job in jobs])))
    else:
        remote.tell(
            "There are no such jobs."
            if status in ("queued", "running")
            else "History has no such jobs."
        )


@app.command()
def show(
    job_id: _JobId,
    as_json: options.AsJson = False,
    url: remote.Url = None,
    api_key: remote.ApiKey = None,
) -> None:
    """Show one job, in any state."""
    import json

    job = _on_job("GET", job_id, "", url, api_key)
    if as_json:
        remote.print_json(job)
        return
    members = {name: value for name, value in job.items() if name != "timings"} | job["timings"]
    for name, value in members.items():
        if value not in (None, []) or (name == "output" and job["status"] == "succeeded"):
            is_plain = isinstance(value, str) and name != "output"
            text = value if is_plain else json.dumps(value, ensure_ascii=False)
            echo(remote.printable(f"{name:<14} {text}"))


@app.command()
def retry(
    job_id: _JobId,
    as_json: options.AsJson = False,
    url: remote.Url = None,
    api_key: remote.ApiKey = None,
) -> None:
    """Queue a failed job's input and params again, and print the new job's id."""
    job = _on_job("POST", job_id, "/retry", url, api_key)
    if as_json:
        remote.print_json(job)
    else:
        echo(remote.printable(job["id"]))


@app.command()
def cancel(
    job_id: Annotated[str | None, Argument(metavar="[ID]")] = None,
    model: Annotated[
        str | None, Option(help="Cancel every job that waits for this model. Running jobs go on.")
    ] = None,
    caller: remote.OnlyCaller = None,
    as_json: options.AsJson = False,
    url: remote.Url = None,
    api_key: remote.ApiKey = None,
) -> None:
    """Cancel one job, or a model's backlog."""
    from celeriac._client.calls import model_path

    if job_id and model is None and caller is None:
        answer = _on_job("POST", job_id, "/cancel", url, api_key)
        is_done = answer["status"] == "canceled"
        message = f"Job {job_id} was not canceled: its status is {answer['status']}."
        if is_done:
            message = f"Job {job_id} is canceled."
    elif model and job_id is None:
        path, query = model_path(model) + "/cancel", {} if caller is None else {"caller": caller}
        answer = remote.talk(url, api_key, lambda calls: remote.ask(calls, "POST", path, **query))
        is_done, message = True, f"Canceled {answer['canceled']:,} of {model}'s jobs."
    else:
        raise BadParameter("Give either a job's ID or --model, which --caller narrows.")

    if as_json:
        remote.print_json(answer)
    else:
        echo(remote.printable(message), err=not is_done)
    raise Exit(0 if is_done else 1)


def _on_job(
    method: str, job_id: str, action: str, url: str | None, api_key: str | None
) -> dict[str, Any]:
    from celeriac._client.calls import job_path

    path = job_path(job_id) + action
    return remote.talk(url, api_key, lambda calls: remote.ask(calls, method, path))


def _row(job: dict[str, Any]) -> dict[str, object]:
    return {
        "ID": job["id"],
        "MODEL": job["model"],
        "KEY": job.get("caller"),
        "STATUS": job["status"],
        "ENDED (UTC)": job["finished_at"] and job["finished_at"][:19].replace("T", " "),
        "QUEUED": remote.duration(_queued_s(job)),
        "RAN": remote.duration(job["timings"]["run_s"]),
        "ERROR": job["error"] and job["error"]["code"],
    }


def _queued_s(job: dict[str, Any]) -> float:
    """For a job that still waits, the wait so far by this machine's clock."""
    age = datetime.now(UTC) - datetime.fromisoformat(job["created_at"])
    waited_s: float | None = job["timings"]["queued_s"]
    return max(0.0, age.total_seconds()) if waited_s is None else waited_s
