"""What the endpoints share: reading a body, naming a model, and reading a job's outcome."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal, TypeVar

import msgspec

from celeriac._cluster import ModelSpec
from celeriac._jobs import Ended, Priority, Usage
from celeriac._openai.errors import BadField, unsupported
from celeriac._queue.submissions import Submission
from celeriac.errors import CeleriacError, InvalidRequest, JobFailed, UnknownModel

Json = dict[str, Any]
T = TypeVar("T")
C = TypeVar("C", bound="Call")

# Their models may do anything, so only a job can tell.
_OPEN_RUNTIMES = ("python", "pipeline")
_PRIORITY_OF_TIER: dict[str, Priority] = {"flex": "low", "priority": "high", "fast": "high"}
_MISTAKE = re.compile(r"(?P<problem>.*?)(?: - at (?:`key` in )?`\$(?P<path>.*)`)?", re.DOTALL)
_MISSING = re.compile(r"Object missing required field `(\w+)`")
# How a runtime's message mentions a param or a part of its input.
_MENTION = re.compile(r"(?:The param )?'([a-z_]+)'|\b(tool|message)s?\b")
_ONLY_IN_JOBS = ", or -1 for the rest of the context"
_TOO_LONG = "The input is too long"


class Call(msgspec.Struct, kw_only=True):
    """The body of a request to a model. Unknown fields are ignored."""

    runtimes: ClassVar[tuple[str, ...]]
    input_field: ClassVar[str]
    unsupported_fields: ClassVar[Mapping[str, Sequence[Any]]] = {}
    """OpenAI's fields that we can't honor, each with the values at which it asks for nothing."""

    model: str
    stream: bool = False
    service_tier: Literal["auto", "default", "scale", "flex", "priority", "fast"] = "auto"

    def submissions(self, spec: ModelSpec) -> list[Submission]:
        if spec.acts_as not in (*self.runtimes, *_OPEN_RUNTIMES):
            raise BadField(
                "model",
                f"{spec.name} has the {spec.acts_as} runtime, and this endpoint needs "
                f"{' or '.join(self.runtimes)}.",
            )
        priority = _PRIORITY_OF_TIER.get(self.service_tier)
        return [
            Submission(spec.name, input, params, priority, streamed=self.stream)
            for input, params in self.jobs(spec)
        ]

    def jobs(self, spec: ModelSpec) -> list[tuple[msgspec.Raw, Json]]:
        """Each job's input and params."""
        raise NotImplementedError

    def answer(self, jobs: Sequence[Ended]) -> Json:
        """`jobs` are in the order of `submissions`. Raises the error of the first that failed."""
        raise NotImplementedError

    def field_of(self, param: str) -> str:
        """The field of this body that a job's param came from."""
        return param

    def error_of(self, code: str, message: str) -> CeleriacError:
        """A job's error, with the field at fault under the name that the caller knows."""
        if code != "invalid_input":
            return JobFailed(code, message)
        if message.startswith(_TOO_LONG):
            # LiteLLM knows the error by these words, and LangChain by its code.
            message = message.replace(_TOO_LONG, "The prompt is too long")
            return BadField(self.input_field, message, "context_length_exceeded")
        fields: list[str] = []

        def rename(mention: re.Match[str]) -> str:
            fields.append(self.field_of(mention[1] or f"{mention[2]}s"))
            return f"'{fields[-1]}'" if mention[1] else mention[0]

        message = _MENTION.sub(rename, message.replace(_ONLY_IN_JOBS, ""))
        own = (field for field in fields if field.partition(".")[0] in self.__struct_fields__)
        return BadField(next(own, None), message, code)

    def output_of(self, job: Ended, shape: type[T]) -> T:
        if error := job.record.error:
            raise self.error_of(error.code, error.message)
        try:
            return msgspec.json.decode(job.output, type=shape)
        except msgspec.DecodeError as mistake:
            message = f"The output of {job.record.model} doesn't suit this endpoint: {mistake}"
            raise JobFailed("model_error", message) from None


def read_body(body: Any, kind: type[C]) -> C:
    if not isinstance(body, dict):
        raise InvalidRequest("The body must be a JSON object.")
    given = {name: value for name, value in body.items() if value is not None}
    for name, harmless in kind.unsupported_fields.items():
        if name in given and given[name] not in harmless:
            raise unsupported(name)
    return read_field(given, kind)


def read_field(value: Any, shape: type[T], param: str = "") -> T:
    """`param` is where the value lies in its body."""
    try:
        return msgspec.convert(value, shape)
    except msgspec.ValidationError as error:
        mistake = _MISTAKE.fullmatch(str(error))
        assert mistake
        path, problem = param + (mistake["path"] or ""), mistake["problem"]
        if missing := _MISSING.match(problem):
            path, problem = f"{path}.{missing[1]}", "This field is required"
        path = path.removeprefix(".").removesuffix("[...]")
        raise BadField(path, f"'{path}': {problem:.200}.") from None


def find_model(name: str, specs: Mapping[str, ModelSpec]) -> ModelSpec:
    """By its name, or by the Hugging Face id that it was loaded from."""
    if name in specs:
        return specs[name]
    aliased = {spec.name: spec for spec in specs.values() if spec.hub_id == name}
    if not aliased:
        raise UnknownModel(name[:200])
    if len(aliased) > 1:
        names = ", ".join(sorted(aliased))
        raise BadField("model", f"Several models are loaded from {name}. Name one of {names}.")
    return aliased.popitem()[1]


def usage_of(job: Ended) -> Usage:
    return job.record.usage or Usage(0, 0)


def raw(value: Any) -> msgspec.Raw:
    return msgspec.Raw(msgspec.json.encode(value))
