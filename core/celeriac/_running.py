"""What a model can say and learn about its jobs while its call is running."""

import threading
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory

from celeriac._jobs import Progress, new_progress
from celeriac.errors import CeleriacError


class RunningJob:
    """One of `current_jobs()`. Its methods wait for nothing, and any thread may call them."""

    def __init__(self, job_id: str) -> None:
        """Such a job reports to nobody, as in warm-up."""
        self.id = job_id
        self.canceled = False
        """True once its output is no longer wanted, because it was canceled or has expired."""

    @property
    def folder(self) -> Path:
        """A place for the files that the model makes. It is deleted when the job ends."""
        return self._folder()

    def progress(self, fraction: float | None, message: str | None = None) -> None:
        """`fraction` is from 0 to 1, or None if the size of the work is not known."""
        self._on_progress(new_progress(fraction, message))

    def emit(self, text: str) -> None:
        """Add to the text that the job's readers get."""
        if not isinstance(text, str):
            raise TypeError(f"emit takes a str, not {type(text).__name__}")
        self._on_text(text)

    def _folder(self) -> Path:
        return Path(self._temporary.name)

    @cached_property
    def _temporary(self) -> TemporaryDirectory[str]:
        return TemporaryDirectory(prefix="celeriac-")

    def _on_progress(self, progress: Progress) -> None: ...

    def _on_text(self, text: str) -> None: ...


class ModelCall:
    """Encloses a call of a model. Its jobs are opened only if the model asks for them."""

    # Not a context variable, which the model's own threads would not see.
    current: "ModelCall | None" = None
    _lock = threading.Lock()

    def __init__(self, open_jobs: Callable[[], list[RunningJob]]) -> None:
        self._open_jobs = open_jobs
        self._jobs: list[RunningJob] = []

    def __enter__(self) -> None:
        ModelCall.current = self

    def __exit__(self, *_: object) -> None:
        ModelCall.current = None

    def jobs(self) -> list[RunningJob]:
        with self._lock:
            self._jobs = self._jobs or self._open_jobs()
        return list(self._jobs)


def current_jobs() -> list[RunningJob]:
    """The jobs of the running call of `Model.predict`: one for each input, in order."""
    if (call := ModelCall.current) is None:
        raise CeleriacError("current_jobs() works only while Celeriac is calling Model.predict.")
    return call.jobs()
