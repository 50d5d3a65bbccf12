import os
import signal

import pytest
from hypothesis import HealthCheck, settings

from tests.harness import QUIET, Stack

os.environ.update(QUIET)
# The tests share few cores, where a thread that spins for its team starves everything else.
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"
# A background job starts with SIGINT ignored, and the commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")

_open_stacks = []


def _stack(tmp_path_factory):
    with Stack(tmp_path_factory.mktemp("stack")) as stack:
        _open_stacks.append(stack)
        yield stack
        _open_stacks.remove(stack)


@pytest.fixture
def stack(tmp_path_factory):
    """For one test. Its processes are killed afterwards."""
    yield from _stack(tmp_path_factory)


@pytest.fixture(scope="module")
def shared_stack(tmp_path_factory):
    """For the tests of one file, since processes take seconds to start."""
    yield from _stack(tmp_path_factory)


@pytest.fixture
def gate(tmp_path):
    """A puppet that is given {"gate": gate.name} waits until `gate.open()`."""

    class Gate:
        name = str(tmp_path / "gate")

        def open(self):
            (tmp_path / "gate").touch()

    gate = Gate()
    yield gate
    gate.open()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.failed:
        for stack in _open_stacks:
            for process in stack.processes:
                report.sections.append((process.log_file.name, process.log()[-4000:]))
    return report
