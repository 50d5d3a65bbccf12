"""A worker's own examination. It uses no database, and it logs Redis's problems as it connects."""

import logging
import threading
from collections.abc import Iterator

from celeriac._manifest import CHECKPOINT_RUNTIMES
from celeriac._settings import Settings
from celeriac_workers.doctor.diagnosis import Finding
from celeriac_workers.doctor.host import examine_host
from celeriac_workers.doctor.stores import examine_files
from celeriac_workers.worker.catalog import Catalog

log = logging.getLogger(__name__)


def log_findings(settings: Settings, catalog: Catalog) -> None:
    """In a thread of its own, so that no replica waits for it."""
    uses_torch = any(it.manifest.runtime in CHECKPOINT_RUNTIMES for it in catalog.entries.values())

    def findings() -> Iterator[Finding]:
        yield from examine_host(uses_torch, is_thorough=False)
        yield examine_files(settings)

    def run() -> None:
        fine = []
        for finding in findings():
            if finding.is_problem:
                log.warning("%s: %s", finding.subject, finding.text)
            else:
                fine.append(f"{finding.subject}: {finding.text}")
        log.info("%s", " ".join(fine))

    threading.Thread(target=run, name="doctor", daemon=True).start()
