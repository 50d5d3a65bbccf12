"""From the chunks of an OpenAI stream to the output of `text-generation`. Pure."""

from collections import defaultdict
from collections.abc import Iterator

import msgspec

from celeriac.errors import InvalidInput
from celeriac_workers.runtimes.openai.job import TokenCounts
from celeriac_workers.runtimes.openai.upstream import Json, UpstreamError, cut_off


class _Logprob(msgspec.Struct):
    token: str
    logprob: float | None
    id: int | None = None
    top_logprobs: list["_Logprob"] | None = None


class _Logprobs(msgspec.Struct):
    """Chat has `content`, and completions have the three lists."""

    content: list[_Logprob] | None = None
    tokens: list[str] = []
    token_logprobs: list[float | None] = []
    top_logprobs: list[dict[str, float]] = []

    def entries(self) -> Iterator[_Logprob]:
        yield from self.content or ()
        for token, value, top in zip(
            self.tokens, self.token_logprobs, self.top_logprobs, strict=False
        ):
            likeliest = sorted(top.items(), key=lambda item: -item[1])
            yield _Logprob(token, value, top_logprobs=[_Logprob(*item) for item in likeliest])


class _Function(msgspec.Struct):
    name: str | None = None
    arguments: str | None = None


class _ToolCall(msgspec.Struct):
    index: int
    function: _Function | None = None


class _Delta(msgspec.Struct):
    content: str | None = None
    tool_calls: list[_ToolCall] | None = None


class _Choice(msgspec.Struct):
    text: str | None = None
    delta: _Delta | None = None
    logprobs: _Logprobs | None = None
    finish_reason: str | None = None


class Chunk(msgspec.Struct):
    choices: list[_Choice] | None = None
    usage: TokenCounts | None = None


class Completion:
    """One sequence, as far as its chunks have come."""

    def __init__(self) -> None:
        self.text = ""
        self.usage: TokenCounts | None = None
        self._chunks_with_text = 0
        self._finish_reason: str | None = None
        self._logprobs: list[_Logprob] = []
        self._names: dict[int, str] = {}
        self._arguments: dict[int, str] = defaultdict(str)

    @property
    def tokens(self) -> int:
        return self.usage.completion_tokens if self.usage else self._chunks_with_text

    def add(self, chunk: Chunk) -> None:
        self.usage = chunk.usage or self.usage
        for choice in chunk.choices or ():
            delta = choice.delta or _Delta(choice.text)
            self.text += delta.content or ""
            self._chunks_with_text += bool(delta.content)
            self._finish_reason = choice.finish_reason or self._finish_reason
            self._logprobs += choice.logprobs.entries() if choice.logprobs else ()
            for call in delta.tool_calls or ():
                function = call.function or _Function()
                self._names[call.index] = function.name or self._names.get(call.index, "")
                self._arguments[call.index] += function.arguments or ""

    def check_ended(self) -> None:
        # "abort" is what vLLM and SGLang say of the requests that they drop as they stop.
        if self._finish_reason in (None, "abort", "error"):
            raise cut_off()

    def output(self, alternatives: int | None) -> Json:
        """`alternatives` is None unless log-probabilities were asked for."""
        output = {"text": self.text, "tokens": self.tokens, "finish_reason": self._finish_reason}
        extras: Json = {}
        # A call that a limit has cut short is no call.
        if self._names and self._finish_reason != "length":
            extras = {"tool_calls": self._tool_calls(), "finish_reason": "tool_calls"}
        if alternatives is not None:
            if self.text and not self._logprobs:
                raise InvalidInput("The param 'logprobs' is ignored by this model's upstream.")
            extras["logprobs"] = [
                _entry(it) | {"top": list(map(_entry, (it.top_logprobs or [])[:alternatives]))}
                for it in self._logprobs
            ]
        return output | extras

    def _tool_calls(self) -> list[Json]:
        try:
            return [
                {
                    "name": name,
                    "arguments": msgspec.json.decode(self._arguments[index] or "{}", type=Json),
                }
                for index, name in sorted(self._names.items())
            ]
        except (ValueError, RecursionError) as error:
            raise UpstreamError(f"The upstream called a tool with bad JSON: {error}") from None


def _entry(logprob: _Logprob) -> Json:
    return {"token": logprob.token, "id": logprob.id, "logprob": logprob.logprob}
