"""The requests of OpenAI's stored responses. Each is kept for as long as its job is."""

from collections.abc import Sequence

from sqlalchemy import delete, exists, insert, select

from celeriac._sql.database import Database
from celeriac._sql.tables import jobs, responses

_IDS_PER_DELETE = 5000


class Responses:
    def __init__(self, database: Database) -> None:
        self._database = database

    def add(self, job_id: str, request: bytes) -> None:
        with self._database.transaction() as connection:
            connection.execute(
                insert(responses).values(job_id=job_id, size=len(request), request=request)
            )

    def get(self, job_id: str) -> bytes | None:
        with self._database.transaction() as connection:
            request: bytes | None = connection.scalar(
                select(responses.c.request).where(responses.c.job_id == job_id)
            )
        return request

    def delete(self, job_ids: Sequence[str]) -> None:
        for start in range(0, len(job_ids), _IDS_PER_DELETE):
            is_named = responses.c.job_id.in_(job_ids[start : start + _IDS_PER_DELETE])
            with self._database.transaction() as connection:
                connection.execute(delete(responses).where(is_named))

    def outside_history(self) -> list[str]:
        """The ids of their jobs that have not reached the history, or have left it."""
        is_archived = exists().where(jobs.c.id == responses.c.job_id)
        with self._database.transaction() as connection:
            return list(connection.scalars(select(responses.c.job_id).where(~is_archived)))
