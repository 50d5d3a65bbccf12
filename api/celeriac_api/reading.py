"""Reads requests by hand: FastAPI's body models cost as much as the rest of a job's path."""

import re
from codecs import BOM_UTF8
from functools import lru_cache, partial
from typing import Annotated, Any

import msgspec
from fastapi import Request
from starlette.datastructures import QueryParams

from celeriac._jobs import Priority
from celeriac._json_limits import MAX_JSON_BYTES, check_structure, parsed_bytes
from celeriac._manifest import MAX_DEADLINE_S
from celeriac._queue.submissions import Submission
from celeriac.errors import InvalidRequest, TooLarge
from celeriac_api.bodies import header, receive_body
from celeriac_api.budget import Reservation, reservation_of

MAX_BODY_BYTES = MAX_JSON_BYTES
MAX_METADATA_BYTES = 4096
MAX_WAIT_S = 300
_MAX_IDEMPOTENCY_KEY_LENGTH = 255
_PREFER_WAIT = re.compile(
    r'(?:^|,)\s*wait\s*=\s*"?([0-9]{1,9}(?:\.[0-9]+)?)"?\s*(?:[,;]|$)', re.IGNORECASE
)
_SEND_FILES = "Send a file as a form (curl -F input=@PATH), or as a Path in the Python client."
_TEXT_FIELDS = ("priority", "webhook")
_NEGLIGIBLE_BYTES = 1024
_NO_INPUT = msgspec.Raw()


class JobRequest(msgspec.Struct, forbid_unknown_fields=True):
    """A job to queue. Only `input` is required."""

    input: msgspec.Raw
    params: dict[str, Any] | None = None
    priority: Priority | None = None
    deadline_s: Annotated[float, msgspec.Meta(gt=0, le=MAX_DEADLINE_S)] | None = None
    webhook: Annotated[str, msgspec.Meta(max_length=2048)] | None = None
    metadata: dict[str, Any] | None = None
    stream: Annotated[bool, msgspec.Meta(description="Answer with the job's events.")] = False


_any_decoder = msgspec.json.Decoder()
_job_decoder = msgspec.json.Decoder(JobRequest)


async def read_body(request: Request) -> bytes:
    """For a route that parses all of the body, and keeps the objects until it answers."""
    body = await receive_body(request)
    reservation_of(request).add(parsed_bytes(body))
    await reservation_of(request).take_turn()
    return body


def parse_json(body: bytes, decoder: msgspec.json.Decoder[Any] = _any_decoder) -> Any:
    check_structure(body)
    try:
        if not body.isascii():  # msgspec doesn't check the text in a `Raw`.
            body.decode()
        return decoder.decode(body.removeprefix(BOM_UTF8))
    except ValueError as error:
        raise InvalidRequest(f"The body can't be read: {error}") from None


def is_form(request: Request) -> bool:
    return (header(request, b"content-type") or "")[:10].lower() == "multipart/"


async def read_submission(request: Request) -> Submission:
    try:
        body = await receive_body(request)
    except TooLarge as error:
        raise TooLarge(f"{error} As JSON, bytes grow by a third. {_SEND_FILES}") from None
    try:
        job: JobRequest = parse_json(body, _job_decoder)
        submission = _submission(request, job)
        if len(body) > _NEGLIGIBLE_BYTES:
            reservation = reservation_of(request)
            # The input stays text, but params become objects.
            reservation.add(parsed_bytes(msgspec.json.encode(job.params)))
            submission.on_stored = partial(_free_body, reservation)
            await reservation.take_turn()
        return submission
    except InvalidRequest:
        if body.removeprefix(BOM_UTF8).lstrip().startswith((b"{", b"[")):
            raise
    raise InvalidRequest(f'The body must be JSON such as {{"input": "text"}}. {_SEND_FILES}')


def form_submission(request: Request, input: msgspec.Raw, fields: dict[str, str]) -> Submission:
    """A form has the members of a JSON request as its fields. Those that aren't text are JSON."""
    members: dict[str, Any] = {"input": input}
    for name, text in fields.items():
        is_json = name in JobRequest.__struct_fields__ and name not in _TEXT_FIELDS
        try:
            members[name] = parse_json(text.encode()) if is_json else text
        except InvalidRequest as error:
            raise InvalidRequest(f"The form's '{name}' must be JSON. {error}") from None
    return _submission(request, parse_json(msgspec.json.encode(members), _job_decoder))


def _submission(request: Request, job: JobRequest) -> Submission:
    if job.metadata and len(msgspec.json.encode(job.metadata)) > MAX_METADATA_BYTES:
        raise TooLarge(f"metadata is larger than the limit of {MAX_METADATA_BYTES} bytes of JSON.")
    return Submission(
        model=request.path_params["model"],
        input=job.input,
        params=job.params or {},
        priority=job.priority,
        deadline_s=job.deadline_s,
        webhook=job.webhook,
        metadata=job.metadata,
        idempotency_key=_idempotency_key(request),
        streamed=job.stream,
        takes_file=True,
    )


def _free_body(reservation: Reservation, submission: Submission) -> None:
    """So that a caller who waits for a job holds no part of the budget."""
    submission.input, submission.params = _NO_INPUT, {}
    reservation.resize(0)


def wait_s_of(request: Request, default: float) -> float:
    text = _wait_s_text(request.scope["query_string"])
    try:
        wait_s = default if text is None else float(text)
    except ValueError:
        wait_s = -1
    if not 0 <= wait_s <= MAX_WAIT_S:
        raise InvalidRequest(f"wait_s must be a number of seconds from 0 to {MAX_WAIT_S}.")
    return wait_s


def preferred_wait_s(request: Request) -> float | None:
    """The `wait` of RFC 7240. A preference is a wish, so one that is too long is cut."""
    preference = _PREFER_WAIT.search(",".join(request.headers.getlist("prefer")))
    return min(float(preference[1]), MAX_WAIT_S) if preference else None


@lru_cache(maxsize=16)  # A client sends the same query with every request.
def _wait_s_text(query: bytes) -> str | None:
    return QueryParams(query).get("wait_s")


def _idempotency_key(request: Request) -> str | None:
    text = header(request, b"idempotency-key")
    if text is None:
        return None
    key = text.strip('"')
    if not 0 < len(key) <= _MAX_IDEMPOTENCY_KEY_LENGTH:
        raise InvalidRequest(
            f"Idempotency-Key must have 1 to {_MAX_IDEMPOTENCY_KEY_LENGTH} characters."
        )
    return key
