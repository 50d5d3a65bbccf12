"""The `celeriac` command."""

import sys

import typer

from celeriac.errors import CeleriacError
from celeriac_cli.commands import (
    bulk,
    check,
    doctor,
    jobs,
    keys,
    pause,
    plan,
    predict,
    remote,
    roles,
    status,
    usage,
)

app = typer.Typer(
    help="Queued inference for transformers and small models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    roles.serve,
    predict.predict,
    bulk.bulk,
    status.status,
    usage.usage,
    pause.pause,
    pause.resume,
    plan.plan,
    check.check,
    doctor.doctor,
    roles.gateway,
    roles.worker,
    roles.keeper,
    roles.flower,
    roles.migrate,
):
    app.command()(command)
app.add_typer(jobs.app, name="jobs")
app.add_typer(keys.app, name="keys")

_SERVER_PACKAGES = {
    "alembic",
    "celery",
    "fastapi",
    "flower",
    "huggingface_hub",
    "psutil",
    "redis",
    "sqlalchemy",
    "uvicorn",
}


def main() -> None:
    try:
        app(prog_name="celeriac")
    except CeleriacError as error:
        lines = [*f"celeriac: {error}".split("\n"), *getattr(error, "__notes__", [])]
        sys.exit("\n".join(map(remote.printable, lines)))
    except ModuleNotFoundError as error:
        if error.name not in _SERVER_PACKAGES:
            raise
        sys.exit(
            f"celeriac: this command needs {error.name}. From Celeriac's folder, run: "
            "pip install '.[gateway,worker]'"
        )
