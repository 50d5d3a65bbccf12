"""Shows a job's events, for `celeriac predict`."""

import re
import sys
from contextlib import closing

import rich.progress
from rich.console import Console

from celeriac._client.calls import Calls
from celeriac._client.stream import Queued, Restart, Stream
from celeriac._jobs import Job, Progress
from celeriac_cli.commands import remote

# A job that starts sooner than this is not worth a message.
_SHORT_WAIT_S = 1.0


class ProgressBar:
    """On standard error, if that is a terminal, from a job's first progress until `close`."""

    def __init__(self) -> None:
        self._bar: rich.progress.Progress | None = None

    def show(self, progress: Progress) -> None:
        if not sys.stderr.isatty():
            return
        if self._bar is None:
            self._bar = rich.progress.Progress(
                rich.progress.BarColumn(),
                rich.progress.TaskProgressColumn(),
                rich.progress.TimeElapsedColumn(),
                rich.progress.TextColumn("{task.description}", markup=False),
                console=Console(stderr=True),
                transient=True,
                redirect_stdout=False,
            )
            self._bar.add_task("", total=None)
            self._bar.start()
        (task,), message = self._bar.tasks, remote.printable(progress.message or "")
        task.total = None if progress.fraction is None else 1
        self._bar.update(task.id, completed=progress.fraction, description=message)

    def close(self) -> None:
        if self._bar:
            self._bar.stop()
            self._bar = None


async def wait_showing_progress(calls: Calls, job: Job, timeout_s: float | None) -> Job:
    if not sys.stderr.isatty():
        return await calls.wait(job, timeout_s)
    stream = Stream(calls.connection, calls.policy_for(timeout_s), job.id)
    try:
        with closing(ProgressBar()) as bar:
            while not isinstance(event := await stream.next(), Job):
                if isinstance(event, Progress):
                    bar.show(event)
    finally:
        await stream.close()
    return event


async def print_stream(stream: Stream) -> Job:
    """A pipe gets the exact text and a newline. An output that has no text is printed as JSON."""
    is_terminal, has_text, position = sys.stdout.isatty(), False, None
    bar = ProgressBar()
    try:
        while not isinstance(event := await stream.next(), Job):
            if isinstance(event, Restart) and is_terminal:
                print(flush=True)
                remote.tell("The model had to start again. Ignore the text above.")
            elif isinstance(event, Queued):
                is_long = event.eta_s is None or event.eta_s >= _SHORT_WAIT_S
                if is_long and not has_text and event.position != position:
                    position, eta = event.position, remote.duration(event.eta_s) or "unknown"
                    remote.tell(f"Queued. Jobs ahead: {position}. Time to the result: {eta}.")
            elif isinstance(event, Progress):
                if not (has_text and is_terminal):  # It would overwrite the text's last line.
                    bar.show(event)
            elif text := stream.text_of(event, None):
                if is_terminal:
                    bar.close()
                has_text = True
                _write(_for_terminal(text) if is_terminal else text)
    finally:
        bar.close()
        await stream.close()
        if has_text:
            _write("\n")
    if not (has_text or event.error):
        remote.print_json(event.output, indent=0)
    return event


def _for_terminal(text: str) -> str:
    return re.sub(r"[^\n\t]+", lambda match: remote.printable(match[0]), text)


def _write(text: str) -> None:
    sys.stdout.buffer.write(text.encode())
    sys.stdout.buffer.flush()
