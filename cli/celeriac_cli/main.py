"""The `celeriac` command."""

import sys

import typer

from celeriac.errors import CeleriacError
from celeriac_cli.commands import check, roles

app = typer.Typer(
    help="Queued inference for transformers and small models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    roles.serve,
    check.check,
    roles.gateway,
    roles.worker,
    roles.keeper,
    roles.flower,
    roles.migrate,
):
    app.command()(command)

_SERVER_PACKAGES = {
    "aiohttp",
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
        sys.exit(f"celeriac: {error}")
    except ModuleNotFoundError as error:
        if error.name not in _SERVER_PACKAGES:
            raise
        sys.exit(
            f"celeriac: this command needs {error.name}. From Celeriac's folder, run: "
            "pip install '.[gateway,worker]'"
        )
