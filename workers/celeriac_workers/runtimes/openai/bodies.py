"""From the input and params of `text-generation` to the body of an OpenAI request. Pure."""

from typing import Any, Literal

import msgspec

from celeriac.errors import InvalidInput
from celeriac_workers.runtimes.base import Params
from celeriac_workers.runtimes.generation.params import REST_OF_CONTEXT, param_checks
from celeriac_workers.runtimes.openai.upstream import Json
from celeriac_workers.runtimes.text.checks import Check, checked_params, text_of

CHAT, COMPLETIONS = "/chat/completions", "/completions"

_DEFAULT_NEW_TOKENS = 256
# Only the upstream knows its context and its vocabulary.
_ANY_SIZE = 2**31 - 1
_SAME_NAME = (
    *("temperature", "top_p", "seed", "stop"),
    *("frequency_penalty", "presence_penalty", "logit_bias"),
    # These are not OpenAI's, but vLLM, SGLang and llama.cpp take them.
    *("top_k", "min_p", "repetition_penalty"),
)
_TRANSLATED = ("max_new_tokens", "do_sample", "num_return_sequences", "logprobs")
_FOR_CHAT = ("json_schema", "tool_choice", "parallel_tool_calls")
_CHECKS = {
    name: check
    for name, check in param_checks(_ANY_SIZE, _ANY_SIZE).items()
    if name in (*_SAME_NAME, *_TRANSLATED, *_FOR_CHAT)
} | {
    "num_beams": Check("1, since an upstream has no beam search", lambda value: value == 1),
    "truncate": Check("false, since an upstream cuts no input", lambda value: value is False),
}


class _Function(msgspec.Struct):
    name: str
    arguments: Json | str = "{}"


class _ToolCall(msgspec.Struct, kw_only=True):
    id: str = ""
    type: str = "function"
    function: _Function


class _TextPart(msgspec.Struct):
    """The only kind of part, since an upstream would fetch the URL of any other."""

    type: Literal["text"]
    text: str


class _Message(msgspec.Struct, omit_defaults=True):
    role: str
    content: str | list[_TextPart] | None = None
    name: str | None = None
    tool_calls: list[_ToolCall] | None = None
    tool_call_id: str | None = None


def read_params(params: Params) -> Params:
    params = checked_params(params, _CHECKS)
    if isinstance(params.get("logprobs"), bool) and params.pop("logprobs"):
        params["logprobs"] = 0
    return params


def request_for(input: Any, params: Params) -> tuple[str, Json]:
    """The path and the body. `params` come from `read_params`."""
    body = {name: params[name] for name in _SAME_NAME if name in params}
    if params.get("do_sample") is False:
        body["temperature"] = 0
    if isinstance(body.get("stop"), str):
        body["stop"] = [body["stop"]]  # llama.cpp ignores a lone string in a completion.
    if body.get("top_k") == 0:
        body["top_k"] = -1  # The one way to turn it off that all three take.
    if "repetition_penalty" in body:
        body["repeat_penalty"] = body["repetition_penalty"]  # As llama.cpp calls it.
    if (limit := params.get("max_new_tokens", _DEFAULT_NEW_TOKENS)) != REST_OF_CONTEXT:
        body["max_tokens"] = limit
    if isinstance(input, dict) and "messages" in input and "text" not in input:
        return CHAT, body | _chat(input, params)
    return COMPLETIONS, body | _completion(input, params)


def _alternatives(params: Params) -> int:
    """llama.cpp reports nothing when it is asked for no alternatives."""
    return max(1, int(params["logprobs"]))


def _completion(input: Any, params: Params) -> Json:
    for name in _FOR_CHAT:
        if name in params:
            raise InvalidInput(f'The param {name!r} needs "messages" with an upstream.')
    if params.get("max_new_tokens") == REST_OF_CONTEXT:
        raise InvalidInput(
            "The param 'max_new_tokens' must be a count for a raw prompt to an upstream."
        )
    is_tokens = isinstance(input, dict) and input.keys() == {"token_ids"}
    prompt = input["token_ids"] if is_tokens else text_of(input)
    # Anything else in a list would be taken for several prompts.
    if is_tokens and not (isinstance(prompt, list) and all(type(it) is int for it in prompt)):
        raise InvalidInput('"token_ids" must be a list of integers.')
    if not prompt:
        raise InvalidInput("The input is empty.")
    return {"prompt": prompt} | (
        {"logprobs": _alternatives(params)} if "logprobs" in params else {}
    )


def _chat(input: Json, params: Params) -> Json:
    if others := input.keys() - {"messages", "tools"}:
        raise InvalidInput(
            f'The input has an unknown member beside "messages": {min(others)!r:.60}'
        )
    body: Json = {"messages": _messages(input["messages"]), **_tools(input.get("tools"), params)}
    if "logprobs" in params:
        body |= {"logprobs": True, "top_logprobs": _alternatives(params)}
    if "json_schema" in params:
        schema = {"name": "output", "schema": params["json_schema"]}
        body["response_format"] = {"type": "json_schema", "json_schema": schema}
    return body


def _messages(given: Any) -> list[_Message]:
    try:
        messages = msgspec.convert(given, list[_Message])
    except msgspec.ValidationError as error:
        raise InvalidInput(f'"messages" can\'t be read: {error}') from None
    if not messages:
        raise InvalidInput('"messages" is empty.')
    for message in messages:
        if isinstance(message.content, list):
            message.content = "\n".join(part.text for part in message.content)
        for call in message.tool_calls or ():
            if isinstance(call.function.arguments, dict):
                call.function.arguments = msgspec.json.encode(call.function.arguments).decode()
    return messages


def _tools(tools: Any, params: Params) -> Json:
    choice = params.get("tool_choice", "auto")
    if tools and not (isinstance(tools, list) and all(map(_name_of, tools))):
        raise InvalidInput('"tools" must be a list of {"type": "function", "function": {...}}.')
    if isinstance(choice, dict):
        # llama.cpp ignores a choice by name, so the others are left out instead.
        tools = [tool for tool in tools or () if _name_of(tool) == choice["name"]]
        choice, params = "required", params | {"parallel_tool_calls": False}
    if not tools:
        if choice == "required":
            raise InvalidInput("The param 'tool_choice' asks for a tool that the input lacks.")
        return {}
    parallel = params.get("parallel_tool_calls", True)
    return {"tools": tools, "tool_choice": choice, "parallel_tool_calls": parallel}


def _name_of(tool: Any) -> Any:
    function = tool.get("function") if isinstance(tool, dict) else None
    return function.get("name") if isinstance(function, dict) else None
