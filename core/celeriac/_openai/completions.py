"""`/v1/completions`."""

from itertools import accumulate
from typing import Annotated, Any

import msgspec

from celeriac._cluster import ModelSpec
from celeriac._jobs import Ended
from celeriac._openai.calls import Json, raw, read_field
from celeriac._openai.errors import BadField, unsupported
from celeriac._openai.generation import MAX_JOBS, Alternatives, ChoicesCall, Count, Generated

_Tokens = Annotated[list[Annotated[int, msgspec.Meta(ge=0)]], msgspec.Meta(min_length=1)]


class CompletionCall(ChoicesCall, kw_only=True):
    input_field = "prompt"
    id_prefix, answer_object, chunk_object = "cmpl-", "text_completion", "text_completion"
    unsupported_fields = {"suffix": ("",)}  # noqa: RUF012

    prompt: str | Annotated[list[Any], msgspec.Meta(min_length=1)]
    max_tokens: Count = 16
    logprobs: Alternatives | None = None
    echo: bool = False
    best_of: Count = 1

    def jobs(self, spec: ModelSpec) -> list[tuple[msgspec.Raw, Json]]:
        if self.best_of > self.n:
            raise unsupported("best_of", "a value above 'n'")
        if len(self._prompts) * self.n > MAX_JOBS:
            raise BadField("prompt", f"'prompt' and 'n' may ask for up to {MAX_JOBS} choices.")
        prompts = self._prompts
        if not isinstance(self.prompt, str):
            read_field(
                self.prompt, list[str | _Tokens] if prompts is self.prompt else _Tokens, "prompt"
            )
        if self.echo and self.logprobs is not None:
            raise unsupported("echo", "true with 'logprobs'", "A prompt's tokens are not scored.")
        if self.echo and not all(isinstance(prompt, str) for prompt in prompts):
            raise unsupported("echo", "true with token ids", "Send the prompt as text.")
        inputs = [raw(it if isinstance(it, str) else {"token_ids": it}) for it in prompts]
        return self.choice_jobs(spec, inputs, self.max_tokens, logprobs=self.logprobs)

    def field_of(self, param: str) -> str:
        return "max_tokens" if param == "max_new_tokens" else param

    def choice(self, index: int, job: Ended) -> Json:
        output = self.generated(job)
        echoed = self._prompt_of(index) if self.echo else ""
        return {"text": echoed + output.text} | self._ending(index, output)

    def opening(self, index: int) -> list[Json]:
        return [self.delta(self._prompt_of(index))] if self.echo else []

    def delta(self, text: str) -> Json:
        return {"text": text, "logprobs": None, "finish_reason": None}

    def closing(self, index: int, job: Ended) -> list[Json]:
        return [{"text": ""} | self._ending(index, self.generated(job))]

    @property
    def _prompts(self) -> list[Any]:
        if isinstance(self.prompt, str) or isinstance(self.prompt[0], int):
            return [self.prompt]
        return self.prompt

    def _prompt_of(self, index: int) -> str:
        """Empty for a prompt of token ids."""
        prompt = self._prompts[index // self.n]
        return prompt if isinstance(prompt, str) else ""

    def _ending(self, index: int, output: Generated) -> Json:
        logprobs = None
        if self.logprobs is not None:
            entries = output.text_logprobs
            lengths = (len(entry.token) for entry in entries)
            logprobs = {
                "tokens": [entry.token for entry in entries],
                "token_logprobs": [entry.value for entry in entries],
                "top_logprobs": [
                    {it.token: it.value for it in (*entry.top, entry)} for entry in entries
                ],
                "text_offset": list(accumulate(lengths, initial=len(self._prompt_of(index))))[:-1],
            }
        return {"logprobs": logprobs, "finish_reason": output.finish_reason}
