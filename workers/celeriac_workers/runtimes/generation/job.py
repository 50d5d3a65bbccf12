"""What the engine knows of one job."""

from collections.abc import Sequence
from functools import cached_property, partial

import torch

from celeriac_workers.kernels.interface import Slots
from celeriac_workers.runtimes.base import Answer, Piece, Request
from celeriac_workers.runtimes.generation import rules
from celeriac_workers.runtimes.generation.codec import Codec
from celeriac_workers.runtimes.generation.detokenizer import TextStream
from celeriac_workers.runtimes.generation.prefixes import Block
from celeriac_workers.runtimes.generation.search import NO_SLOTS, Beams, Independent, Search
from celeriac_workers.runtimes.generation.tools import CallStream


class Job:
    """Raises `InvalidInput` for a request that can't run."""

    def __init__(
        self, request: Request, codec: Codec, most_slots: int, device: torch.device
    ) -> None:
        self.id, self.caller, self.is_urgent = request.id, request.caller, request.is_urgent
        self.task = task = codec.read(request.input, request.params, most_slots)
        self._codec = codec
        # From the id, so that a job that runs again draws the same tokens.
        self.seed = request.id if task.decoding.seed is None else task.decoding.seed
        self.encoder_input = task.prompt.tokens if codec.has_encoder else []
        self.rare_rules = None
        if rules.SETTINGS & task.decoding.extras.keys():
            self.rare_rules = rules.RareRules(task, codec.decodings.end_tokens, device)
        self.batch_size = 1
        """The most jobs that it has shared a step with, itself included."""

        self.slots: list[int] = []
        """All that it uses, in the order of taking. The first are those of `blocks`."""
        self.blocks: list[Block] = []
        self.encoded: Slots | None = None

        self.search = self._new_search()
        self._given = list(request.tokens)
        if isinstance(self.search, Independent) and self._has_one_row:
            self.search.resume(self._given)
        self._answer: Answer | None = None

    @property
    def most_slots(self) -> int:
        decoding = self.task.decoding
        new_tokens = decoding.rows * decoding.max_new_tokens
        return len(self.encoder_input) + len(self.task.context) + new_tokens

    @property
    def known_tokens(self) -> Sequence[int]:
        """Those that its first slots are for, if it has no encoder."""
        return self.search.rows[0].tokens if self._has_one_row else self.task.context

    def forget_slots(self) -> None:
        """One row goes on from its tokens. Several start again, and come to the same ones."""
        self.slots, self.blocks, self.encoded = [], [], None
        if not self._has_one_row:
            self.search = self._new_search()
        for row in self.search.rows:
            row.slots = NO_SLOTS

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

    @property
    def _has_one_row(self) -> bool:
        return self.task.decoding.rows == 1

    def _new_search(self) -> Search:
        end_tokens = self._codec.decodings.end_tokens
        if self.task.decoding.num_beams > 1:
            return Beams(self.task, end_tokens)
        return Independent(self.task, end_tokens, partial(self._codec.stream, self.task))
