"""One bulk run: skip what is finished, run the rest, write each line in order."""

import hashlib
from collections.abc import Iterator
from contextlib import aclosing, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
from rich import progress
from rich.console import Console

from celeriac._client.calls import Calls
from celeriac._client.shared import INPUT_FAULTS
from celeriac._client.window import READ_AHEAD, in_order
from celeriac._jobs import Job, JobError
from celeriac._rows import BadRow
from celeriac.errors import CeleriacError, UnknownJob
from celeriac_cli.bulk import CONCURRENCY, FILE_CONCURRENCY, MAX_CONCURRENCY
from celeriac_cli.bulk.output import Counts, Line, Output, open_output
from celeriac_cli.bulk.rows import RowFile
from celeriac_cli.commands import remote

# These say nothing about a row. Written down, they would count as its result for good.
_STOPPING_CODES = {"canceled", "load_failed", "unknown_model"}


@dataclass(frozen=True, slots=True)
class _Row:
    number: int
    input: Any
    digest: str


@dataclass(slots=True)
class BulkRun:
    calls: Calls
    model: str
    params: dict[str, Any]
    source: RowFile
    concurrency: int | None
    sends_files: bool
    """Whether a row that is a string is the path of a file."""
    _run_id: str = ""
    _last_row_maybe_sent: int = 0

    async def complete(self, output_path: Path) -> Counts:
        status = await remote.check_model(self.calls, self.model)
        self.sends_files |= status["runtime"] == "speech-to-text"
        total, rows = self.source.count(), self._rows()
        with open_output(output_path) as output:
            output.pass_finished(row.digest for row in rows)
            counts = output.counts
            if counts.rows:
                remote.tell(f"{counts.rows:,} of {total:,} rows are already in {output_path}.")
            self._run_id, is_resumed = output.begin()
            if is_resumed:
                self._last_row_maybe_sent = counts.rows + MAX_CONCURRENCY * READ_AHEAD
            try:
                await self._run_rows(rows, total, output)
            except BaseException:
                remote.tell(f"Stopped after {counts.rows:,} rows. The same command resumes.")
                raise
            output.finish()

        remote.tell(
            f"{output_path}: {counts.rows - counts.failed:,} succeeded, {counts.failed:,} failed."
        )
        if (line := counts.first_failure) and line.error:
            remote.tell(f"The first to fail is row {line.row}: {line.error.message}")
        return counts

    def _rows(self) -> Iterator[_Row]:
        encode = msgspec.json.Encoder(order="sorted").encode
        for number, input in enumerate(self.source, 1):
            request = [self.model, self.params, *([] if isinstance(input, BadRow) else [input])]
            if self.sends_files and isinstance(input, str):
                input, request = Path(input.strip()), [*request, "file"]
            yield _Row(number, input, hashlib.blake2b(encode(request), digest_size=6).hexdigest())

    async def _run_rows(self, rows: Iterator[_Row], total: int, output: Output) -> None:
        concurrency = self.concurrency or (FILE_CONCURRENCY if self.sends_files else CONCURRENCY)
        with _progress_bar() as bar:
            task = bar.add_task("", total=total, completed=output.counts.rows, failed=0)
            async with aclosing(in_order(self._run_row, rows, concurrency)) as lines:
                async for line in lines:
                    output.write(line)
                    bar.update(task, completed=line.row, failed=output.counts.failed)

    async def _run_row(self, row: _Row) -> Line:
        if isinstance(row.input, BadRow):
            return _unsent(row, JobError("bad_row", str(row.input)))
        try:
            job = await self._run_job(row)
        except INPUT_FAULTS as error:
            return _unsent(row, JobError(error.code, str(error)))
        line = Line(row=row.number, status=job.status, warnings=job.warnings, digest=row.digest)
        if job.error is None:
            line.output = job.output
        elif job.error.code in _STOPPING_CODES:
            raise CeleriacError(f"Row {row.number} ended as {job.error.code}: {job.error.message}")
        else:
            line.error, line.job = job.error, job.id
        return line

    async def _run_job(self, row: _Row) -> Job:
        # The key finds the job again if an interrupted command sent it and never wrote its line.
        key = f"{self._run_id}-{row.number}-{row.digest}"
        run = partial(self.calls.run_in_bulk, self.model, row.input, self.params, "low")
        if row.number > self._last_row_maybe_sent:
            return await run(key)
        with suppress(UnknownJob):
            job = await run(key, wait=False)
            if not (job.error and job.error.code in _STOPPING_CODES):
                return await self.calls.wait(job)
        # That job was stopped, or is forgotten by now.
        return await run()


def _unsent(row: _Row, error: JobError) -> Line:
    return Line(row=row.number, status="failed", error=error, digest=row.digest)


def _progress_bar() -> progress.Progress:
    console = Console(stderr=True)
    return progress.Progress(
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TextColumn("rows, {task.fields[failed]} failed"),
        progress.TimeRemainingColumn(),
        console=console,
        refresh_per_second=4,
        disable=not console.is_interactive,
    )
