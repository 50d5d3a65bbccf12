"""What chat, completions and responses share: sampling params, and a generator's output."""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar

import msgspec
from msgspec import Meta

from celeriac._cluster import ModelSpec
from celeriac._jobs import Ended, Record
from celeriac._openai.calls import Call, Json, usage_of
from celeriac.errors import TooLarge

MAX_JOBS = 1024
MAX_BYTES_IN_JOBS = 64 * 2**20
"""Each choice's job has its own copy of the prompt and the params."""

Count = Annotated[int, Meta(ge=1)]
Alternatives = Annotated[int, Meta(ge=0, le=20)]
_Penalty = Annotated[float, Meta(ge=-2, le=2)]
_Stop = Annotated[str, Meta(min_length=1)]

_REST_OF_CONTEXT = -1
_SEEDS = 2**63
# OpenAI's stand-in for a probability of zero, whose logarithm JSON can't hold.
_IMPOSSIBLE = -9999.0
# A checkpoint or a manifest may ask for beams, which these don't work with.
_NOT_WITH_BEAMS = {"do_sample", "stop", "json_schema", "tool_choice"}


class Logprob(msgspec.Struct):
    token: str
    logprob: float | None
    top: list["Logprob"] = []

    @property
    def value(self) -> float:
        return _IMPOSSIBLE if self.logprob is None else self.logprob


class FunctionCall(msgspec.Struct):
    name: str
    arguments: Json

    @property
    def arguments_json(self) -> str:
        return msgspec.json.encode(self.arguments).decode()


class Generated(msgspec.Struct):
    """A generator's output."""

    text: str
    finish_reason: str = "stop"
    tool_calls: list[FunctionCall] = []
    logprobs: list[Logprob] = []

    @property
    def text_logprobs(self) -> list[Logprob]:
        """Without the token that ended the text, which is no part of it."""
        if self.finish_reason == "length" or not self.logprobs:
            return self.logprobs
        return self.logprobs if self.text.endswith(self.logprobs[-1].token) else self.logprobs[:-1]


class GenerationCall(Call, kw_only=True):
    runtimes = ("text-generation", "seq2seq")

    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None

    def params(self, spec: ModelSpec, max_tokens: int | None, **others: Any) -> Json:
        """What the request leaves open is up to the model's own settings."""
        params = {"temperature": self.temperature, "top_p": self.top_p, **others}
        if self.temperature is not None or self.top_p is not None:
            params["do_sample"] = self.temperature != 0
        params["max_new_tokens"] = max_tokens or spec.step_limit or _REST_OF_CONTEXT
        params = {name: value for name, value in params.items() if value is not None}
        if params.keys() & _NOT_WITH_BEAMS:
            params["num_beams"] = 1
        return params | {"truncate": False}

    def generated(self, job: Ended) -> Generated:
        return self.output_of(job, Generated)


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None


class ChoicesCall(GenerationCall, kw_only=True):
    """Each choice is a job, so that it has its own stream and its own reason to finish."""

    id_prefix: ClassVar[str]
    answer_object: ClassVar[str]
    chunk_object: ClassVar[str]

    n: Annotated[int, Meta(ge=1, le=128)] = 1
    seed: int | None = None
    stop: _Stop | list[_Stop] | None = None
    frequency_penalty: _Penalty | None = None
    presence_penalty: _Penalty | None = None
    logit_bias: dict[str, Annotated[float, Meta(ge=-100, le=100)]] | None = None
    stream_options: StreamOptions | None = None

    def choice(self, index: int, job: Ended) -> Json:
        """A member of the answer's `choices`, without its index."""
        raise NotImplementedError

    def opening(self, index: int) -> list[Json]:
        """What a choice's stream starts with."""
        raise NotImplementedError

    def delta(self, text: str) -> Json:
        raise NotImplementedError

    def closing(self, index: int, job: Ended) -> list[Json]:
        """What follows a choice's streamed text."""
        raise NotImplementedError

    def answer(self, jobs: Sequence[Ended]) -> Json:
        choices = [{"index": index} | self.choice(index, job) for index, job in enumerate(jobs)]
        head = self.head(jobs[0].record, self.answer_object)
        return head | {"choices": choices, "usage": self.usage(jobs)}

    def head(self, first: Record, object: str) -> Json:
        return {
            "id": self.id_prefix + first.id,
            "object": object,
            "created": int(first.created_at),
            "model": self.model,
        }

    def usage(self, jobs: Sequence[Ended]) -> Json:
        """A prompt counts once, however many choices it has."""
        read = sum(usage_of(job).input_tokens for job in jobs[:: self.n])
        written = sum(usage_of(job).output_tokens for job in jobs)
        return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}

    def choice_jobs(
        self, spec: ModelSpec, inputs: Sequence[msgspec.Raw], max_tokens: int | None, **others: Any
    ) -> list[tuple[msgspec.Raw, Json]]:
        params = self.params(
            spec,
            max_tokens,
            # Greedy choices would all be the same.
            do_sample=True if self.n > 1 else None,
            stop=self.stop or None,
            frequency_penalty=self.frequency_penalty or None,
            presence_penalty=self.presence_penalty or None,
            logit_bias=self.logit_bias or None,
            **others,
        )
        count = len(inputs) * self.n
        size = self.n * sum(map(len, inputs)) + count * len(msgspec.json.encode(params))
        if count > 1 and size > MAX_BYTES_IN_JOBS:
            raise TooLarge(f"The request is too large to be copied for each of {count} choices.")
        return [(input, params | self._seed_of(n)) for input in inputs for n in range(self.n)]

    def _seed_of(self, choice: int) -> Json:
        return {} if self.seed is None else {"seed": (self.seed + choice) % _SEEDS}


def call_id(job: Ended, index: int) -> str:
    """From the job's id, so that it is the same each time that the job is read."""
    return f"call_{job.record.id.replace('-', '')}{index:x}"
