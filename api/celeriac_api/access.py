"""Who is calling. Keys are checked in memory, against a copy that follows the database."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass

import msgspec
from fastapi import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from celeriac._jobs import LEVELS, Priority
from celeriac._logs import Outage
from celeriac._queue import keys
from celeriac._queue.connection import Connection
from celeriac._queue.submissions import Submission
from celeriac._settings import Settings
from celeriac._sql.api_keys import READ_TIMEOUT_S, REFRESH_EVERY_S, ApiKey, all_keys, digest_of
from celeriac._sql.database import Database
from celeriac.errors import CeleriacError, Forbidden, StoreUnavailable, Unauthorized
from celeriac_api.problems import error_response
from celeriac_api.routes import docs

log = logging.getLogger(__name__)

PROBES = ("/healthz", "/readyz", "/ping", "/v2/health/live", "/v2/health/ready")
_OPEN_PATHS = frozenset({*PROBES, *docs.PATHS, "/openapi.json"})


@dataclass(frozen=True, slots=True)
class Caller:
    name: str | None = None
    is_admin: bool = False
    max_queued: int | None = None
    weight: int = 1
    max_priority: Priority | None = None

    @property
    def scope(self) -> str | None:
        """The one caller whose jobs it may see, or None for all."""
        return None if self.is_admin else self.name

    def narrow_to(self, name: str) -> str | None:
        """The scope, for a request that may name the caller whose jobs it wants."""
        if name and self.scope not in (None, name):
            raise Forbidden("Another key's jobs need an admin key.")
        return name or self.scope

    def sign(self, submission: Submission) -> None:
        """Make a job this caller's. One that names no priority gets the highest up to normal."""
        submission.caller, submission.weight = self.name, self.weight
        submission.max_queued = self.max_queued
        if (
            self.max_priority
            and LEVELS[submission.priority or "normal"] < LEVELS[self.max_priority]
        ):
            if submission.priority:
                raise Forbidden(
                    f"The key {self.name} may use priorities up to {self.max_priority}, "
                    f"not {submission.priority}."
                )
            submission.priority = self.max_priority


_ANYONE = Caller(is_admin=True)


class Keyring:
    def __init__(self, settings: Settings, redis: Connection) -> None:
        self._needs_login = settings.needs_login
        # Its own connection and thread, so that no other slow call holds a revocation up.
        self._database = Database(settings.database, READ_TIMEOUT_S)
        self._thread = ThreadPoolExecutor(1)
        self._stored: list[ApiKey] | None = None
        self._redis = redis
        self._outage = Outage(log, "The database")
        self._keys: list[ApiKey] | None = None
        self._callers: dict[str, Caller] = {}

    def check_known(self) -> None:
        """Not knowing whether there are keys must not be taken for there being none."""
        if self._keys is None:
            raise StoreUnavailable("The database, which holds the API keys,")

    def identify(self, authorization: bytes) -> Caller:
        self.check_known()
        if not self._keys and not self._needs_login:
            return _ANYONE
        scheme, _, secret = authorization.partition(b" ")
        if scheme.lower() != b"bearer":
            raise Unauthorized("Send an API key, as `Authorization: Bearer KEY`.")
        caller = self._callers.get(digest_of(secret.strip()))
        if caller is None:
            raise Unauthorized("The API key is unknown, or has been revoked.")
        return caller

    async def follow(self) -> None:
        """Either source brings a revocation, so neither waits for the other."""
        await asyncio.gather(_repeat(self._read_database), _repeat(self._sync_with_redis))

    async def refresh(self) -> None:
        await self._read_database()
        await self._sync_with_redis()

    async def _read_database(self) -> None:
        run = asyncio.get_running_loop().run_in_executor
        try:
            self._stored = await run(self._thread, all_keys, self._database)
            self._outage.end()
        except StoreUnavailable as error:
            self._stored = None
            self._outage.begin(error)
        if self._stored:
            self._use(self._stored)

    async def _sync_with_redis(self) -> None:
        """Redis's copy stands in for a database that is down, or that has lost its keys."""
        with suppress(StoreUnavailable):
            text = await self._redis.command("GET", keys.API_KEYS)
            copy = msgspec.json.decode(text, type=list[ApiKey]) if text else None
            seen = [each for each in (self._stored, copy, self._keys) if each is not None]
            if seen:
                self._use(_with_revocations(self._stored or max(seen, key=_changes), copy))
            if self._keys != copy:
                await self._redis.script("copy_api_keys", msgspec.json.encode(self._keys))

    def _use(self, known: list[ApiKey]) -> None:
        if (known := _with_revocations(known, self._keys)) != self._keys:
            self._keys = known
            self._callers = {
                key.digest: Caller(
                    key.name, key.admin, key.max_queued, key.weight, key.max_priority
                )
                for key in known
                if key.revoked_at is None
            }


class RequireKey:
    """Middleware, so that no route can be added without it and no body is read before it."""

    def __init__(self, app: ASGIApp, keyring: Keyring) -> None:
        self._app = app
        self._keyring = keyring

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "http" and scope["path"] not in _OPEN_PATHS:
            try:
                authorization = dict(scope["headers"]).get(b"authorization", b"")
                scope["user"] = self._keyring.identify(authorization)
            except CeleriacError as error:
                app = error_response(error, scope["path"])
        await app(scope, receive, send)


async def _repeat(read: Callable[[], Awaitable[None]]) -> None:
    while True:
        await asyncio.sleep(REFRESH_EVERY_S)
        await read()


def _with_revocations(known: list[ApiKey], others: list[ApiKey] | None) -> list[ApiKey]:
    """A reading that is older than a revocation must not bring the key back."""
    revoked = {key.digest: key for key in others or () if key.revoked_at is not None}
    return [revoked.get(key.digest, key) for key in known]


def _changes(known: list[ApiKey]) -> int:
    """Keys are only ever added and revoked, so the later of two readings has more of both."""
    return len(known) + sum(key.revoked_at is not None for key in known)


def caller_of(request: Request) -> Caller:
    caller: Caller = request.scope["user"]
    return caller


def require_admin(request: Request) -> None:
    if not caller_of(request).is_admin:
        raise Forbidden("This needs an admin key.")
