"""API keys. Only their digests are stored."""

import hashlib
import re
import secrets
import time

import msgspec
from sqlalchemy import insert, select, update

from celeriac._jobs import Priority
from celeriac._manifest import NAME_PATTERN
from celeriac._sql.database import Database
from celeriac._sql.tables import api_keys
from celeriac.errors import ConfigError

REFRESH_EVERY_S = 0.5
"""How often gateways read the keys, and Redis's copy of them."""
READ_TIMEOUT_S = 2.0

_ACTIVE = api_keys.c.revoked_at.is_(None)


class ApiKey(msgspec.Struct, frozen=True):
    digest: str
    name: str
    admin: bool
    max_queued: int | None
    created_at: float
    revoked_at: float | None
    weight: int = 1
    max_priority: Priority | None = None


def digest_of(secret: bytes) -> str:
    # A key is 256 random bits, so it needs no salt and no slow hash.
    return hashlib.sha256(secret).hexdigest()


def all_keys(database: Database) -> list[ApiKey]:
    with database.transaction() as connection:
        rows = connection.execute(select(api_keys).order_by(api_keys.c.created_at)).mappings()
        return [ApiKey(**row) for row in rows]


def create_key(
    database: Database,
    name: str,
    admin: bool,
    max_queued: int | None,
    weight: int = 1,
    max_priority: Priority | None = None,
) -> str:
    _check_name(name)
    secret = f"cel_{secrets.token_hex(32)}"
    key = ApiKey(
        digest_of(secret.encode()), name, admin, max_queued, time.time(), None, weight, max_priority
    )
    with database.transaction() as connection:
        if connection.scalar(select(api_keys.c.name).where(api_keys.c.name == name, _ACTIVE)):
            raise ConfigError(f"A key is already named {name}. Revoke it, or choose another name.")
        connection.execute(insert(api_keys), msgspec.structs.asdict(key))
    return secret


def revoke_key(database: Database, name: str) -> None:
    _check_name(name)
    revocation = update(api_keys).where(api_keys.c.name == name, _ACTIVE)
    with database.transaction() as connection:
        if not connection.execute(revocation.values(revoked_at=time.time())).rowcount:
            raise ConfigError(f"No key in use is named {name}.")


def _check_name(name: str) -> None:
    if not re.fullmatch(NAME_PATTERN, name):
        raise ConfigError(
            f"{name!r} can't name a key: use up to 100 letters, digits, '.', '_', '-'."
        )
