"""`/v1/embeddings`."""

import base64
import struct
from collections.abc import Sequence
from typing import Annotated, Any, Literal

import msgspec

from celeriac._cluster import ModelSpec
from celeriac._jobs import Ended
from celeriac._openai.calls import Call, Json, raw, read_field, usage_of
from celeriac._openai.errors import BadField, unsupported

MAX_INPUTS = 2048
INPUTS_PER_JOB = 128
"""So that replicas can share a long request, and an upstream gets calls that it can take."""

_Text = Annotated[str, msgspec.Meta(min_length=1)]


class EmbeddingCall(Call, kw_only=True):
    runtimes = ("embedding",)
    input_field = "input"
    unsupported_fields = {"stream": (False,)}  # noqa: RUF012

    input: _Text | Annotated[list[Any], msgspec.Meta(min_length=1)]
    dimensions: Annotated[int, msgspec.Meta(ge=1)] | None = None
    encoding_format: Literal["float", "base64"] = "float"

    def jobs(self, spec: ModelSpec) -> list[tuple[msgspec.Raw, Json]]:
        params = {"dimensions": self.dimensions} if self.dimensions else {}
        if isinstance(self.input, str):
            return [(raw(self.input), params)]
        if isinstance(self.input[0], int | list):
            # Read as this model's own ids, tiktoken's would give wrong vectors and no error.
            raise unsupported(
                "input",
                "a list of token ids",
                "Send text. In LangChain, pass check_embedding_ctx_length=False.",
            )
        if len(self.input) > MAX_INPUTS:
            raise BadField("input", f"'input' may have up to {MAX_INPUTS} strings.")
        texts = read_field(self.input, list[_Text], "input")
        starts = range(0, len(texts), INPUTS_PER_JOB)
        return [(raw(texts[start : start + INPUTS_PER_JOB]), params) for start in starts]

    def answer(self, jobs: Sequence[Ended]) -> Json:
        if isinstance(self.input, str):
            vectors = [self.output_of(jobs[0], list[float])]
        else:
            vectors = [it for job in jobs for it in self.output_of(job, list[list[float]])]
        tokens = sum(usage_of(job).input_tokens for job in jobs)
        return {
            "object": "list",
            "model": self.model,
            "data": [
                {"object": "embedding", "index": index, "embedding": self._encoded(vector)}
                for index, vector in enumerate(vectors)
            ],
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
        }

    def _encoded(self, vector: list[float]) -> list[float] | str:
        if self.encoding_format == "float":
            return vector
        return base64.b64encode(struct.pack(f"<{len(vector)}f", *vector)).decode()
