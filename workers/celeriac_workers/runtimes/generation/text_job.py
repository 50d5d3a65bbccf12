"""A job that reads text or a conversation, and writes text."""

from functools import cached_property, partial

import torch
from torch import Tensor

from celeriac_workers.runtimes.base import Answer, Piece, Request
from celeriac_workers.runtimes.generation import rules
from celeriac_workers.runtimes.generation.codec import Codec
from celeriac_workers.runtimes.generation.detokenizer import TextStream
from celeriac_workers.runtimes.generation.job import Job
from celeriac_workers.runtimes.generation.search import Beams, Independent, Search
from celeriac_workers.runtimes.generation.tools import CallStream


class TextJob(Job):
    """Raises `InvalidInput` for a request that can't run."""

    def __init__(
        self, request: Request, most_slots: int, codec: Codec, device: torch.device
    ) -> None:
        self._codec = codec
        task = codec.read(request.input, request.params, most_slots)
        super().__init__(request, task, task.prompt.tokens if codec.has_encoder else [])
        if rules.SETTINGS & task.decoding.extras.keys():
            self.rare_rules = rules.RareRules(task, codec.decodings.end_tokens, device)
        self._given = list(request.tokens)
        if isinstance(self.search, Independent) and self._has_one_row:
            self.search.resume(self._given)
        self._answer: Answer | None = None

    def constrain(self, scores: Tensor, rows: range) -> None:
        for row, index in zip(self.search.rows, rows, strict=True):
            if row.grammar:
                row.grammar.constrain(scores[index])

    def finish(self) -> Answer:
        assert self.search.result
        output, usage = self._codec.write(self.task, self.search.result)
        self._answer = Answer(self.id, output, self.batch_size, self.task.prompt.warnings, usage)
        return self._answer

    def piece(self) -> Piece | None:
        """With several rows, the best is known only at the end, so there is one piece."""
        search = self.search
        if self._has_one_row and isinstance(search, Independent):
            tokens = search.all_rows[0].tokens
            new = tokens[search.start + len(self._given) :]
        else:
            new = search.result[0].tokens if search.result and not self._given else []
        if not new:
            return None
        stream, text = self._stream, ""
        self._given += new
        if self._answer:
            text = self._answer.output["text"][stream.taken if stream else 0 :]
        elif stream:
            stream.extend(new)
            text = stream.take()
        return Piece(self.id, text, new)

    @cached_property
    def _stream(self) -> TextStream | CallStream | None:
        if stream := self._codec.prose_stream(self.task):
            stream.extend(self._given)
            stream.take()
        return stream

    def _new_search(self) -> Search:
        end_tokens = self._codec.decodings.end_tokens
        if self.task.decoding.num_beams > 1:
            return Beams(self.task, end_tokens)
        return Independent(self.task, end_tokens, partial(self._codec.stream, self.task))
