"""Inputs that are nested lists, for models that take arrays of a stated type and shape."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from celeriac.errors import InvalidInput
from celeriac_workers.runtimes.merging import Layout, Part

ANY_SIZE = -1


def describe(name: str, dtype: DTypeLike, shape: Sequence[int]) -> dict[str, Any]:
    """A tensor's metadata, as the Open Inference Protocol spells it."""
    dtype = np.dtype(dtype)
    family = {"f": "FP", "i": "INT", "u": "UINT"}.get(dtype.kind)
    unsized = "BOOL" if dtype.kind == "b" else "BYTES"
    datatype = f"{family}{dtype.itemsize * 8}" if family else unsized
    return {"name": name, "datatype": datatype, "shape": [int(size) for size in shape]}


def to_array(value: Any, dtype: np.dtype[Any], what: str) -> NDArray[Any]:
    """Convert nested lists, refusing what NumPy would silently parse, truncate or wrap."""
    try:
        found = np.array(value, dtype=object if dtype.kind in "OSU" else None)
    except ValueError:
        raise InvalidInput(f"The lists in {what} differ in length.") from None
    if dtype.kind in "OSU":
        _require(found, (str, bytes), "strings", what)
        return found.astype(dtype)
    if dtype.kind == "b" and found.dtype.kind != "b":
        _require(np.array(value, dtype=object), (bool,), "true or false", what)
    if found.dtype.kind not in "biuf":
        numbers = (int, float, type(None)) if dtype.kind == "f" else (int, float)
        _require(np.array(value, dtype=object), numbers, "numbers", what)
    if dtype.kind not in "iu":
        return found.astype(dtype, copy=False)
    if found.dtype.kind == "f" and (fractions := found[found != np.trunc(found)]).size:
        raise InvalidInput(f"Expected whole numbers in {what}, not {fractions[0]}.")
    limits = np.iinfo(dtype)
    if found.size and not limits.min <= found.min() <= found.max() <= limits.max:
        raise InvalidInput(f"A number in {what} is out of the range of {dtype}.")
    # Start again from the lists: next to a float, a large integer has been rounded.
    return np.array(value, dtype=dtype)


def _require(cells: NDArray[Any], types: tuple[type, ...], expected: str, what: str) -> None:
    for cell in cells.flat:
        if not isinstance(cell, types):
            raise InvalidInput(f"Expected {expected} in {what}, not {cell!r:.60}.")


@dataclass(frozen=True)
class Tensor:
    name: str
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    """Empty for a scalar, and where the model doesn't say."""

    def describe(self) -> dict[str, Any]:
        return describe(self.name, self.dtype, self.shape)

    def read(self, value: Any, what: str) -> NDArray[Any]:
        array = to_array(value, self.dtype, what)
        if self.shape and not self._fits(array.shape):
            raise InvalidInput(
                f"Expected the shape {list(self.shape)} for {what}, not {list(array.shape)}."
            )
        return array

    def _fits(self, shape: tuple[int, ...]) -> bool:
        return len(shape) == len(self.shape) and all(
            wanted in (ANY_SIZE, size) for wanted, size in zip(self.shape, shape, strict=True)
        )


class NamedTensors(Layout):
    """An object of nested lists, keyed by input name."""

    name = "tensors"

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._tensors = {tensor.name: tensor for tensor in tensors}
        self._stacks = all(tensor.shape[:1] == (ANY_SIZE,) for tensor in tensors)

    def read(self, input: Any) -> Part:
        if isinstance(input, dict) and input.keys() == {"instances"} != self._tensors.keys():
            input = self._stacked(input["instances"])
        if not isinstance(input, dict) or input.keys() != self._tensors.keys():
            given = f", not {list(input)!s:.200}" if isinstance(input, dict) else ""
            raise InvalidInput(f"Expected an object with the keys {list(self._tensors)}{given}.")
        arrays = {
            name: tensor.read(input[name], f"input {name!r}")
            for name, tensor in self._tensors.items()
        }
        lengths = {len(array) if array.ndim else 1 for array in arrays.values()}
        kind = tuple(array.shape[1:] for array in arrays.values())
        stacks = self._stacks and len(lengths) == 1
        return Part(arrays, max(lengths, default=1), kind if stacks else None)

    def _stacked(self, instances: Any) -> Any:
        """KServe's rows: objects keyed by input name, or the rows of the only input."""
        if not isinstance(instances, list):
            return instances
        if all(isinstance(row, dict) and row.keys() == self._tensors.keys() for row in instances):
            return {name: [row[name] for row in instances] for name in self._tensors}
        return dict.fromkeys(self._tensors, instances) if len(self._tensors) == 1 else None

    def join(self, parts: list[Part]) -> Any:
        # Always a copy, because a model may write to its argument and the part may run again.
        if len(parts) == 1:
            return {name: array.copy() for name, array in parts[0].data.items()}
        return {name: np.concatenate([part.data[name] for part in parts]) for name in self._tensors}


class OneTensor(Layout):
    """A list of rows that make up a model's only array."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor

    def read(self, input: Any) -> Part:
        if isinstance(input, dict) and len(input) == 1:
            (input,) = input.values()
        if not isinstance(input, list):
            raise InvalidInput(f"Expected nested lists of the shape {list(self._tensor.shape)}.")
        array = self._tensor.read(input, "the input")
        stacks = self._tensor.shape[:1] == (ANY_SIZE,)
        return Part(array, len(array), array.shape[1:] if stacks else None)

    def join(self, parts: list[Part]) -> Any:
        return np.concatenate([part.data for part in parts])
