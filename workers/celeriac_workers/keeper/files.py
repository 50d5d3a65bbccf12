"""Deletes the files that no job refers to any more."""

from celeriac._queue import lookup
from celeriac._queue.connection import Connection
from celeriac._queue.files import FileStore, job_of
from celeriac._queue.lookup import Found, Live
from celeriac._sql.history import History

# A gateway writes an input before its job exists.
_UNQUEUED_S = 600.0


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
