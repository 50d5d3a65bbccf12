"""The tools that a conversation offers, and the model's calls of them."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from celeriac.errors import InvalidInput
from celeriac_workers.runtimes.base import Params
from celeriac_workers.runtimes.generation.detokenizer import before_stop, sure_length
from celeriac_workers.runtimes.generation.params import MAX_SCHEMA_BYTES

MAX_TOOLS = 128
_NAME = re.compile(r"[\w.-]{1,64}")
_FORM = '{"type": "function", "function": {"name": ..., "parameters": {...}}}'
_NO_PARAMETERS = {"additionalProperties": False}


@dataclass(frozen=True, slots=True)
class Tools:
    offered: list[dict[str, Any]]
    forced: dict[str, dict[str, Any]]
    """The schemas, by name, of which the answer must be one call. Empty if the model may choose."""
    most_calls: int | None


def read_tools(input: Any, params: Params) -> Tools | None:
    """None if no tool can be called."""
    offered = input.get("tools") if isinstance(input, dict) and "text" not in input else None
    choice = params.get("tool_choice") or "auto"
    if offered is None or offered == []:
        if choice not in ("auto", "none"):
            raise InvalidInput("The param 'tool_choice' needs \"tools\" beside the messages.")
        return None
    if "messages" not in input:
        raise InvalidInput('"tools" go with "messages".')
    if not isinstance(offered, list) or len(offered) > MAX_TOOLS:
        raise InvalidInput(f'"tools" must be a list of up to {MAX_TOOLS}, each {_FORM}.')
    schemas = dict(map(_name_and_schema, offered, range(len(offered))))
    if len(schemas) < len(offered):
        raise InvalidInput('Two of the "tools" have the same name.')
    if choice == "none":
        return None

    forced = {} if choice == "auto" else schemas
    if isinstance(choice, dict):
        if (name := choice["name"]) not in schemas:
            raise InvalidInput(f"The param 'tool_choice' names {name!r:.70}, which is no tool.")
        forced = {name: schemas[name]}
    if len(json.dumps(forced)) > MAX_SCHEMA_BYTES:
        raise InvalidInput(f"The forced tools' parameters exceed {MAX_SCHEMA_BYTES >> 10} KiB.")
    return Tools(offered, forced, 1 if params.get("parallel_tool_calls") is False else None)


def _name_and_schema(tool: Any, index: int) -> tuple[str, dict[str, Any]]:
    match tool:
        case {"type": "function", "function": {"name": str(name)} as function}:
            parameters = function.get("parameters") or _NO_PARAMETERS
            if not _NAME.fullmatch(name):
                raise InvalidInput(f"The name of tools[{index}] must be 1 to 64 of a-z 0-9 _ . -")
            if isinstance(parameters, dict) and parameters.get("type", "object") == "object":
                return name, {"type": "object", **parameters}
    raise InvalidInput(f"tools[{index}] must be {_FORM}, with the schema of an object.")


class CallStream:
    """Parts an answer into prose and calls as it grows, with transformers' parser."""

    def __init__(self, parser: Any, stops: Sequence[str]) -> None:
        self._parser = parser
        self.stops = stops
        self.text = ""
        self.reasoning = ""
        self.calls: list[dict[str, Any]] = []
        self.error: Exception | None = None
        self.taken = 0

    def extend(self, tokens: list[int]) -> None:
        # One at a time, so that the prose before a broken call is the same however it came.
        for token in tokens:
            self._read(partial(self._parser.feed, [token]))

    def finish(self) -> None:
        self._read(lambda: self._parser.finalize()[1])

    def take(self) -> str:
        text = self.text[self.taken :]
        text = text[: sure_length(text, self.stops)]
        self.taken += len(text)
        return text

    def _read(self, parse: Callable[[], list[dict[str, Any]]]) -> None:
        try:
            for event in () if self.error else parse():
                match event:
                    case {"type": "region_chunk", "field": "content"}:
                        self.text += event["text"]
                    case {"type": "region_chunk", "field": "reasoning_content" | "thinking"}:
                        self.reasoning += event["text"]
                    case {"type": "region_close", "field": "tool_calls", "value": value}:
                        self.calls += map(_call, value if isinstance(value, list) else [value])
        except Exception as error:  # A response template can fail in any way on a model's text.
            self.error = error


def with_forced_call(output: dict[str, Any]) -> dict[str, Any]:
    calls = [json.loads(output["text"])] if output["finish_reason"] == "stop" else []
    return _with_calls(output | {"text": ""}, calls)


def with_chosen_calls(
    output: dict[str, Any], tools: Tools, stream: CallStream, tokens: list[int]
) -> dict[str, Any]:
    stream.extend(tokens)
    stream.finish()
    if stream.error and output["finish_reason"] == "stop":
        raise ValueError(f"The model's tool call can't be parsed: {stream.error!r:.300}")
    output = output | {"text": before_stop(stream.text, stream.stops)}
    if stream.reasoning.strip():
        output["reasoning"] = stream.reasoning
    return _with_calls(output, stream.calls[: tools.most_calls])


def _with_calls(output: dict[str, Any], calls: list[dict[str, Any]]) -> dict[str, Any]:
    """A call that a limit cut short is not among them."""
    if not calls:
        return output
    reason = "tool_calls" if output["finish_reason"] == "stop" else "length"
    return output | {"tool_calls": calls, "finish_reason": reason}


def _call(parsed: Any) -> dict[str, Any]:
    function = parsed.get("function", parsed)
    name, arguments = function["name"], function.get("arguments", {})
    arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    if not (isinstance(name, str) and isinstance(arguments, dict)):
        raise ValueError("a call needs a name and an object of arguments")
    return {"name": name, "arguments": arguments}


class CallParsers:
    """For one checkpoint."""

    def __init__(self, tokenizer: Any, config: Any) -> None:
        self._tokenizer = tokenizer
        self._config = config

    def check(self) -> None:
        if not self._template:
            raise InvalidInput(
                "This model's tokenizer has no response template, so calls that the model chooses "
                "to make can't be read. Set 'tool_choice' to \"required\", or to one tool."
            )

    def start(self, tools: Tools, prompt: list[int], stops: Sequence[str]) -> CallStream:
        parser = self._tokenizer.get_response_parser(
            self._template, prefix=prompt, tools=tools.offered, token_ids=True
        )
        return CallStream(parser, stops)

    @cached_property
    def _template(self) -> Any:
        # This also knows the templates of families whose tokenizers ship none, such as Qwen.
        from transformers.cli.serving.utils import get_response_template

        return get_response_template(self._tokenizer, self._config)
