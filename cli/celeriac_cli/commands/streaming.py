"""Prints a job's stream, for `celeriac predict --stream`."""

import re
import sys

from celeriac._client.stream import Queued, Restart, Stream
from celeriac._jobs import Job
from celeriac_cli.commands import remote

# A job that starts sooner than this is not worth a message.
_SHORT_WAIT_S = 1.0


async def print_stream(stream: Stream) -> Job:
    """A pipe gets the exact text and a newline. An output that has no text is printed as JSON."""
    is_terminal, has_text, position = sys.stdout.isatty(), False, None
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
            elif text := stream.text_of(event, None):
                has_text = True
                _write(_for_terminal(text) if is_terminal else text)
    finally:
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
