"""What is known of uploaded files, and of the files that batches make."""

import time

import msgspec
from sqlalchemy import delete, insert, select, update

from celeriac._jobs import new_job_id
from celeriac._sql.database import Database
from celeriac._sql.pages import Paging, owned_by, page_of
from celeriac._sql.tables import batches, files

_IS_READ = files.c.id.in_(select(batches.c.input_file_id).where(batches.c.ended_at.is_(None)))


class File(msgspec.Struct, frozen=True):
    id: str
    caller: str | None
    filename: str
    purpose: str
    size: int
    created_at: float
    expires_at: float


def new_file_id() -> str:
    return "file-" + new_job_id().replace("-", "")


class Files:
    """A `caller` of None stands for all callers."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def add(self, file: File) -> None:
        with self._database.transaction() as connection:
            connection.execute(insert(files), msgspec.structs.asdict(file))

    def get(self, file_id: str, caller: str | None) -> File | None:
        query = owned_by(files, caller).where(
            files.c.id == file_id, files.c.expires_at > time.time()
        )
        with self._database.transaction() as connection:
            row = connection.execute(query).mappings().first()
        return File(**row) if row else None

    def page(self, caller: str | None, purpose: str, paging: Paging) -> list[File]:
        query = page_of(files, caller, paging).where(files.c.expires_at > time.time())
        query = query.where(files.c.purpose == purpose) if purpose else query
        with self._database.transaction() as connection:
            return [File(**row) for row in connection.execute(query).mappings()]

    def ids(self) -> set[str]:
        with self._database.transaction() as connection:
            return set(connection.scalars(select(files.c.id)))

    def remove(self, file_id: str) -> bool:
        """Hides a file at once. Says whether its content may go too, since no batch reads it."""
        with self._database.transaction() as connection:
            connection.execute(update(files).where(files.c.id == file_id).values(expires_at=0))
            unread = delete(files).where(files.c.id == file_id, ~_IS_READ)
            return bool(connection.execute(unread).rowcount)

    def remove_expired(self) -> list[tuple[str | None, str]]:
        """Gives the owners and ids of the files whose content may go."""
        expired = delete(files).where(files.c.expires_at <= time.time(), ~_IS_READ)
        with self._database.transaction() as connection:
            rows = connection.execute(expired.returning(files.c.caller, files.c.id))
            return [(row.caller, row.id) for row in rows]
