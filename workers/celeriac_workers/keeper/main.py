"""Runs the keeper's duties side by side, so that a database that is down holds up no other."""

import asyncio
import logging
import signal
import threading
from collections.abc import Callable

from celeriac.errors import StoreUnavailable
from celeriac.logs import Outage
from celeriac.processes import calm_collector
from celeriac.settings import Settings
from celeriac.sql.database import Database
from celeriac.sql.history import History
from celeriac.store.connection import Store, await_redis
from celeriac.store.upkeep import Upkeep
from celeriac_workers.keeper.archiver import Archiver
from celeriac_workers.keeper.webhooks import Webhooks

log = logging.getLogger(__name__)

_UPKEEP_EVERY_S = 0.2
_ARCHIVE_EVERY_S = 0.25
_RETRY_S = 0.5


def run_keeper(settings: Settings) -> None:
    store = Store(settings.redis)
    database = Database(settings.database)
    database.create_if_missing()
    await_redis(store)
    calm_collector()
    asyncio.run(_keep(settings, Upkeep(store), Archiver(settings, store, History(database))))


async def _keep(settings: Settings, upkeep: Upkeep, archiver: Archiver) -> None:
    stop = threading.Event()
    for signal_number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(signal_number, stop.set)
    duties = [
        asyncio.to_thread(_repeat, "Upkeep", upkeep.tick, _UPKEEP_EVERY_S, stop),
        asyncio.to_thread(_repeat, "Archiving", archiver.tick, _ARCHIVE_EVERY_S, stop),
    ]
    if settings.webhook_secret:
        duties.append(Webhooks(settings, settings.webhook_secret).run())
    ended, _ = await asyncio.wait(
        [asyncio.create_task(duty) for duty in duties], return_when=asyncio.FIRST_COMPLETED
    )
    stop.set()
    ended.pop().result()


def _repeat(name: str, tick: Callable[[], bool], pause_s: float, stop: threading.Event) -> None:
    outage = Outage(log, name)
    while not stop.is_set():
        try:
            has_more = tick()
        except StoreUnavailable as error:
            outage.begin(error)
            stop.wait(_RETRY_S)
        else:
            outage.end()
            stop.wait(0 if has_more else pause_s)
