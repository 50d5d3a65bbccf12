"""Settings. Each is a `CELERIAC_*` variable, which is how child processes get them."""

import base64
from ipaddress import IPv4Network, IPv6Network, ip_address
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import ByteSize, Field, ValidationError, field_validator
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from celeriac._manifest import Dtype
from celeriac._redis_access import RedisAccess, sentinel_urls
from celeriac.errors import ConfigError

_PREFIX = "CELERIAC_"
_Port = Annotated[int, Field(ge=1, le=65535)]


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix=_PREFIX, env_ignore_empty=True)

    source: str | None = None
    models: Annotated[list[str], NoDecode] = []
    dtype: Dtype | None = None
    state_dir: Path = Path(".celeriac")
    redis_url: str | None = Field(None, pattern=r"^(rediss?|sentinel)://")
    sentinel_master: str | None = None
    sentinel_password: str | None = None
    database_url: str | None = None
    files_url: str | None = None
    max_file_bytes: ByteSize = Field(ByteSize(2 * 2**30), gt=0)
    durability: Literal["process", "disk", "replica"] = "process"

    host: str = "127.0.0.1"
    http_port: _Port = 8000
    gateways: int = Field(1, ge=1)
    body_budget: ByteSize = Field(ByteSize(384 * 2**20), ge=64 * 2**20)
    client_timeout_s: int = Field(30, ge=1, le=86400)
    allow_anonymous: bool = False
    flower: bool = True
    flower_http_port: _Port = 5555

    memory_budget: ByteSize | None = None
    reload: bool = False
    drain_s: float = Field(25, ge=0)
    heartbeat_file: Path | None = None

    result_ttl_s: float = Field(600, gt=0)
    retention_s: float = Field(7 * 86400, gt=0)
    history_max_bytes: ByteSize = ByteSize(2 * 2**30)

    webhook_secret: str | None = None
    webhook_allow: Annotated[list[IPv4Network | IPv6Network], NoDecode] = []

    log_level: Literal["debug", "info", "warning", "error"] = "info"
    log_format: Literal["text", "json"] = "text"

    @field_validator("models", "webhook_allow", mode="before")
    @classmethod
    def _split(cls, value: Any) -> Any:
        return value.replace(",", " ").split() if isinstance(value, str) else value

    @field_validator("redis_url")
    @classmethod
    def _sentinels_are_readable(cls, url: str | None) -> str | None:
        sentinel_urls(url or "")
        return url

    @field_validator("webhook_secret")
    @classmethod
    def _is_base64(cls, secret: str | None) -> str | None:
        if secret:
            base64.b64decode(secret.removeprefix("whsec_"), validate=True)
        return secret

    @field_validator("files_url")
    @classmethod
    def _is_folder_or_s3(cls, url: str | None) -> str | None:
        if url is None or url.startswith("s3://"):
            return url
        if "://" in (folder := url.removeprefix("file://")):
            raise ValueError("should be a folder or start with s3://")
        return str(Path(folder).expanduser().resolve())

    @property
    def repository(self) -> str:
        return self.source or "models"

    @property
    def redis(self) -> RedisAccess:
        """The Redis that was set, or else that of a `serve` on this state folder."""
        url = self.redis_url or self._url_in_state_folder()
        if sentinel_urls(url) and not self.sentinel_master:
            raise ConfigError(
                "A sentinel:// URL needs CELERIAC_SENTINEL_MASTER, the name under which the "
                "Sentinels monitor Redis."
            )
        needs_replica = self.durability == "replica"
        return RedisAccess(url, self.sentinel_master, self.sentinel_password, needs_replica)

    def _url_in_state_folder(self) -> str:
        try:
            return (self.state_dir / "redis.url").read_text().strip()
        except OSError:
            raise ConfigError(
                f"No Redis is set, and {self.state_dir} has no redis.url from `celeriac serve`. "
                "Pass --redis-url or set CELERIAC_REDIS_URL."
            ) from None

    @property
    def database(self) -> str:
        return self.database_url or f"sqlite:///{self.state_dir.resolve() / 'history.db'}"

    @property
    def needs_login(self) -> bool:
        """Whether other machines can reach `host`, and `allow_anonymous` is off."""
        try:
            is_loopback = self.host == "localhost" or ip_address(self.host).is_loopback
        except ValueError:
            is_loopback = False
        return not (is_loopback or self.allow_anonymous)

    def environment(self) -> dict[str, str]:
        """The variables that give a child process these settings."""
        return {
            _PREFIX + name.upper(): ",".join(value) if isinstance(value, list) else str(value)
            for name, value in self.model_dump(mode="json", exclude_none=True).items()
        }


def load_settings(**flags: Any) -> Settings:
    """Read the variables, under the flags that were given."""
    try:
        return Settings(**{name: value for name, value in flags.items() if value is not None})
    except ValidationError as error:
        # The values stay out of the message: URLs hold passwords.
        lines = [
            f"{_PREFIX}{str(e['loc'][0]).upper()} or its flag: {e['msg']}" for e in error.errors()
        ]
        raise ConfigError("\n".join(lines)) from None
