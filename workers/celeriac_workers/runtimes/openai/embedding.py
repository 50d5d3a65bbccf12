"""A job of the `embedding` runtime, as a call of `/embeddings`."""

from typing import Any

import msgspec

from celeriac.errors import InvalidInput
from celeriac_workers.runtimes.base import Request, Usage
from celeriac_workers.runtimes.openai.job import Job, OnChunk, TokenCounts, read_answer
from celeriac_workers.runtimes.openai.upstream import Upstream, UpstreamError
from celeriac_workers.runtimes.text.checks import checked_params, integer, text_of

_CHECKS = {"dimensions": integer(1, 2**20)}


class _Vector(msgspec.Struct):
    index: int
    embedding: list[float]


class _Vectors(msgspec.Struct):
    data: list[_Vector]
    usage: TokenCounts | None = None


class Embedding(Job):
    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self._is_list = isinstance(request.input, list)
        self._texts = list(map(text_of, request.input if self._is_list else [request.input]))
        if not (self._texts and all(self._texts)):
            raise InvalidInput("The input is empty.")
        self._params = checked_params(request.params, _CHECKS)

    async def run(self, upstream: Upstream, on_chunk: OnChunk) -> tuple[Any, Usage | None]:
        body = {"input": self._texts, "encoding_format": "float", **self._params}
        answer = read_answer(await upstream.call("/embeddings", body), _Vectors)
        on_chunk()
        vectors = [it.embedding for it in sorted(answer.data, key=lambda it: it.index)]
        if len(vectors) != len(self._texts):
            raise UpstreamError(
                f"The upstream gave {len(vectors)} vectors for {len(self._texts)} texts."
            )
        if self._params.get("dimensions") not in (None, len(vectors[0])):
            raise InvalidInput("The param 'dimensions' is ignored by this model's upstream.")
        usage = Usage(answer.usage.prompt_tokens, 0) if answer.usage else None
        return vectors if self._is_list else vectors[0], usage
