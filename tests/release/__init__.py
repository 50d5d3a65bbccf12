"""The last release: running it from git's history, and the data that it stored."""

import io
import os
import subprocess
import tarfile
from contextlib import contextmanager
from unittest.mock import patch

from tests.harness import ROOT

COMMIT = "c2be350"
_PACKAGES = ["api", "cli", "core", "migrations", "workers"]


def is_in_history():
    """A shallow clone or an export lacks it."""
    return subprocess.run(["git", "cat-file", "-e", COMMIT], cwd=ROOT).returncode == 0


@contextmanager
def as_released(stack):
    """Within it, the commands that the stack starts are the release's."""
    folder = stack.folder / COMMIT
    archive = subprocess.check_output(["git", "archive", COMMIT, *_PACKAGES], cwd=ROOT)
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        tar.extractall(folder, filter="data")
    path = os.pathsep.join(str(folder / name) for name in _PACKAGES)
    with (
        patch.dict(stack.environment, PYTHONPATH=path),
        patch.object(stack, "migrate", lambda: stack.run("migrate")),
    ):
        yield
