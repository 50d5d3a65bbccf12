"""A predictor whose jobs are lists of rows, which can run apart and beside other jobs' rows."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from celeriac.errors import InvalidInput
from celeriac_workers.runtimes.base import Annotated, Params, Predictor, Usage

MAX_ROWS = 2048


class Row(Protocol):
    """One text or pair, ready for the model."""

    @property
    def length(self) -> int:
        """In tokens."""

    @property
    def warnings(self) -> Sequence[str]: ...


@dataclass(frozen=True, slots=True)
class Split:
    """A job as rows. Each is read when its turn comes, so a long list has no slow start."""

    count: int
    read: Callable[[int], Row]
    combine: Callable[[list[Any]], Any]
    """From the rows' outputs, in order, to the job's."""


class ListPredictor(Predictor):
    def __init__(self, run: Callable[[Sequence[Any]], list[Any]], tokens_per_call: int) -> None:
        self.run = run
        """One output for each row, whichever jobs and params the rows came from."""
        self.tokens_per_call = tokens_per_call

    @abstractmethod
    def split(self, input: Any, params: Params) -> Split: ...

    def predict(self, inputs: list[Any], params: Params) -> list[Annotated]:
        """All at once. A replica has `ListBatcher` run the rows instead."""
        splits = [self.split(input, params) for input in inputs]
        jobs = [[split.read(index) for index in range(split.count)] for split in splits]
        outputs = iter(self.run([row for rows in jobs for row in rows]))
        return [
            Annotated(
                split.combine([next(outputs) for _ in rows]),
                sorted({warning for row in rows for warning in row.warnings}),
                Usage(sum(row.length for row in rows), 0),
            )
            for split, rows in zip(splits, jobs, strict=True)
        ]


def split_input(input: Any, read: Callable[[Any], Row], write: Callable[[Any], Any]) -> Split:
    """For an input that is one item, or a list of items that gives a list."""
    if isinstance(input, list):
        return split_list(input, read, lambda outputs: list(map(write, outputs)))
    return Split(1, lambda _: read(input), lambda outputs: write(outputs[0]))


def split_list(
    items: list[Any], read: Callable[[Any], Row], combine: Callable[[list[Any]], Any]
) -> Split:
    if not 0 < len(items) <= MAX_ROWS:
        raise InvalidInput(f"A list must have 1 to {MAX_ROWS} texts, not {len(items)}.")

    def read_at(index: int) -> Row:
        try:
            return read(items[index])
        except InvalidInput as error:
            raise InvalidInput(f"{error} It is at index {index} of the list.") from None

    return Split(len(items), read_at, combine)
