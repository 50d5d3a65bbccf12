"""How to reach Redis: at one address, or wherever its Sentinels say that the primary is."""

from urllib.parse import SplitResult, unquote, urlsplit

import msgspec

_SENTINEL_PORT = 26379


class RedisAccess(msgspec.Struct, frozen=True):
    url: str
    """`redis://`, `rediss://`, or Celery's `sentinel://:password@a:26379/0;sentinel://b:26379`."""
    sentinel_master: str | None = None
    sentinel_password: str | None = None
    """The Sentinels' own. The one in the URL is Redis's."""
    needs_replica: bool = False
    """Whether callers hear of a job or an outcome only once a Redis replica has it."""

    @property
    def sentinels(self) -> list[tuple[str, int]]:
        return [(url.hostname or "", url.port or _SENTINEL_PORT) for url in sentinel_urls(self.url)]

    @property
    def login(self) -> dict[str, str | int | None]:
        """For a primary that Sentinels name. As in Celery, it is that of the first URL."""
        first = sentinel_urls(self.url)[0]
        return {
            "db": int(first.path.strip("/") or 0),
            "username": unquote(first.username or "") or None,
            "password": unquote(first.password or "") or None,
        }


def sentinel_urls(url: str) -> list[SplitResult]:
    """Empty for a plain URL. Raises ValueError for either kind, if it can't be read."""
    if not url.startswith("sentinel://"):
        _check_port(urlsplit(url))
        return []
    parts = [urlsplit(part) for part in url.split(";")]
    for part in parts:
        is_plain = not part.query and (part.path.strip("/") or "0").isdecimal()
        if part.scheme != "sentinel" or not part.hostname or not is_plain:
            raise ValueError("should be written sentinel://HOST:PORT/DB, with ';' between them")
        _check_port(part)
    return parts


def _check_port(url: SplitResult) -> None:
    try:
        url.port  # noqa: B018
    except ValueError:  # Its own message could quote a part of the password.
        raise ValueError("has a port that is no number up to 65535") from None
