"""The keys of `model.yaml`."""

import difflib
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, get_args

from pydantic import (
    BaseModel,
    ByteSize,
    ConfigDict,
    Field,
    JsonValue,
    ValidationError,
    ValidationInfo,
    field_validator,
)
from yarl import URL

from celeriac.errors import ConfigError

Runtime = Literal[
    "seq2seq",
    "text-generation",
    "text-classification",
    "embedding",
    "rerank",
    "speech-to-text",
    "transformers",
    "openai",
    "sklearn",
    "mlflow",
    "onnx",
    "python",
    "pipeline",
]
Dtype = Literal["auto", "float32", "bfloat16", "float16", "int16"]

TEXT_RUNTIMES = ("seq2seq", "text-generation", "text-classification", "embedding", "rerank")
CHECKPOINT_RUNTIMES = (*TEXT_RUNTIMES, "speech-to-text", "transformers")
"""Those that load a transformers checkpoint, and so have a dtype and may have an adapter."""

NAME_PATTERN = r"^[A-Za-z0-9][A-Za-z0-9._-]{0,99}$"
MAX_DEADLINE_S = 7 * 86400

_Seconds = Annotated[float, Field(gt=0, le=MAX_DEADLINE_S)]


class _Unquoted(ValueError):
    """A mistake in a value that may hold a password."""


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)


class BatchLimits(_Section):
    max_size: int = Field(32, ge=1, le=65536)
    max_wait_s: float = Field(0, ge=0, le=60)


class QueueLimits(_Section):
    max_jobs: int = Field(10_000, ge=1, le=10**9)
    max_bytes: ByteSize = Field(ByteSize(2**30), gt=0)


class CanaryOptions(_Section):
    model: str = Field(pattern=NAME_PATTERN)
    share: float = Field(ge=0, le=1)

    @field_validator("share", mode="before")
    @classmethod
    def _share_is_a_fraction(cls, share: Any) -> Any:
        # YAML reads `yes` and `on` as true, which would pass for all of the jobs.
        if isinstance(share, bool) or "%" in str(share):
            raise ValueError("should be a number from 0 to 1, such as 0.1")
        return share


class UpstreamOptions(_Section):
    """The `options` of the `openai` runtime."""

    task: Literal["text-generation", "embedding"] = "text-generation"
    model: str | None = None
    api_key_env: str | None = None


class Manifest(_Section):
    runtime: Runtime
    source: str = Field(min_length=1)
    replicas: Annotated[int, Field(ge=1, le=1024)] | Literal["auto"] = "auto"
    device: str = "auto"
    dtype: Dtype = "auto"
    group: str | None = Field(None, pattern=NAME_PATTERN)
    preload: bool = True
    batch: BatchLimits = BatchLimits()
    max_concurrency: int = Field(1000, ge=1, le=100_000)
    queue: QueueLimits = QueueLimits()
    deadline_s: _Seconds | None = None
    timeout_s: _Seconds = 60
    max_memory: ByteSize | None = None
    history: bool = True
    canary: CanaryOptions | None = None
    examples: list[JsonValue] = []
    params: dict[str, JsonValue] = {}
    options: dict[str, Any] = {}

    def replica_json(self) -> str:
        """Without what only gateways act on, so that changing that reloads no model."""
        return self.model_dump_json(exclude={"canary"})

    @field_validator("source")
    @classmethod
    def _code_names_its_entry(cls, source: str, info: ValidationInfo) -> str:
        file, _, name = source.rpartition(":")
        is_code = info.data.get("runtime") in ("python", "pipeline")
        if is_code and not (file.endswith(".py") and name.isidentifier()):
            raise ValueError("should be written file.py:Name")
        return source

    @field_validator("source")
    @classmethod
    def _upstream_is_a_url(cls, source: str, info: ValidationInfo) -> str:
        if info.data.get("runtime") == "openai":
            url = URL(source)
            if url.scheme not in ("http", "https") or not url.host or re.search(r"[@?#\s]", source):
                raise _Unquoted(
                    "should be a base URL such as http://host:8000/v1, with no login or query"
                )
        return source

    @field_validator("options")
    @classmethod
    def _upstream_options_are_known(cls, options: Any, info: ValidationInfo) -> Any:
        if info.data.get("runtime") == "openai":
            UpstreamOptions.model_validate(options)
        return options

    @field_validator("dtype")
    @classmethod
    def _only_text_is_quantized(cls, dtype: Dtype, info: ValidationInfo) -> Dtype:
        # Other runtimes ignore the floating-point types too, but released manifests may name those.
        runtime = info.data.get("runtime")
        if dtype == "int16" and runtime not in (None, *TEXT_RUNTIMES, "speech-to-text"):
            raise ValueError(f"only text and speech runtimes quantize, so with {runtime} use auto")
        return dtype

    @field_validator("device")
    @classmethod
    def _device_is_known(cls, device: str) -> str:
        if device not in ("auto", "cpu", "cuda") and not device.removeprefix("cuda:").isdecimal():
            raise ValueError("should be auto, cpu, cuda or cuda:N")
        return f"cuda:{device}" if device.isdecimal() else device


