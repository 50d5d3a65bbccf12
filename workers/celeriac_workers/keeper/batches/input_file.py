"""Reads a batch's input file, and finds what is wrong with it as a whole. Pure."""

import io
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any

import msgspec

from celeriac._cluster import ModelSpec
from celeriac._json_limits import MAX_JSON_BYTES, check_structure
from celeriac._openai import find_model
from celeriac._rows import BadFile, BadRow, decode_row, json_lines, text_lines
from celeriac.errors import CeleriacError

MAX_LINES = 50_000
MAX_EMBEDDING_INPUTS = 50_000
_MAX_MISTAKES = 100


class Mistake(msgspec.Struct):
    """An entry of a batch's `errors`."""

    code: str
    message: str
    line: int | None = None
    param: str | None = None


class InvalidFile(Exception):
    def __init__(self, *mistakes: Mistake) -> None:
        self.mistakes = mistakes


@dataclass(frozen=True, slots=True)
class Line:
    number: int
    custom_id: str | None = None
    body: Any = None
    mistake: Mistake | None = None
    """Why it is no request at all."""


class _Request(msgspec.Struct):
    custom_id: str
    method: str
    url: str
    body: dict[str, Any]


def read_lines(chunks: Iterable[bytes], endpoint: str, skip: int = 0) -> Iterator[Line]:
    lines = json_lines(text_lines(io.BufferedReader(_Chunks(iter(chunks)))))
    try:
        for number, text in islice(lines, skip, None):
            yield _read_line(number, text, endpoint)
    except BadFile as error:
        raise InvalidFile(Mistake("invalid_file", f"The file can't be read. {error}")) from None
    except FileNotFoundError:
        message = "The keeper can't find the input file. Check its CELERIAC_FILES_URL."
        raise InvalidFile(Mistake("file_not_found", message)) from None


def validate(
    lines: Iterable[Line], endpoint: str, specs: Mapping[str, ModelSpec]
) -> tuple[ModelSpec, int]:
    """Gives the model and the count of lines.

    A fault in one line is left to fail that line. Only a fault between lines fails the file, or
    there being no line to run.
    """
    total, inputs, spec = 0, 0, None
    first_with_id: dict[str | None, int] = {}
    alone: list[Mistake] = []
    between: list[Mistake] = []
    for total, line in enumerate(lines, 1):
        inputs += _embedding_inputs(line) if endpoint == "/v1/embeddings" else 0
        if total > MAX_LINES:
            raise _too_many(MAX_LINES, "lines", line)
        if inputs > MAX_EMBEDDING_INPUTS:
            raise _too_many(MAX_EMBEDDING_INPUTS, "embedding inputs", line)
        first = first_with_id.setdefault(line.custom_id, line.number)
        if first != line.number and line.custom_id is not None:
            message = f"Lines {first} and {line.number} have the same custom_id."
            between.append(Mistake("duplicate_custom_id", message, line.number, "custom_id"))
        named = line.mistake or _model_of(line, specs)
        if isinstance(named, Mistake):
            alone.append(named)
        elif named != (spec := spec or named):
            message = f"Line {line.number} names {named.name}, and this batch is for {spec.name}."
            between.append(Mistake("mismatched_model", message, line.number, "body.model"))
    if not total:
        raise InvalidFile(Mistake("empty_file", "The file has no lines."))
    if between or spec is None:
        raise InvalidFile(*(between or alone)[:_MAX_MISTAKES])
    return spec, total


def _read_line(number: int, text: str, endpoint: str) -> Line:
    value = _decoded(number, text)
    if isinstance(value, BadRow):
        return Line(number, mistake=Mistake("invalid_json_line", str(value), number))
    try:
        request = msgspec.convert(value, _Request)
    except msgspec.ValidationError as error:
        given = value.get("custom_id") if isinstance(value, dict) else None
        mistake = Mistake("invalid_request", f"Line {number} is not a request: {error}", number)
        return Line(number, given if isinstance(given, str) else None, mistake=mistake)
    for name, given, needed in (("method", request.method, "POST"), ("url", request.url, endpoint)):
        if given != needed:
            message = f"Line {number} has the {name} {given!r:.80}, and this batch needs {needed}."
            mistake = Mistake(f"invalid_{name}", message, number, name)
            return Line(number, request.custom_id, mistake=mistake)
    return Line(number, request.custom_id, request.body)


def _decoded(number: int, text: str) -> Any:
    encoded = text.encode(errors="surrogateescape")
    if len(encoded) > MAX_JSON_BYTES:
        return BadRow(number, f"is larger than the limit of {MAX_JSON_BYTES >> 20} MiB")
    try:
        check_structure(encoded)
    except CeleriacError as error:
        return BadRow(number, f"can't be read: {str(error).removesuffix('.')}")
    return decode_row(number, text)


def _model_of(line: Line, specs: Mapping[str, ModelSpec]) -> ModelSpec | Mistake:
    name = line.body.get("model")
    if not isinstance(name, str):
        message = f"The body of line {line.number} names no model."
        return Mistake("invalid_request", message, line.number, "body.model")
    try:
        return find_model(name, specs)
    except CeleriacError as error:
        return Mistake("model_not_found", str(error), line.number, "body.model")


def _embedding_inputs(line: Line) -> int:
    given = line.body.get("input") if line.body else None
    return len(given) if isinstance(given, list) else 1


def _too_many(limit: int, noun: str, line: Line) -> InvalidFile:
    message = f"A batch may have up to {limit:,} {noun}. Split the file."
    return InvalidFile(Mistake("too_many_tasks", message, line.number))


class _Chunks(io.RawIOBase):
    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = chunks
        self._unread = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._unread = self._unread or memoryview(next(self._chunks, b""))
        taken, self._unread = self._unread[: len(buffer)], self._unread[len(buffer) :]
        buffer[: len(taken)] = taken
        return len(taken)
