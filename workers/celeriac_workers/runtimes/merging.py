"""Answers several jobs with one call to a model that treats each row on its own."""

import logging
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from celeriac.errors import ConfigError
from celeriac_workers.runtimes.base import Annotated, Params, Predictor, Setup, is_out_of_memory

log = logging.getLogger(__name__)

INDEPENDENT_ROWS = "independent_rows"
# Reading a model can miss how its rows affect one another, so the first merged calls are checked.
TRIAL_CALLS = 8
# As a share of the largest value. Half precision rounds differently at each batch size.
TOLERANCE = 0.01


@dataclass(slots=True)
class Part:
    """One job's input, checked and ready to be joined to others."""

    data: Any
    rows: int
    kind: Hashable | None
    """Parts of one kind can be joined without changing any of them. None joins nothing."""
    warnings: Sequence[str] = ()


class Layout(ABC):
    """The way from jobs' inputs to the argument that a model takes."""

    name = "rows"

    def rows(self, input: Any) -> int:
        lists = input.values() if isinstance(input, dict) else [input]
        return max([1, *(len(each) for each in lists if isinstance(each, list))])

    @abstractmethod
    def read(self, input: Any) -> Part: ...

    @abstractmethod
    def join(self, parts: list[Part]) -> Any: ...


def may_merge(setup: Setup, find_row_mixer: Callable[[], str | None]) -> bool:
    """Whether jobs may share a call. No sample of calls can show that of unknown code."""
    declared = setup.options.get(INDEPENDENT_ROWS)
    if declared is not None:
        if not isinstance(declared, bool):
            raise ConfigError(f"options.{INDEPENDENT_ROWS} must be true or false.")
        return declared
    if mixer := find_row_mixer():
        log.info(
            "Each job gets its own call, as one row might change another through %s. If it can't, "
            "set options.%s to true.",
            mixer,
            INDEPENDENT_ROWS,
        )
    return mixer is None


class MergingPredictor(Predictor):
    signature: dict[str, Any]
    """The inputs, outputs and layout in Open Inference terms, as plain JSON."""

    param_names: Collection[str] = ()
    """Others are left out with a warning, since clients of other servers send some of their own."""

    def __init__(
        self,
        layout: Layout,
        inputs: list[dict[str, Any]],
        outputs: list[dict[str, Any]],
        merges: bool,
    ) -> None:
        self.signature = {"inputs": inputs, "outputs": outputs, "layout": layout.name}
        self._layout = layout
        self._merges = merges
        self._trials_left = TRIAL_CALLS

    @abstractmethod
    def call(self, data: Any, params: Params) -> Any:
        """Run the model on what the layout joined."""

    def rows(self, input: Any) -> int:
        return self._layout.rows(input)

    def predict(self, inputs: list[Any], params: Params) -> list[Any]:
        known = {name: value for name, value in params.items() if name in self.param_names}
        ignored = ["params_ignored"] if len(known) < len(params) else []
        parts = [self._layout.read(input) for input in inputs]
        groups: dict[Hashable, list[int]] = defaultdict(list)
        for index, part in enumerate(parts):
            groups[object() if part.kind is None else part.kind].append(index)
        outputs: list[Any] = [None] * len(parts)
        for group in groups.values():
            answers = self._answer([parts[index] for index in group], known)
            for index, answer in zip(group, answers, strict=True):
                warnings = (*parts[index].warnings, *ignored)
                outputs[index] = Annotated(answer, warnings) if warnings else answer
        return outputs

    def _answer(self, parts: list[Part], params: Params) -> list[Any]:
        if len(parts) == 1 or not self._merges:
            return [self._alone(part, params) for part in parts]
        merge = self._on_trial if self._trials_left else self._together
        if (answers := merge(parts, params)) is not None:
            return answers
        # If an input is to blame, this raises, and merging stays on.
        answers = [self._alone(part, params) for part in parts]
        log.warning("This model answers differently in a batch, so each job now gets its own call.")
        self._merges = False
        return answers

    def _alone(self, part: Part, params: Params) -> Any:
        return self.call(self._layout.join([part]), params)

    def _together(self, parts: list[Part], params: Params) -> list[Any] | None:
        output = self.call(self._layout.join(parts), params)
        bounds = [0, *accumulate(part.rows for part in parts)]
        if not _has_rows(output, bounds[-1]):
            return None
        return [_slice(output, start, stop) for start, stop in pairwise(bounds)]

    def _on_trial(self, parts: list[Part], params: Params) -> list[Any] | None:
        try:
            answers = self._together(parts, params)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            return None
        if answers is None:
            return None
        if not all(_agree(answers[end], self._alone(parts[end], params)) for end in (0, -1)):
            return None
        self._trials_left -= 1
        return answers


def _has_rows(output: Any, count: int) -> bool:
    if isinstance(output, dict):
        return all(_has_rows(value, count) for value in output.values())
    if isinstance(output, np.ndarray):
        return output.ndim > 0 and len(output) == count
    return isinstance(output, list) and len(output) == count


def _slice(output: Any, start: int, stop: int) -> Any:
    if isinstance(output, dict):
        return {name: _slice(value, start, stop) for name, value in output.items()}
    return output[start:stop]


def _agree(merged: Any, alone: Any) -> bool:
    if type(merged) is not type(alone):
        return False
    if isinstance(alone, dict):
        return merged.keys() == alone.keys() and all(_agree(merged[k], alone[k]) for k in alone)
    if isinstance(alone, list | tuple):
        return len(merged) == len(alone) and all(map(_agree, merged, alone))
    if isinstance(alone, np.ndarray | np.floating | float):
        return _arrays_agree(np.asarray(merged), np.asarray(alone))
    return bool(merged == alone)


def _arrays_agree(merged: NDArray[Any], alone: NDArray[Any]) -> bool:
    if merged.shape != alone.shape:
        return False
    if alone.dtype.kind != "f":
        return _agree(merged.tolist(), alone.tolist())
    largest = np.abs(alone[np.isfinite(alone)]).max(initial=0)
    return bool(np.allclose(merged, alone, atol=TOLERANCE * largest + 1e-6, equal_nan=True))
