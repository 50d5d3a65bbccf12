"""The two shapes of a runtime: one call per batch, or jobs that join and leave between steps."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

Params = dict[str, Any]


class Usage(NamedTuple):
    input_tokens: int
    output_tokens: int


@dataclass(frozen=True)
class Setup:
    """What a runtime is given to load a model."""

    source: Path
    """A local file or folder. Downloads are done by now."""
    device: str = "cpu"
    dtype: str = "auto"
    max_batch_size: int = 32
    options: dict[str, Any] = field(default_factory=dict)
    adapter: Path | None = None
    """A local folder with a LoRA adapter, to merge into the model in `source`."""
    folder: Path | None = None
    """The folder of the manifest, where a pickled model may have its code."""


@dataclass(frozen=True, slots=True)
class Request:
    id: str
    input: Any
    params: Params
    """The job's params over the manifest's."""
    caller: str | None = None
    """The name of its API key. Work is shared only between the jobs of one caller."""
    tokens: Sequence[int] = ()
    """For a generator: the tokens of the job's pieces so far, which it continues from."""
    is_urgent: bool = False
    """Its first token matters more than the next of the jobs that are running."""
    size: int | None = None
    """The bytes of its input and params. Like `params_digest`, it is only for measuring costs."""
    params_digest: int = 0


@dataclass(frozen=True, slots=True)
class Piece:
    """What a job has generated since its last piece. Its pieces, joined, are its text."""

    id: str
    text: str
    tokens: Sequence[int]


@dataclass(frozen=True, slots=True)
class Progress:
    id: str
    fraction: float | None
    """From 0 to 1, or None if the size of the work is not known."""
    message: str | None = None


@dataclass(frozen=True, slots=True)
class Answer:
    id: str
    output: Any
    batch_size: int
    warnings: Sequence[str] = ()
    usage: Usage | None = None


@dataclass(frozen=True, slots=True)
class Failure:
    id: str
    error: Exception


Result = Answer | Failure


class Interrupted(Exception):
    """As a `Failure`'s error, it sends the job back to its queue, to run again from its start."""


@dataclass(frozen=True, slots=True)
class Annotated:
    """Stands for an output of `Predictor.predict` whose job gets warnings or its usage."""

    output: Any
    warnings: Sequence[str]
    usage: Usage | None = None


class Predictor(ABC):
    """A loaded model that answers a batch in one call.

    When a call raises, the caller splits the batch until the culprit is alone, so `predict`
    may raise `InvalidInput` for a whole batch on account of one input.
    """

    examples: Sequence[Any] = ()
    """Inputs for warm-up and planning, used when the manifest has none."""

    can_break_process = True
    """Whether one input's failure may make later calls fail too, as on a GPU."""

    def rows(self, input: Any) -> int:
        """How much of `batch.max_size` this input takes. Never raises."""
        return 1

    @abstractmethod
    def predict(self, inputs: list[Any], params: Params) -> Sequence[Any]:
        """One output per input, in order."""


class Engine(ABC):
    """A loaded model that holds jobs across steps. Each joined job gets exactly one result.

    An exception from `join` or `step` means that the process can't be trusted any more: it is
    replaced, and the jobs are tried again one at a time.
    """

    examples: Sequence[Any] = ()
    """Inputs for warm-up and planning, used when the manifest has none."""

    prompt_s = 0.0
    """How much of the last step went in reading prompts, which a job pays for only once."""

    @abstractmethod
    def __len__(self) -> int:
        """The jobs that have joined and have no result yet."""

    @abstractmethod
    def room(self) -> int:
        """How many more jobs may join now. At least 1 while the engine is empty."""

    @abstractmethod
    def join(self, requests: Sequence[Request]) -> list[Failure]:
        """Take jobs in. Returns those that were turned down."""

    @abstractmethod
    def step(self) -> list[Result]:
        """Advance the jobs by one model call or decode step. Returns those that ended."""

    def decode_step_s(self, call_s: float) -> float | None:
        """The time of the decode step that the last `step` completed in a call of `call_s`.

        None if it completed none, as when it only waited for work that is done elsewhere.
        """
        return call_s

    def pieces(self) -> list[Piece]:
        """The new text of the jobs that the last step advanced. Only asking has a cost."""
        return []

    def generating(self) -> list[str]:
        """The ids of the jobs that the last step advanced, and that have a token by now."""
        return []

    def progress(self) -> list[Progress]:
        """Of the jobs whose progress has changed since the last call."""
        return []

    @abstractmethod
    def drop(self, job_id: str) -> None:
        """Forget a job and free its place. An unknown id is ignored."""


_OUT_OF_MEMORY = re.compile(
    r"cuda( error|]| failure 2)?:? out of memory|_alloc(ation)?_failed"
    r"|t allocate memory|to allocate memory",
    re.IGNORECASE,
)
_GPU_ERROR = re.compile(r"CUDA (error|failure|out of memory)|\[CUDA\]|CU(BLAS|DNN)_STATUS_")


def is_gpu_error(error: BaseException | None) -> bool:
    """Whether it, or what caused it, came from CUDA, cuBLAS or cuDNN."""
    return error is not None and (
        bool(_GPU_ERROR.search(str(error))) or is_gpu_error(error.__cause__)
    )


def is_out_of_memory(error: BaseException) -> bool:
    """Recognise the allocation failures of Python, NumPy, torch, CUDA and ONNX Runtime."""
    return (
        isinstance(error, MemoryError)
        or type(error).__name__ == "OutOfMemoryError"
        or bool(_OUT_OF_MEMORY.search(str(error)))
    )
