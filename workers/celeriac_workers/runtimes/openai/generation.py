"""A job of the `text-generation` runtime, as a streamed completion or chat completion."""

import zlib
from contextlib import aclosing
from typing import Any

from celeriac_workers.runtimes.base import Request, Usage
from celeriac_workers.runtimes.openai.bodies import read_params, request_for
from celeriac_workers.runtimes.openai.chunks import Chunk, Completion
from celeriac_workers.runtimes.openai.job import Job, OnChunk, read_answer
from celeriac_workers.runtimes.openai.upstream import Upstream


class Generation(Job):
    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self._params = read_params(request.params)
        self._path, self._body = request_for(request.input, self._params)
        # From the id, so that a job that is sent again is likely to repeat its text.
        self._seed: int = self._params.get("seed", zlib.crc32(request.id.encode()) >> 1)
        self._completions: list[Completion] = []

    async def run(self, upstream: Upstream, on_chunk: OnChunk) -> tuple[Any, Usage | None]:
        # A request for each, since servers limit `n` and give no count of each sequence's tokens.
        count, completions = self._params.get("num_return_sequences", 1), self._completions
        while len(completions) < count:
            completions.append(await self._complete(upstream, len(completions), on_chunk))
        output = completions[0].output(self._params.get("logprobs"))
        if count > 1:
            output["texts"] = [completion.text for completion in completions]
        if (usage := completions[0].usage) is None:
            return output, None
        return output, Usage(usage.prompt_tokens, sum(it.tokens for it in completions))

    async def _complete(self, upstream: Upstream, number: int, on_chunk: OnChunk) -> Completion:
        completion, body = Completion(), self._body | {"seed": self._seed + number}
        async with aclosing(upstream.stream(self._path, body)) as documents:
            async for document in documents:
                completion.add(read_answer(document, Chunk))
                if number == 0:
                    self.text = completion.text
                on_chunk()
        completion.check_ended()
        return completion
