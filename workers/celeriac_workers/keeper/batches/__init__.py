"""Runs OpenAI's batches as low-priority jobs, a window of them at a time.

All that a keeper needs to go on with a batch is in SQL: the results of its first lines. A job's id
follows from its batch and its line, so the jobs of later lines are found again, and not repeated.
"""

import asyncio
import logging
from contextlib import suppress

from celeriac._logs import Outage
from celeriac._queue.files import FileStore, UploadStore
from celeriac._queue.producer import Producer
from celeriac._settings import Settings
from celeriac._sql.batches import Batch, Batches, LeaseLost
from celeriac._sql.database import Database
from celeriac._sql.history import History
from celeriac.errors import StoreUnavailable
from celeriac_workers.keeper.batches.run import Run, Stores

log = logging.getLogger(__name__)

_CLAIM_EVERY_S = 0.25


async def run_batches(settings: Settings, database: Database, uploads: UploadStore) -> None:
    producer = Producer(settings.redis, FileStore.at(settings.files_url))
    stores = Stores(producer, Batches(database), History(database), uploads)
    outage = Outage(log, "Running batches")

    async def run(batch: Batch) -> None:
        """Whatever stops it, its lease runs out, and it is claimed again."""
        try:
            await Run(batch, stores).advance()
            outage.end()
        except* LeaseLost:
            pass
        except* StoreUnavailable as errors:
            outage.begin(errors.exceptions[0])
        except* Exception:
            log.exception("The batch %s has stopped, and will be tried again.", batch.id)

    async with producer.open(), asyncio.TaskGroup() as runs:
        while True:
            batch = None
            # The other duties report these outages.
            with suppress(StoreUnavailable):
                await producer.read_cluster()  # This also sets the clock.
                batch = await asyncio.to_thread(stores.batches.claim, producer.redis.now())
            if batch:
                runs.create_task(run(batch))
            else:
                await asyncio.sleep(_CLAIM_EVERY_S)
