"""What is known of uploaded files, and of the files that batches make."""

import time
from collections.abc import Sequence

import msgspec
from sqlalchemy import ColumnElement, delete, exists, func, insert, select, update

from celeriac._jobs import new_job_id
from celeriac._sql.database import Database
from celeriac._sql.pages import Paging, owned_by, page_of
from celeriac._sql.tables import batches, file_uses, files

JOB_INPUT = "job_input"
"""The purpose of a file that is sent for one job."""
# Such a file outlives its job by a little, since a client that lost the answer sends the job again.
_RESEND_S = 300.0

_IS_BATCH_INPUT = files.c.id.in_(
    select(batches.c.input_file_id).where(batches.c.ended_at.is_(None))
)
_IS_USED = exists().where(file_uses.c.file_id == files.c.id)


class File(msgspec.Struct, frozen=True):
    id: str
    caller: str | None
    filename: str
    purpose: str
    size: int
    created_at: float
    expires_at: float
    digest: str = ""


def new_file_id() -> str:
    return "file-" + new_job_id().replace("-", "")


class Files:
    """A `caller` of None stands for all callers."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def add(self, file: File) -> None:
        with self._database.transaction() as connection:
            connection.execute(insert(files), msgspec.structs.asdict(file))

    def get_many(self, ids: Sequence[str], caller: str | None) -> list[File]:
        """Leaves out those that are unknown."""
        query = owned_by(files, caller).where(files.c.id.in_(ids), _is_visible())
        with self._database.transaction() as connection:
            return [File(**row) for row in connection.execute(query).mappings()]

    def page(self, caller: str | None, purpose: str, paging: Paging) -> list[File]:
        query = page_of(files, caller, paging).where(_is_visible())
        query = query.where(files.c.purpose == purpose) if purpose else query
        with self._database.transaction() as connection:
            return [File(**row) for row in connection.execute(query).mappings()]

    def ids(self) -> set[str]:
        with self._database.transaction() as connection:
            return set(connection.scalars(select(files.c.id)))

    def remove(self, file_id: str) -> bool:
        """Hides a file at once. Says whether its content may go too, as nothing needs it."""
        with self._database.transaction() as connection:
            connection.execute(update(files).where(files.c.id == file_id).values(expires_at=0))
            unused = delete(files).where(files.c.id == file_id, ~_IS_BATCH_INPUT, ~_IS_USED)
            return bool(connection.execute(unused).rowcount)

    def remove_expired(self) -> list[tuple[str | None, str]]:
        """Gives the owners and ids of the files whose content may go."""
        expired = delete(files).where(
            files.c.expires_at <= time.time(), ~_IS_BATCH_INPUT, ~_IS_USED
        )
        with self._database.transaction() as connection:
            rows = connection.execute(expired.returning(files.c.caller, files.c.id))
            return [(row.caller, row.id) for row in rows]

    def use(self, ids: Sequence[str], job_id: str) -> None:
        """Keep these files, uploaded or made by jobs, until `release`."""
        rows = [{"file_id": id, "job_id": job_id, "created_at": time.time()} for id in ids]
        until = time.time() + _RESEND_S
        is_job_input = (
            files.c.id.in_(ids) & (files.c.purpose == JOB_INPUT) & (files.c.expires_at > until)
        )
        with self._database.transaction() as connection:
            connection.execute(insert(file_uses), rows)
            connection.execute(update(files).where(is_job_input).values(expires_at=until))

    def is_used(self, file_id: str) -> bool:
        with self._database.transaction() as connection:
            return bool(connection.scalar(select(exists().where(file_uses.c.file_id == file_id))))

    def users(self, after: str, limit: int) -> dict[str, float]:
        """The next jobs that use files, in the order of their ids, each with the time it began."""
        job_id = file_uses.c.job_id
        query = select(job_id, func.max(file_uses.c.created_at)).where(job_id > after)
        with self._database.transaction() as connection:
            rows = connection.execute(query.group_by(job_id).order_by(job_id).limit(limit))
            return {row[0]: row[1] for row in rows}

    def release(self, job_ids: Sequence[str]) -> None:
        with self._database.transaction() as connection:
            connection.execute(delete(file_uses).where(file_uses.c.job_id.in_(job_ids)))

    def discard(self, file_id: str) -> None:
        """Forget a file that was sent for one job, which was not queued."""
        with self._database.transaction() as connection:
            connection.execute(delete(file_uses).where(file_uses.c.file_id == file_id))
            connection.execute(delete(files).where(files.c.id == file_id))


def _is_visible() -> ColumnElement[bool]:
    """A job that needs a file puts off its expiry, but not its deletion."""
    return (files.c.expires_at > time.time()) | ((files.c.expires_at > 0) & _IS_USED)
