"""Reads a form with one file as it arrives. Starlette's own would first copy the file to disk."""

from collections.abc import AsyncIterator
from typing import Any

from fastapi import Request
from pydantic import ByteSize
from python_multipart import MultipartParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import parse_options_header

from celeriac.errors import InvalidRequest, TooLarge
from celeriac_api.budget import reservation_of

_MAX_OTHER_BYTES = 64 * 1024
"""For all of a form but its file's content."""
_CHUNK_BYTES = 2**20


class Form:
    """`fields` and `filename` are complete once `content` has been read to its end."""

    def __init__(self, request: Request, file_field: str, max_file_bytes: int) -> None:
        self.fields: dict[str, str] = {}
        """Of a repeated field, the last value."""
        self.filename: str | None = None
        self.file_field = file_field
        self._request = request
        self._pairs: list[tuple[str, str]] = []
        self._max_file_bytes = max_file_bytes
        self._header, self._value, self._unread = bytearray(), bytearray(), bytearray()
        self._disposition: dict[bytes, bytes] = {}
        self._file_bytes = 0
        self._has_ended = False
        media_type, options = parse_options_header(request.headers.get("content-type"))
        if media_type.lower() != b"multipart/form-data" or not options.get(b"boundary"):
            raise InvalidRequest(f"Send multipart/form-data, as curl -F {file_field}=@PATH does.")
        self._boundary = options[b"boundary"]
        self._check_size(int(request.headers.get("content-length", 0)) - _MAX_OTHER_BYTES)

    def values(self, name: str) -> list[str]:
        return [value for field, value in self._pairs if field == name]

    async def content(self) -> AsyncIterator[bytes]:
        received = 0
        try:
            parser = MultipartParser(self._boundary, self._callbacks())
            async for data in self._request.stream():
                parser.write(data)
                self._check_size(self._file_bytes)
                if (received := received + len(data)) > self._file_bytes + _MAX_OTHER_BYTES:
                    raise TooLarge(
                        f"The form has over 64 KiB beside its '{self.file_field}'. "
                        f"A file goes in that field, as with curl -F {self.file_field}=@PATH."
                    )
                if len(self._unread) >= _CHUNK_BYTES:
                    yield bytes(self._unread)
                    self._unread.clear()
                await reservation_of(self._request).budget.pace()
        except FormParserError as error:
            raise InvalidRequest(f"The form can't be read: {error}") from None
        if not self._has_ended:
            raise InvalidRequest("The form ends before its last boundary.")
        last, self._unread = bytes(self._unread), bytearray()  # The form outlasts the upload.
        yield last

    def _check_size(self, file_bytes: int) -> None:
        if file_bytes > self._max_file_bytes:
            limit = ByteSize(self._max_file_bytes).human_readable(separator=" ")
            raise TooLarge(f"The file is larger than {limit} (CELERIAC_MAX_FILE_BYTES).")

    def _callbacks(self) -> Any:
        return {
            "on_header_field": lambda data, start, end: self._header.extend(data[start:end]),
            "on_header_value": lambda data, start, end: self._value.extend(data[start:end]),
            "on_header_end": self._end_header,
            "on_headers_finished": self._begin_content,
            "on_part_data": self._add_content,
            "on_part_end": self._end_part,
            "on_end": self._end,
        }

    @property
    def _name(self) -> str:
        return self._disposition.get(b"name", b"").decode(errors="replace")

    def _end_header(self) -> None:
        if self._header.lower() == b"content-disposition":
            _, self._disposition = parse_options_header(bytes(self._value))
        self._header.clear()
        self._value.clear()

    def _begin_content(self) -> None:
        if self._name == self.file_field:
            if self.filename is not None:
                raise InvalidRequest(f"The form has more than one '{self.file_field}'.")
            # As `curl -F file=PATH` sends it, with the path for the content.
            if b"filename" not in self._disposition:
                raise InvalidRequest(f"'{self.file_field}' is not a file. With curl, write @PATH.")
            self.filename = self._disposition[b"filename"].decode(errors="replace")

    def _add_content(self, data: bytes, start: int, end: int) -> None:
        if self._name == self.file_field:
            self._unread += data[start:end]
            self._file_bytes += end - start
        else:
            self._value += data[start:end]

    def _end_part(self) -> None:
        if self._name != self.file_field:
            try:
                self.fields[self._name] = self._value.decode()
            except UnicodeError:
                message = f"{self._name!r:.80} is not text. Send a file as '{self.file_field}'."
                raise InvalidRequest(message) from None
            self._pairs.append((self._name, self.fields[self._name]))
        self._value.clear()
        self._disposition = {}

    def _end(self) -> None:
        self._has_ended = True
