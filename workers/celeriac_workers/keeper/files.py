"""Deletes the files that no job refers to any more, and the uploads that have expired."""

import time

from celeriac._queue import lookup
from celeriac._queue.connection import Connection
from celeriac._queue.files import FileStore, UploadStore, job_of
from celeriac._queue.lookup import Found, Live
from celeriac._sql.batches import Batches
from celeriac._sql.database import Database
from celeriac._sql.files import Files
from celeriac._sql.history import History

# A gateway writes an input before its job exists.
_UNQUEUED_S = 600.0
# An upload gets its row once all of it has come, however slowly.
_UNLISTED_S = 86400.0


def is_used(name: str, job: Found) -> bool:
    if job is None or isinstance(job, Live):
        return job is not None
    record = job.record
    return name == record.output_file or (name == record.input_file and record.status == "failed")


async def delete_unused_files(redis: Connection, files: FileStore, history: History) -> bool:
    for owner, name in files.list():
        # Redis first: a job leaves it only once it is in SQL.
        (job,) = await lookup.read(redis, [lookup.Query(job_of(name))])
        job = job or history.get(job_of(name))
        if not is_used(name, job) and (job or (files.age_s(owner, name) or 0) > _UNQUEUED_S):
            files.delete(owner, name)
    return False


async def delete_expired(uploads: UploadStore, database: Database, retention_s: float) -> bool:
    files = Files(database)
    Batches(database).trim(ended_before=time.time() - retention_s)
    for owner, file_id in files.remove_expired():
        uploads.delete(owner, file_id)
    # What a process left when it died, or could not delete.
    stored = uploads.list()
    listed = files.ids()
    for owner, file_id in stored:
        if file_id not in listed and (uploads.age_s(owner, file_id) or 0) > _UNLISTED_S:
            uploads.delete(owner, file_id)
    return False
