"""Files to and from a gateway, streamed."""

import asyncio
import re
import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote

import aiohttp
import msgspec

from celeriac import _values as values
from celeriac._client.connection import Connection
from celeriac._client.errors import read_answer
from celeriac._client.retries import RetryPolicy
from celeriac.errors import InvalidInput, InvalidRequest

FileReference = Mapping[str, str]
"""`{"$file": ID}`."""

# The hour is for the job's other files to arrive. Its job then decides how long a file stays.
_JOB_INPUT = {
    "purpose": "job_input",
    "expires_after[anchor]": "created_at",
    "expires_after[seconds]": "3600",
}
# An upload's time limit grows with its size, by this rate.
_SLOWEST_BYTES_PER_S = 20_000


class _Uploaded(msgspec.Struct):
    id: str


class Placeholders(dict[Path, str]):
    """The paths in a value that is being encoded, each with a text that stands for its id."""

    def convert(self, value: Any) -> Any:
        if not isinstance(value, Path):
            return value
        return values.file_reference(self.setdefault(value, secrets.token_hex(16)))

    async def fill_in(self, body: bytes, connection: Connection, policy: RetryPolicy) -> bytes:
        """Upload each file once, however often its job must then be sent."""
        for path, placeholder in self.items():
            file_id = await upload(connection, policy, path, _JOB_INPUT)
            body = body.replace(f'"{placeholder}"'.encode(), msgspec.json.encode(file_id))
        return body


async def upload(
    connection: Connection, policy: RetryPolicy, path: Path, fields: Mapping[str, str]
) -> str:
    """Gives the file's id. A try whose answer was lost leaves a copy, which expires."""

    async def send(left_s: float) -> str:
        try:
            if path.exists() and not path.is_file():  # A pipe can't be read again for a retry.
                raise InvalidInput(f"The path {str(path)!r} is not a file.")
            size, file = path.stat().st_size, path.open("rb")
        except OSError as error:
            raise InvalidInput(f"{str(path)!r} can't be read: {error.strerror}.") from None
        except ValueError:
            raise InvalidInput(f"{str(path)!r} is not a valid path.") from None
        with file:
            form = aiohttp.FormData(fields, quote_fields=False)
            form.add_field("file", file, filename=_header_text(path.name))
            content, slow_s = form(), size / _SLOWEST_BYTES_PER_S
            headers = {"Content-Type": content.content_type}
            answer = await connection.ask(
                "POST", "/v1/files", _Uploaded, left_s, slow_s, body=content, headers=headers
            )
        return answer.id

    return await connection.retrying(policy, send)


async def download(
    connection: Connection, policy: RetryPolicy, file: FileReference | str, target: Path
) -> Path:
    """`target` is replaced only by the whole file."""
    file_id = file.get("$file") if isinstance(file, Mapping) else file
    if not (isinstance(file_id, str) and file_id.startswith("file-")):
        raise InvalidRequest(f'A file is {{"$file": ID}} or its id, not {file!r:.80}.')
    partial = target.with_name(f".{secrets.token_hex(8)}.part")

    async def receive(_: float) -> None:
        with partial.open("wb") as copy, connection.network_errors():
            async with await connection.open(f"/v1/files/{quote(file_id, '')}/content") as response:
                if response.status != 200:
                    body = await response.read()
                    read_answer(_Uploaded, connection.url, response.status, response.headers, body)
                async for chunk in response.content.iter_any():
                    await asyncio.to_thread(copy.write, chunk)

    try:
        await connection.retrying(policy, receive)
        return partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def _header_text(name: str) -> str:
    return re.sub(r"[\x00-\x1f\x7f\ud800-\udfff]", "_", name)
