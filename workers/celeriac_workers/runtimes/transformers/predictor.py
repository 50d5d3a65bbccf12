"""Answers each job as its pipeline would answer it alone."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import av
from PIL import Image
from transformers.pipelines.base import PipelineException

from celeriac.errors import InvalidInput
from celeriac_workers.runtimes.base import Annotated, Params, Predictor
from celeriac_workers.runtimes.text.checkpoint import Checkpoint
from celeriac_workers.runtimes.transformers import stages
from celeriac_workers.runtimes.transformers.guard import confined
from celeriac_workers.runtimes.transformers.media import Limits, Media
from celeriac_workers.runtimes.transformers.stages import Item
from celeriac_workers.runtimes.transformers.tasks import TASKS, pipeline_params

MAX_CHUNKS = 4096
# What a text-generation pipeline writes unless it is told otherwise.
DEFAULT_NEW_TOKENS = 256


@dataclass
class Job:
    output: Any
    """What the pipeline returned, with an item in the place of each answer."""
    items: list[Item]
    is_truncated: bool


class PipelinePredictor(Predictor):
    def __init__(self, pipe: Any, limits: Limits, max_rows: int) -> None:
        self.can_break_process = pipe.device.type != "cpu"
        self._pipe = pipe
        self._task = TASKS[pipe.task]
        self._limits = limits
        self._max_rows = max_rows
        self._positions = Checkpoint(pipe.model, pipe.tokenizer).positions
        self._batching: str = self._task.batching
        if self._batching == "padded" and not stages.ignores_padding(pipe.model, pipe.tokenizer):
            self._batching = "same shape"

    def rows(self, input: Any) -> int:
        return len(input) if isinstance(input, list) and self._batching != "none" else 1

    def predict(self, inputs: list[Any], params: Params) -> list[Any]:
        params = pipeline_params(self._pipe, params)
        with _as_invalid_input():
            jobs = [self._prepare(input, params) for input in inputs]
            items = [item for job in jobs for item in job.items]
            stages.run(self._pipe, items, self._batching, self._max_rows)
        return [_answer(job) for job in jobs]

    def _prepare(self, input: Any, params: Params) -> Job:
        with Media(self._limits) as media:
            value = self._task.input.read(input, media)
            with confined(input, params):
                output = self._call(value, params)
                items = output if isinstance(output, list) else [output]
                is_truncated, count = media.is_truncated, 0
                for item in items:
                    item.chunks = stages.preprocess(self._pipe, item)
                    count += len(item.chunks)
                    self._check_size(item, count, params)
                    is_truncated = is_truncated or self._is_truncated(item, params)
                    item.input = None  # A decoded photo is far larger than the model's input.
        return Job(output, items, is_truncated)

    def _call(self, value: Any, params: Params) -> Any:
        if self._pipe.task == "image-text-to-text":
            # As its first argument, it would take a list for one of images.
            members = value if isinstance(value, dict) else {"text": value}
            return self._pipe(**members, **params)
        return self._pipe(value, **params)

    def _check_size(self, item: Item, chunk_count: int, params: Params) -> None:
        if chunk_count > MAX_CHUNKS:
            raise InvalidInput(f"The job needs more than {MAX_CHUNKS} passes. Send it in parts.")
        length = max(map(stages.token_count, item.chunks))
        is_generator = self._pipe.task == "text-generation"
        new = params.get("max_new_tokens", DEFAULT_NEW_TOKENS) if is_generator else 0
        if self._positions and length + new > self._positions:
            more = f" and max_new_tokens is {new}" if new else ""
            raise InvalidInput(
                f"The text has {length} tokens{more}; this model takes {self._positions}."
            )

    def _is_truncated(self, item: Item, params: Params) -> bool:
        """A text that fills the tokenizer's limit was cut if a higher limit gives more of it."""
        if not self._task.truncates or "stride" in params:
            return False
        tokenizer = self._pipe.tokenizer
        limit: int = tokenizer.model_max_length
        if max(map(stages.token_count, item.chunks)) != limit:
            return False
        tokenizer.model_max_length = limit + 1
        try:
            return max(map(stages.token_count, stages.preprocess(self._pipe, item))) > limit
        finally:
            tokenizer.model_max_length = limit


@contextmanager
def _as_invalid_input() -> Iterator[None]:
    try:
        yield
    except av.FFmpegError as error:
        raise InvalidInput(f"The video is damaged: {error.strerror}.") from error
    except (ValueError, PipelineException) as error:
        raise InvalidInput(str(error)) from error


def _answer(job: Job) -> Annotated:
    warnings = ["input_truncated"] if job.is_truncated else []
    return Annotated(as_json(job.output), warnings)


def as_json(value: Any) -> Any:
    """Tensors become lists, and images, such as masks, the bytes of a PNG."""
    if isinstance(value, Item):
        return as_json(value.result)
    if isinstance(value, dict):
        return {name: as_json(member) for name, member in value.items()}
    if isinstance(value, list | tuple):
        return [member if type(member) is float else as_json(member) for member in value]
    if isinstance(value, Image.Image):
        file = io.BytesIO()
        (value if value.mode in ("1", "L") else value.convert("RGB")).save(file, "PNG")
        return file.getvalue()
    return value.tolist() if hasattr(value, "tolist") else value
