"""What the engine knows of one job."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from torch import Tensor

from celeriac_workers.kernels.interface import Slots
from celeriac_workers.runtimes.base import Answer, Piece, Request
from celeriac_workers.runtimes.generation.codec import Task
from celeriac_workers.runtimes.generation.prefixes import Block
from celeriac_workers.runtimes.generation.rules import RareRules
from celeriac_workers.runtimes.generation.search import NO_SLOTS, Choice, Search
from celeriac_workers.runtimes.networks.decoder import EncoderInput


class Job(ABC):
    rare_rules: RareRules | None = None

    def __init__(self, request: Request, task: Task, encoder_input: EncoderInput) -> None:
        """`encoder_input` is empty for a model that has no encoder."""
        self.id, self.caller, self.is_urgent = request.id, request.caller, request.is_urgent
        self.task, self.encoder_input = task, encoder_input
        self.has_encoder = len(encoder_input) > 0
        # From the id, so that a job that runs again draws the same tokens.
        self.seed = request.id if task.decoding.seed is None else task.decoding.seed
        self.batch_size = 1
        """The most jobs that it has shared a step with, itself included."""

        self.slots: list[int] = []
        """All that it uses, in the order of taking. The first are those of `blocks`."""
        self.blocks: list[Block] = []
        self.encoded: Slots | None = None
        self.search = self._new_search()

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

    def extend(self, choices: list[Choice]) -> None:
        self.search.extend(choices)

    @abstractmethod
    def constrain(self, scores: Tensor, rows: range) -> None:
        """Ban tokens in its `rows` of a step's scores, after every other rule."""

    @abstractmethod
    def finish(self) -> Answer:
        """Called once its search has a result."""

    def piece(self) -> Piece | None:
        return None

    @property
    def _has_one_row(self) -> bool:
        return self.task.decoding.rows == 1

    @abstractmethod
    def _new_search(self) -> Search: ...
