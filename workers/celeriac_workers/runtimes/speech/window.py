"""One window of a recording, as a job of the generators' engine."""

from typing import NamedTuple

from torch import Tensor

from celeriac_workers.runtimes.base import Answer, Request
from celeriac_workers.runtimes.generation.codec import Task
from celeriac_workers.runtimes.generation.decoding import Decoding
from celeriac_workers.runtimes.generation.job import Job
from celeriac_workers.runtimes.generation.search import Beams, Choice, Independent, Search
from celeriac_workers.runtimes.speech.rules import TokenRules
from celeriac_workers.runtimes.speech.settings import UNDETECTED, Start
from celeriac_workers.runtimes.text.reader import Prompt


class Window(NamedTuple):
    """The job's input."""

    features: Tensor
    """By position, frame and mel band."""
    start: Start


class Written(NamedTuple):
    """The job's output."""

    detected_language: int | None
    tokens: list[int]
    """Without the end token."""


class WindowJob(Job):
    """If the language is not known, one step finds it first, from the same pass of the encoder."""

    def __init__(self, request: Request, rules: TokenRules) -> None:
        window: Window = request.input
        self._rules, self._start = rules, window.start
        self._is_detecting = UNDETECTED in window.start.context
        self._detected: int | None = None
        detection = Start([rules.start_token], Decoding(max_new_tokens=1))
        task = _task(detection if self._is_detecting else window.start)
        super().__init__(request, task, window.features)

    def constrain(self, scores: Tensor, rows: range) -> None:
        for row, index in zip(self.search.rows, rows, strict=True):
            if self._is_detecting:
                self._rules.allow_languages(scores[index])
            else:
                self._rules.allow_after(row.tokens[self.search.start :], scores[index])

    def extend(self, choices: list[Choice]) -> None:
        if self._is_detecting:
            self._is_detecting, self._detected = False, choices[0].token
            self.task = _task(self._start.in_language(self._detected))
            self.search = self._new_search()
        else:
            self.search.extend(choices)

    def finish(self) -> Answer:
        assert self.search.result
        tokens = [it for it in self.search.result[0].tokens if it != self._rules.end_token]
        return Answer(self.id, Written(self._detected, tokens), self.batch_size)

    def _new_search(self) -> Search:
        search = Beams if self.task.decoding.num_beams > 1 else Independent
        return search(self.task, [self._rules.end_token])


def _task(start: Start) -> Task:
    return Task(Prompt(start.context), start.decoding, start.context)
