"""Jobs as HTTP responses. An output in the file store is streamed into its place in the JSON."""

import secrets
from collections.abc import AsyncIterator, Iterator, Sequence

import msgspec
from fastapi import Response
from fastapi.responses import StreamingResponse

from celeriac._cluster import Cluster
from celeriac._eta import progress_eta_s, queued_eta_s, running_eta_s
from celeriac._jobs import Ended, Job, Record, document
from celeriac._queue.files import FileStore
from celeriac._queue.lookup import Live
from celeriac._queue.producer import Producer
from celeriac.errors import StoreUnavailable
from celeriac_api.answers import JobPage, json_response

# Stands for a file's content until the document has been encoded. No caller can know it.
_GAP = f'"{secrets.token_hex(16)}"'.encode()


def describe(job: Live | Ended, cluster: Cluster) -> Job:
    record = job.record
    if isinstance(job, Ended):
        return document(record, msgspec.Raw(_GAP) if record.output_file else job.output)
    backlog, position, eta_s = job.place.backlog, job.place.position, None
    if record.started_at and record.progress and record.progress.fraction:
        eta_s = progress_eta_s(job.now - record.started_at, record.progress.fraction)
    elif record.started_at and (supply := cluster.running_supply(record.model)):
        size, elapsed_s = record.batch_size or 1, job.now - record.started_at
        eta_s = running_eta_s(supply, backlog, size, elapsed_s, record.demand)
    elif supply := cluster.supply(record.model):
        eta_s = queued_eta_s(supply, backlog, position, record.demand, record.level)
    return document(record, position=position, eta_s=eta_s)


async def job_response(producer: Producer, job: Live | Ended, status: int = 200) -> Response:
    headers = {"Location": f"/v1/jobs/{job.record.id}"} if status == 202 else None
    response = json_response(describe(job, producer.cluster), status, headers)
    return (
        await _with_files(producer.files, response, [job]) if job.record.output_file else response
    )


async def page_response(
    producer: Producer, jobs: Sequence[Live | Ended], cursor: str | None
) -> Response:
    page = JobPage([describe(job, producer.cluster) for job in jobs], cursor)
    return await _with_files(producer.files, json_response(page), jobs)


async def _with_files(
    files: FileStore | None, response: Response, jobs: Sequence[Live | Ended]
) -> Response:
    records = [job.record for job in jobs if job.record.output_file]
    if not records:
        return response
    length = len(response.body) + sum(record.output_size - len(_GAP) for record in records)
    response.headers["Content-Length"] = str(length)
    body = await with_outputs(files, bytes(response.body), records)
    return StreamingResponse(body, response.status_code, response.headers)


async def with_outputs(
    files: FileStore | None, text: bytes, records: list[Record]
) -> AsyncIterator[bytes]:
    """The chunks of `text`, which describes these jobs, with their output files in their places."""
    # While an error can still be answered.
    if files is None or not await files.call(_are_there, files, records):
        raise StoreUnavailable("The file store that has the output")
    *parts, last = text.split(_GAP)

    def chunks() -> Iterator[bytes]:
        for part, record in zip(parts, records, strict=True):
            yield part
            yield from files.read(record.caller, record.output_file or "")
        yield last

    return files.stream(chunks())


def _are_there(files: FileStore, records: list[Record]) -> bool:
    return all(files.age_s(r.caller, r.output_file or "") is not None for r in records)
