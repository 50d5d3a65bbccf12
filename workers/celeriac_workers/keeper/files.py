"""Deletes the files that no job refers to any more, and the uploads that have expired."""

import time

from celeriac._queue import lookup
from celeriac._queue.connection import Connection
from celeriac._queue.files import FileStore, UploadStore, file_id_of, job_of
from celeriac._queue.lookup import Found, Live
from celeriac._sql.batches import Batches
from celeriac._sql.database import Database
from celeriac._sql.files import Files
from celeriac._sql.history import History

# A gateway writes an input, and claims its files, before its job exists.
_UNQUEUED_S = 600.0
# An upload gets its row once all of it has come, however slowly.
_UNLISTED_S = 86400.0


def is_used(name: str, job: Found) -> bool:
    if job is None or isinstance(job, Live):
        return job is not None
    record = job.record
    if name == record.input_file:
        return record.status == "failed"
    return name == record.output_file or file_id_of(name) in {f.id for f in record.output_files}


async def delete_unused_files(redis: Connection, files: FileStore, database: Database) -> bool:
    history, uses = History(database), Files(database)
    await _release_inputs(redis, uses, history)
    for owner, name in files.list():
        # Redis first: a job leaves it only once it is in SQL.
        (job,) = await lookup.read_replicated(redis, [lookup.Query(job_of(name), is_step=True)])
        job = job or history.get(job_of(name))
        if is_used(name, job) or uses.is_used(file_id_of(name)):
            continue
        if job or (files.age_s(owner, name) or 0) > _UNQUEUED_S:
            files.delete(owner, name)
    return False


async def _release_inputs(redis: Connection, files: Files, history: History) -> None:
    """A job needs its input's files until it ends. A failed one keeps them, for a retry."""
    users = files.users("", lookup.CHUNK)
    while users:
        jobs = await lookup.read_replicated(redis, list(map(lookup.Query, users)))
        done = []
        for (job_id, since), found in zip(users.items(), jobs, strict=True):
            if job := found or history.get(job_id):
                is_done = not isinstance(job, Live) and job.record.status != "failed"
            else:
                is_done = time.time() - since > _UNQUEUED_S
            done += [job_id] if is_done else []
        files.release(done)
        users = files.users([*users][-1], lookup.CHUNK)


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
