"""Runs the keeper's duties side by side, so that a database that is down holds up no other."""

import asyncio
import logging
import signal
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from celeriac._logs import Outage
from celeriac._processes import collect_garbage_rarely
from celeriac._queue.blocking_connection import BlockingConnection
from celeriac._queue.files import FileStore, UploadStore
from celeriac._queue.startup import await_redis
from celeriac._queue.upkeep import Upkeep
from celeriac._settings import Settings
from celeriac._sql.database import Database
from celeriac.errors import StoreUnavailable
from celeriac_workers.keeper.archiver import Archiver
from celeriac_workers.keeper.batches import run_batches
from celeriac_workers.keeper.files import delete_expired, delete_unused_files
from celeriac_workers.keeper.webhooks import Webhooks

log = logging.getLogger(__name__)

_UPKEEP_EVERY_S = 0.2
_ARCHIVE_EVERY_S = 0.25
_FILES_EVERY_S = 60.0
_RETRY_S = 0.5
_THREADS = 16

_Tick = Callable[[], Coroutine[Any, Any, bool]]
"""Does a share of a duty, and says whether there is more to do at once."""


def run_keeper(settings: Settings) -> None:
    redis, database = BlockingConnection(settings.redis), Database(settings.database)
    database.create_if_missing()
    redis.run(await_redis(redis))
    redis.close()
    collect_garbage_rarely()
    asyncio.run(_keep(settings, database, FileStore.at(settings.files_url)))


async def _keep(settings: Settings, database: Database, files: FileStore | None) -> None:
    stop = threading.Event()
    # The default is sized by the cores, and the duties below each hold a thread for good.
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_THREADS))
    for signal_number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(signal_number, stop.set)

    def in_thread(
        name: str, pause_s: float, make_tick: Callable[[BlockingConnection], _Tick]
    ) -> Any:
        redis = BlockingConnection(settings.redis)
        return asyncio.to_thread(_repeat, name, redis, make_tick(redis), pause_s, stop)

    duties = [
        in_thread("Upkeep", _UPKEEP_EVERY_S, lambda redis: Upkeep(redis).tick),
        in_thread(
            "Archiving", _ARCHIVE_EVERY_S, lambda redis: Archiver(settings, redis, database).tick
        ),
    ]
    pause_s = min(_FILES_EVERY_S, settings.retention_s)
    if files:
        duties.append(
            in_thread(
                "Deleting files",
                pause_s,
                lambda redis: partial(delete_unused_files, redis, files, database),
            )
        )
    if uploads := UploadStore.at(settings.files_url):
        expire = partial(delete_expired, uploads, database, settings.retention_s)
        duties.append(in_thread("Deleting uploads", pause_s, lambda _: expire))
        duties.append(run_batches(settings, database, uploads))
    if settings.webhook_secret:
        duties.append(Webhooks(settings, settings.webhook_secret, files).run())
    ended, _ = await asyncio.wait(
        [asyncio.create_task(duty) for duty in duties], return_when=asyncio.FIRST_COMPLETED
    )
    stop.set()
    ended.pop().result()


def _repeat(
    name: str, redis: BlockingConnection, tick: _Tick, pause_s: float, stop: threading.Event
) -> None:
    outage = Outage(log, name)
    while not stop.is_set():
        try:
            has_more = redis.run(tick())
        except StoreUnavailable as error:
            outage.begin(error)
            stop.wait(_RETRY_S)
        else:
            outage.end()
            stop.wait(0 if has_more else pause_s)
