"""`/rerank`, in the form that Cohere, Jina and vLLM share."""

from collections.abc import Sequence
from typing import Annotated, ClassVar

import msgspec

from celeriac._cluster import ModelSpec
from celeriac._jobs import Ended
from celeriac._openai.calls import Call, Json, raw, usage_of
from celeriac.errors import JobFailed

MAX_DOCUMENTS = 2048


class Document(msgspec.Struct, forbid_unknown_fields=True):
    text: str


class _Ranked(msgspec.Struct):
    index: Annotated[int, msgspec.Meta(ge=0)]
    score: float


class RerankCall(Call, kw_only=True):
    runtimes = ("rerank",)
    input_field = "documents"
    # Each would change the scores.
    unsupported_fields: ClassVar = {
        "stream": (False,),
        "rank_fields": (["text"],),
        "max_chunks_per_doc": (1,),
        "max_tokens_per_doc": (),
        "max_tokens_per_query": (),
        "truncate_prompt_tokens": (-1,),
        "truncation_side": (),
        "instruction": ("",),
    }

    query: str
    documents: Annotated[list[str | Document], msgspec.Meta(min_length=1, max_length=MAX_DOCUMENTS)]
    top_n: Annotated[int, msgspec.Meta(ge=1)] | None = None
    return_documents: bool = True

    def jobs(self, spec: ModelSpec) -> list[tuple[msgspec.Raw, Json]]:
        params = {"top_n": min(self.top_n, len(self.documents))} if self.top_n else {}
        return [(raw({"query": self.query, "documents": self._texts()}), params)]

    def answer(self, jobs: Sequence[Ended]) -> Json:
        (job,), texts = jobs, self._texts()
        ranking = self.output_of(job, list[_Ranked])
        if any(it.index >= len(texts) for it in ranking):
            raise JobFailed(
                "model_error", f"{job.record.model} ranked a document that isn't there."
            )
        results = [
            {"index": it.index, "relevance_score": it.score}
            | ({"document": {"text": texts[it.index]}} if self.return_documents else {})
            for it in ranking
        ]
        tokens = usage_of(job).input_tokens
        return {
            "id": job.record.id,
            "model": self.model,
            "results": results,
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
        }

    def _texts(self) -> list[str]:
        return [it if isinstance(it, str) else it.text for it in self.documents]
