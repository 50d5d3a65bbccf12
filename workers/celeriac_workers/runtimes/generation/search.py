"""A job's sequences as they grow: each on its own, or as the beams of a search."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from celeriac_workers.kernels.interface import Slots
from celeriac_workers.runtimes.generation.codec import Generated, Logprob, Task
from celeriac_workers.runtimes.generation.detokenizer import TextStream
from celeriac_workers.runtimes.generation.grammar import Matcher

NO_SLOTS: Slots = np.zeros(0, dtype=np.int64)
# Only the first beam counts at the first step, or all would pick the same token.
UNSTARTED = -1e9


@dataclass(slots=True, eq=False)
class Row:
    """One sequence being decoded."""

    tokens: list[int]
    """The task's context, then the new ones."""
    number: int = 0
    """Its place among the job's sequences."""
    slots: Slots = field(default_factory=lambda: NO_SLOTS)
    """Of the tokens that are in the cache. It is replaced and never changed, so rows can share."""
    score: float = 0.0
    """A beam's log-probability so far."""
    logprobs: list[Logprob] = field(default_factory=list)
    text: TextStream | None = None
    """Only where stop strings are looked for."""
    grammar: Matcher | None = None


class Choice(NamedTuple):
    """A token to extend a row with."""

    row: Row
    token: int
    score: float = 0.0
    logprob: Logprob | None = None


class Search:
    def __init__(self, task: Task, end_tokens: Sequence[int]) -> None:
        self.decoding = task.decoding
        self.start = len(task.context)
        self.end_tokens = end_tokens
        self.rows = [Row(list(task.context), number) for number in range(task.decoding.rows)]
        """Those that have not ended. They are equally long."""
        self.steps = 0
        self.replay: Sequence[int] = ()
        """The first new tokens, where they are given and not the sampler's to pick."""
        self.result: list[Generated] | None = None

    def extend(self, choices: list[Choice]) -> None:
        raise NotImplementedError


class Independent(Search):
    """Greedy or sampled sequences. Each row takes one token a step."""

    def __init__(
        self,
        task: Task,
        end_tokens: Sequence[int],
        new_stream: Callable[[], TextStream] | None = None,
    ) -> None:
        """`new_stream` is needed for stop strings."""
        super().__init__(task, end_tokens)
        self.all_rows = list(self.rows)
        for row in self.rows:
            row.text = new_stream() if new_stream and self.decoding.stop else None
            row.grammar = task.grammar.copy() if task.grammar else None

    def extend(self, choices: list[Choice]) -> None:
        self.steps += 1
        for row, token, _, logprob in choices:
            row.tokens.append(token)
            if logprob:
                row.logprobs.append(logprob)
            if row.text:
                row.text.extend([token])
            if row.grammar:
                row.grammar.advance(token)
            if token in self.end_tokens or (row.text and row.text.has_stopped()):
                self.rows.remove(row)
        if not self.rows or self.steps == self.decoding.max_new_tokens:
            self.result = [Generated(it.tokens[self.start :], it.logprobs) for it in self.all_rows]

    def resume(self, tokens: Sequence[int]) -> None:
        """Continue a single row from tokens that it had before."""
        if self.decoding.logprobs is not None:
            # Each token's logits are needed again, so they can't be read in one pass.
            self.replay = list(tokens)
            return
        for token in tokens:
            if not self.result:
                self.extend([Choice(self.rows[0], token)])


class Beams(Search):
    """transformers' beam search."""

    def __init__(self, task: Task, end_tokens: Sequence[int]) -> None:
        super().__init__(task, end_tokens)
        for row in self.rows[1:]:
            row.score = UNSTARTED
        self._finished: list[tuple[float, Row]] = []

    def extend(self, choices: list[Choice]) -> None:
        """`choices` has the best first, and a beam's worth that are not end tokens."""
        self.steps += 1
        width, out_of_steps = len(self.rows), self.steps == self.decoding.max_new_tokens
        for choice in choices[:width]:
            if out_of_steps or choice.token in self.end_tokens:
                self._finished.append((self._rank(choice.score, self.steps), _child(choice)))
        self._finished = sorted(self._finished, key=lambda entry: -entry[0])[:width]

        survivors = [it for it in choices if it.token not in self.end_tokens][:width]
        if out_of_steps or self._is_settled(survivors[0].score):
            best = self._finished[: self.decoding.num_return_sequences]
            self.result = [Generated(row.tokens[self.start :], row.logprobs) for _, row in best]
        else:
            self.rows = [_child(survivor) for survivor in survivors]

    def _rank(self, score: float, length: int) -> float:
        return score / math.pow(length, self.decoding.length_penalty)

    def _is_settled(self, best_open_score: float) -> bool:
        decoding = self.decoding
        if len(self._finished) < decoding.num_beams:
            return False
        if decoding.early_stopping is True:
            return True
        length_helps = decoding.early_stopping == "never" and decoding.length_penalty > 0
        hoped = self._rank(best_open_score, decoding.max_new_tokens if length_helps else self.steps)
        return hoped <= self._finished[-1][0]


def _child(choice: Choice) -> Row:
    parent = choice.row
    logprobs = [*parent.logprobs, choice.logprob] if choice.logprob else []
    return Row([*parent.tokens, choice.token], 0, parent.slots, choice.score, logprobs)
