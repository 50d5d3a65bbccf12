"""Entry point of a replica. Its arguments are the descriptors of its link and its watchdog."""

import faulthandler
import logging
import os
import socket
import sys
from typing import Any

from celeriac import _tracing as tracing
from celeriac._logs import configure_logging, show_models_logs
from celeriac._manifest import Manifest
from celeriac._processes import die_with_parent
from celeriac_workers.replica.link import Assignment, Link, Retire, Watchdog
from celeriac_workers.replica.loop import Replica
from celeriac_workers.replica.outcomes import describe
from celeriac_workers.replica.reporter import Reporter

log = logging.getLogger("celeriac_workers.replica")


def main(link_fd: int, watchdog_fd: int) -> int:
    die_with_parent()
    faulthandler.enable()
    os.set_inheritable(link_fd, False)
    link: Link[Any] = Link(socket.socket(fileno=link_fd), Assignment | Retire)
    reporter = Reporter(link)
    try:
        assignment = link.receive_one()
        configure_logging(f"replica {os.getpid()}", assignment.log_level, assignment.log_format)
        show_models_logs(assignment.log_level)
        tracing.start("replica", is_child=True)
        _serve(assignment, link, Watchdog(watchdog_fd), reporter)
        tracing.stop()
        reporter.done()
    except (EOFError, BrokenPipeError):
        return 1
    except Exception as error:
        log.exception("This replica can't go on, and will be replaced.")
        reporter.dying(describe(error.__cause__ or error))
        return 1
    return 0


def _serve(assignment: Assignment, link: Link[Any], watchdog: Watchdog, reporter: Reporter) -> None:
    if Manifest.model_validate_json(assignment.models[0].manifest_json).runtime == "pipeline":
        from celeriac_workers.pipelines.replica import serve_pipeline

        serve_pipeline(assignment, link, watchdog, reporter)
    else:
        Replica(assignment, link, watchdog, reporter).run()


if __name__ == "__main__":
    code = main(*map(int, sys.argv[1:]))
    sys.stdout.flush()
    sys.stderr.flush()
    # A model's threads or exit handlers must not keep a finished replica alive.
    os._exit(code)
