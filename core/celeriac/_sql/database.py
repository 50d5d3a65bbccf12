"""Opening the database, and bringing its tables up to date."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import sqlalchemy
from sqlalchemy import exc

from celeriac.errors import ConfigError, StoreUnavailable

TIMEOUT_S = 10.0

_MIGRATION_LOCK = 0x63656C65
_MIGRATION_TIMEOUT_S = 3600.0  # It may index all of the history, or wait for a role that does.


class Database:
    def __init__(self, url: str, timeout_s: float = TIMEOUT_S) -> None:
        """`timeout_s` bounds each statement, and each wait for a connection or a lock."""
        self._timeout_s = timeout_s
        try:
            parsed = sqlalchemy.make_url(url)
        except (exc.ArgumentError, ValueError):
            raise ConfigError(
                "The database URL can't be read. It starts with sqlite:/// or postgresql://."
            ) from None
        self.is_sqlite = parsed.get_backend_name() == "sqlite"
        self._file = Path(parsed.database or "") if self.is_sqlite else None
        if not self.is_sqlite and parsed.get_backend_name() not in ("postgres", "postgresql"):
            raise ConfigError(
                f"The database must be SQLite or PostgreSQL, not {parsed.drivername}."
            )
        try:
            self.engine = sqlalchemy.create_engine(
                parsed if self.is_sqlite else parsed.set(drivername="postgresql+psycopg"),
                connect_args={"timeout": timeout_s} if self.is_sqlite else {"connect_timeout": 3},
                pool_timeout=timeout_s,
                pool_pre_ping=not self.is_sqlite,
                # Errors would otherwise quote jobs' inputs and outputs.
                hide_parameters=True,
            )
        except ImportError:
            raise ConfigError(
                "PostgreSQL needs a driver. In Celeriac's folder, run: pip install '.[postgres]'"
            ) from None
        if self.is_sqlite:
            sqlalchemy.event.listen(self.engine, "connect", _prepare_sqlite)
        else:
            sqlalchemy.event.listen(self.engine, "do_connect", self._connect_to_postgres)

    @contextmanager
    def transaction(self) -> Iterator[sqlalchemy.Connection]:
        """Raises StoreUnavailable when the database is down, locked or not migrated."""
        try:
            with self.engine.begin() as connection:
                yield connection
        except (exc.DBAPIError, exc.TimeoutError) as error:
            raise StoreUnavailable("The database") from error

    @property
    def is_missing(self) -> bool:
        return self._file is not None and not self._file.exists()

    def create_if_missing(self) -> None:
        """A SQLite file that isn't there yet needs no `celeriac migrate` first."""
        if self.is_missing:
            self.migrate()

    def migrate(self) -> None:
        from alembic import command
        from alembic.config import Config
        from alembic.util import CommandError

        if self._file:
            self._file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        config = Config()
        config.set_main_option("script_location", "celeriac_migrations:.")
        with self.transaction() as connection:
            if not self.is_sqlite:
                driver: Any = connection.connection.driver_connection
                driver.timeout_s = _MIGRATION_TIMEOUT_S
                connection.detach()  # So that no later call gets that timeout.
            # Roles that start together may all migrate. Both locks end with the transaction.
            connection.exec_driver_sql(
                "BEGIN IMMEDIATE"
                if self.is_sqlite
                else f"SELECT pg_advisory_xact_lock({_MIGRATION_LOCK})"
            )
            config.attributes["connection"] = connection
            try:
                command.upgrade(config, "head")
            except CommandError as error:
                raise ConfigError(
                    f"The database was written by a later Celeriac: {error}"
                ) from None

    def _connect_to_postgres(self, _dialect: Any, _record: Any, words: Any, options: Any) -> Any:
        from celeriac._sql.postgres import TimedConnection

        connection = TimedConnection.connect(*words, **options)
        connection.timeout_s = self._timeout_s
        return connection


def _prepare_sqlite(connection: Any, _record: Any) -> None:
    # Gateways read while the keeper writes, and an archived job must survive a power cut.
    connection.execute("PRAGMA journal_mode=WAL")
    connection.execute("PRAGMA synchronous=FULL")
