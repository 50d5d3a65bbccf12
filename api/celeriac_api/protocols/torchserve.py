"""TorchServe's inference API."""

import re
from collections.abc import AsyncGenerator
from contextlib import suppress
from typing import Any
from urllib.parse import parse_qsl

from fastapi import APIRouter, Request, Response
from python_multipart.multipart import parse_options_header
from starlette.formparsers import MultiPartException, MultiPartParser

from celeriac import _values as values
from celeriac.errors import CeleriacError, InvalidRequest, StoreUnavailable
from celeriac_api.answers import Health, json_response
from celeriac_api.gateway import gateway_of
from celeriac_api.problems import TorchServeError
from celeriac_api.protocols.described import route
from celeriac_api.protocols.model_metadata import CUSTOM, TABULAR, metadata_of
from celeriac_api.protocols.running import Work, run
from celeriac_api.reading import MAX_BODY_BYTES, parse_json, read_body

router = APIRouter(tags=["TorchServe"])

_MAX_FIELDS = 1000
_URLENCODED = "application/x-www-form-urlencoded"
_FIELDS = re.compile(rb"[\w.%+-]+=[!-~]*")
# Python's other codecs include some that take quadratic time.
_CHARSETS = re.compile(r"utf-?(8|16)(le|be)?|(us-)?ascii|iso-8859-\d+|windows-125\d", re.IGNORECASE)
_TAKE_LISTS = ("text-classification", "embedding", "transformers")
_DEFAULT_VERSION = "1.0"
_NO_SNIFFING = {"X-Content-Type-Options": "nosniff"}


@router.get(**route("/ping", Health, Health))
async def ping(request: Request) -> Response:
    """Healthy while jobs are accepted, workers or not."""
    try:
        await gateway_of(request).producer.read_cluster()
    except StoreUnavailable:
        return json_response(Health("Unhealthy"), 500)
    return json_response(Health("Healthy"))


async def torchserve_predict(request: Request) -> Response:
    """Run a model or a pipeline on JSON, text, bytes or a form. The query holds its params."""
    name, version = request.path_params["model"], request.path_params.get("version")
    listing = (await metadata_of(request, name)).listing
    if version and (listing.versions or version != _DEFAULT_VERSION):
        listing = (await metadata_of(request, name, version)).listing

    input = await _content(request, await read_body(request), listing.acts_as)
    params = {key: _param(text) for key, text in request.query_params.items() if key != "wait_s"}
    (output,) = await run(request, listing.name, [Work(input, params)])
    match values.decode(output):
        case str(text):
            return Response(text, media_type="text/plain", headers=_NO_SNIFFING)
        case bytes(data):
            return Response(data, media_type="application/octet-stream", headers=_NO_SNIFFING)
    return json_response(output)


_BODIES = {"application/json": Any, "text/plain": str, "application/octet-stream": str}
for _path in ("/predictions/{model}", "/predictions/{model}/{version}", "/wfpredict/{model}"):
    _route = route(_path, Any, TorchServeError, _BODIES, waits=True)
    router.post(**_route)(torchserve_predict)
    router.put(**_route)(torchserve_predict)


async def _content(request: Request, body: bytes, runtime: str) -> Any:
    kind, options = parse_options_header(request.headers.get("content-type"))
    media_type = kind.decode("latin-1").lower()
    if media_type == "application/json" or media_type.endswith("+json"):
        return parse_json(body)
    if media_type == "multipart/form-data":
        return _from_form(await _multipart(request, body), runtime)
    if media_type == _URLENCODED and _FIELDS.fullmatch(body):
        return _from_form(_urlencoded(body), runtime)
    if media_type.startswith("text/"):
        return _for_runtime(
            _text(body, options.get(b"charset", b"utf-8").decode("latin-1")), runtime
        )
    # `curl -T` states no type, and `curl -d` calls everything a form.
    if media_type in ("", _URLENCODED) and runtime not in TABULAR:
        with suppress(CeleriacError):
            value = parse_json(body)
            if runtime in CUSTOM or isinstance(value, dict | str) or _is_list_for(runtime, value):
                return value
    return _for_runtime(body, runtime)


def _is_list_for(runtime: str, value: Any) -> bool:
    is_list = isinstance(value, list) and all(isinstance(item, dict | str) for item in value)
    return is_list and runtime in _TAKE_LISTS


def _for_runtime(content: str | bytes, runtime: str) -> Any:
    """A built-in runtime takes text, JSON or media, however it was labelled."""
    if runtime in TABULAR or runtime == "rerank":
        return parse_json(content.encode() if isinstance(content, str) else content)
    if runtime in (*CUSTOM, "speech-to-text") or isinstance(content, str):
        return content
    try:
        return _text(content, "utf-8")
    except InvalidRequest:
        if runtime == "transformers":  # Images and recordings are not valid UTF-8.
            return content
        raise


def _from_form(fields: list[tuple[str, str | bytes]], runtime: str) -> Any:
    form = dict(fields)
    if len(form) < len(fields):
        raise InvalidRequest("Each field of a form needs a name of its own.")
    if len(form) == 1 and (runtime not in CUSTOM or form.keys() <= {"data", "body"}):
        return _for_runtime(fields[0][1], runtime)
    return form


async def _multipart(request: Request, body: bytes) -> list[tuple[str, str | bytes]]:
    async def stream() -> AsyncGenerator[bytes, None]:
        yield body

    parser = MultiPartParser(
        request.headers,
        stream(),
        max_files=_MAX_FIELDS,
        max_fields=_MAX_FIELDS,
        max_part_size=MAX_BODY_BYTES,
    )
    try:
        form = await parser.parse()
    except (MultiPartException, ValueError) as error:
        raise InvalidRequest(f"The form can't be read: {error}") from None
    try:
        if not form:
            raise InvalidRequest("The form has no whole field.")
        return [
            (name, field if isinstance(field, str) else await field.read())
            for name, field in form.multi_items()
        ]
    finally:
        await form.close()


def _urlencoded(body: bytes) -> list[tuple[str, str | bytes]]:
    try:
        return list(
            parse_qsl(
                body.decode(), keep_blank_values=True, errors="strict", max_num_fields=_MAX_FIELDS
            )
        )
    except ValueError as error:
        raise InvalidRequest(f"The form can't be read: {error}") from None


def _text(data: bytes, charset: str) -> str:
    if _CHARSETS.fullmatch(charset):
        with suppress(LookupError, ValueError):
            return data.decode(charset).removeprefix("\N{BYTE ORDER MARK}")
    raise InvalidRequest(f"The body can't be read as text in {charset!r:.60}. Send UTF-8.")


def _param(text: str) -> Any:
    try:
        return parse_json(text.encode())
    except InvalidRequest:
        return text
