"""What the engine needs of a job, whichever endpoint answers it."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec

from celeriac_workers.runtimes.base import Request, Usage
from celeriac_workers.runtimes.openai.upstream import Json, Upstream, UpstreamError
from celeriac_workers.runtimes.text.checks import member_warnings

T = TypeVar("T")
OnChunk = Callable[[], None]
"""Called for each part of an answer that comes."""


class TokenCounts(msgspec.Struct):
    prompt_tokens: int = 0
    completion_tokens: int = 0


class Job(ABC):
    """Making one raises `InvalidInput` for a request that can't be sent."""

    def __init__(self, request: Request) -> None:
        self.id = request.id
        self.text = ""
        """What has come of its output's text."""
        self.taken = 0
        """How much of that has been given out in pieces."""
        self.batch_size = 1
        items = request.input if isinstance(request.input, list) else [request.input]
        self.warnings = sorted({it for item in items for it in member_warnings(item)})

    @abstractmethod
    async def run(self, upstream: Upstream, on_chunk: OnChunk) -> tuple[Any, Usage | None]:
        """Gives the output. After `Unavailable`, another call goes on where this one stopped."""


def read_answer(document: Json, shape: type[T]) -> T:
    try:
        return msgspec.convert(document, shape)
    except msgspec.ValidationError as error:
        raise UpstreamError(f"The upstream's answer is not in OpenAI's form: {error}") from None
