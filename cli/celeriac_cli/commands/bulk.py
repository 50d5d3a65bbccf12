"""`celeriac bulk`."""

from functools import partial
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Exit, Option

from celeriac_cli.bulk import CONCURRENCY, FILE_CONCURRENCY, MAX_CONCURRENCY
from celeriac_cli.commands import remote

_RETRY_S = 300
_SOME_ROWS_FAILED = 3


def bulk(
    model: Annotated[str, Argument(metavar="MODEL", help="The model's name.")],
    file: Annotated[Path, Argument(metavar="FILE", help="JSON Lines, CSV or text, in UTF-8.")],
    output: Annotated[
        Path, Option("--output", "-o", metavar="OUT.jsonl", help="Gets one line per row, in order.")
    ],
    column: Annotated[
        str | None,
        Option(metavar="NAME", help="The column, or the member of each JSON object, to send."),
    ] = None,
    file_format: Annotated[
        Literal["jsonl", "csv", "text"] | None,
        Option("--format", help="[default: by the file's extension]"),
    ] = None,
    params: remote.Params = "{}",
    concurrency: Annotated[
        int | None,
        Option(
            min=1,
            max=MAX_CONCURRENCY,
            help=f"Jobs under way at once. [default: {CONCURRENCY}, or {FILE_CONCURRENCY} files]",
        ),
    ] = None,
    url: remote.Url = None,
    api_key: remote.ApiKey = None,
    files: Annotated[
        bool,
        Option(
            "--files", help="Each row is the path of a file to send. speech-to-text implies it."
        ),
    ] = False,
) -> None:
    """Run one job per row of a file, at low priority.

    The same command resumes a run that was interrupted. Exits with 3 if some rows failed.
    """
    from celeriac._rows import BadFile
    from celeriac_cli.bulk.rows import RowFile
    from celeriac_cli.bulk.run import BulkRun

    job_params = remote.read_params(params)
    try:
        source = RowFile(file, file_format, column)
        run = partial(
            BulkRun,
            model=model,
            params=job_params,
            source=source,
            concurrency=concurrency,
            sends_files=files,
        )
        counts = remote.talk(url, api_key, lambda calls: run(calls).complete(output), _RETRY_S)
    except OSError as error:
        raise BadFile(f"{error.filename or output}: {error.strerror}.") from None
    raise Exit(_SOME_ROWS_FAILED if counts.failed else 0)