_SECTIONS: dict[tuple[Any, ...], type[_Section]] = {
    (): Manifest,
    ("batch",): BatchLimits,
    ("queue",): QueueLimits,
    ("canary",): CanaryOptions,
    ("options",): UpstreamOptions,
}
# Their keys are never suggested for a mistake elsewhere, nor other keys for one in them.
_SEPARATE_SECTIONS = {("options",), ("canary",)}
_CHOICES: dict[str, tuple[str, ...]] = {"runtime": get_args(Runtime), "dtype": get_args(Dtype)}


def parse_manifest(keys: object, file: object) -> Manifest:
    """Raises ConfigError with one line per mistake."""
    if not isinstance(keys, dict):
        raise ConfigError(f"{file}: expected keys such as 'runtime:' and 'source:'")
    try:
        # A key left empty, as when its only entry is commented out, means its default.
        return Manifest.model_validate(
            {key: value for key, value in keys.items() if value is not None}
        )
    except ValidationError as error:
        mistakes = dict(_mistake(detail) for detail in reversed(error.errors()))
        lines = [f"{file}: {key}: {problem}" for key, problem in reversed(mistakes.items())]
        raise ConfigError("\n".join(lines)) from None


def _mistake(detail: Mapping[str, Any]) -> tuple[str, str]:
    path = detail["loc"][: 2 if detail["loc"][:1] in _SECTIONS else 1]
    key = ".".join(map(str, path))
    if detail["type"] == "extra_forbidden":
        names = {
            name: ".".join((*at, name))
            for at, section in _SECTIONS.items()
            for name in section.model_fields
            if at == path[:-1] or {at, path[:-1]}.isdisjoint(_SEPARATE_SECTIONS)
        }
        return key, "unknown key" + _suggestion(path[-1], names)
    if detail["type"] == "model_type":
        section_keys = ", ".join(_SECTIONS[path].model_fields)
        return key, f"should have the keys {section_keys}, not {detail['input']!r:.80}"
    if detail["type"] == "missing":
        return key, "this key is required"
    problem = detail["msg"].removeprefix("Value error, ").removeprefix("Input ")
    if isinstance(detail.get("ctx", {}).get("error"), _Unquoted):
        return key, problem
    choices = {choice: choice for choice in _CHOICES.get(key, ())}
    if detail["type"] == "value_error":  # Well spelled, and refused for another reason.
        choices = {}
    return key, f"{problem}, not {detail['input']!r:.80}" + _suggestion(detail["input"], choices)


def _suggestion(written: object, spellings: Mapping[str, str]) -> str:
    nearest = difflib.get_close_matches(str(written).lower(), spellings, n=1)
    return f"; did you mean {spellings[nearest[0]]!r}?" if nearest else ""
