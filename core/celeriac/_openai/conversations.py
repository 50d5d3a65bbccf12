"""The parts of a conversation that chat and responses spell alike: text, tools and formats."""

from collections.abc import Sequence
from typing import Annotated, Any

import msgspec

from celeriac._json_limits import check_structure
from celeriac._openai.calls import Json, read_field
from celeriac._openai.errors import BadField, unsupported
from celeriac.errors import InvalidRequest

Content = str | list[Json]

_ANY_OBJECT = {"type": "object"}
_NO_PARAMETERS = {"type": "object", "properties": {}}
_TEXT_MEMBER = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}


class Function(msgspec.Struct):
    name: Annotated[str, msgspec.Meta(min_length=1)]
    description: str | None = None
    parameters: Json | None = None


class _Typed(msgspec.Struct):
    type: str


class _Named(msgspec.Struct):
    name: str


class _Schema(msgspec.Struct):
    schema: Json | None = None


def message(role: str, content: Content, param: str) -> Json:
    """In the form that generators take. `param` is where the content lies in its body."""
    return {"role": "system" if role == "developer" else role, "content": text_of(content, param)}


def text_of(content: Content, param: str) -> str:
    if isinstance(content, str):
        return content
    texts = []
    for index, part in enumerate(content):
        at = f"{param}[{index}]"
        member = _TEXT_MEMBER[_type_among(_TEXT_MEMBER, part, at, "Send text.")]
        texts.append(read_field(part.get(member), str, f"{at}.{member}"))
    return "\n".join(texts)


def tool_call(id: str, name: str, arguments: str, param: str) -> Json:
    """A chat template takes the arguments as an object, where OpenAI has a string of JSON."""
    try:
        check_structure(arguments.encode())  # The body's check doesn't look inside its strings.
        decoded = msgspec.json.decode(arguments or "{}", type=Json)
    except (InvalidRequest, msgspec.DecodeError) as error:
        raise BadField(param, f"'{param}' must hold a JSON object: {error}") from None
    return {"id": id, "type": "function", "function": {"name": name, "arguments": decoded}}


def read_tools(tools: Sequence[Json], nested: bool) -> list[Json]:
    """In chat's form. Chat nests a function under "function", and responses don't."""
    functions: dict[str, Json] = {}
    for index, tool in enumerate(tools):
        at = f"tools[{index}]"
        _type_among(["function"], tool, at, "Only function tools are.")
        function = read_field(*_member(tool, "function", nested, Function, at))
        if function.name in functions:
            raise BadField(at, f"'tools' has two functions named {function.name!r:.80}.")
        described = {"description": function.description} if function.description else {}
        parameters = function.parameters or _NO_PARAMETERS
        functions[function.name] = {"name": function.name, **described, "parameters": parameters}
    return [{"type": "function", "function": function} for function in functions.values()]


def tool_params(tools: list[Json], choice: str | Json, parallel: bool, nested: bool) -> Json:
    """`tools` come from `read_tools`."""
    if isinstance(choice, dict):
        _type_among(["function"], choice, "tool_choice", "Name a function.")
        name = read_field(*_member(choice, "function", nested, _Named, "tool_choice")).name
        if all(tool["function"]["name"] != name for tool in tools):
            raise BadField("tool_choice", f"'tool_choice' names {name!r:.80}, which no tool has.")
        choice = {"name": name}
    elif choice == "required" and not tools:
        raise BadField("tool_choice", "'tool_choice' can be required only with 'tools'.")
    return {"tool_choice": choice, "parallel_tool_calls": parallel} if tools else {}


def schema_of(format: Json | None, param: str, nested: bool) -> Json | None:
    """The JSON schema that the answer must obey, if any."""
    kind = format and _type_among(["text", "json_object", "json_schema"], format, param)
    if format and kind == "json_schema":
        schema = read_field(*_member(format, "json_schema", nested, _Schema, param)).schema
        return schema or _ANY_OBJECT
    return _ANY_OBJECT if kind == "json_object" else None


def conversation(messages: list[Json], tools: list[Json]) -> Json:
    return {"messages": messages, "tools": tools} if tools else {"messages": messages}


def _type_among(known: Any, value: Json, param: str, remedy: str = "") -> str:
    kind = read_field(value, _Typed, param).type
    if kind not in known:
        raise unsupported(f"{param}.type", kind, remedy)
    return kind


def _member(value: Json, name: str, nested: bool, shape: Any, param: str) -> tuple[Any, Any, str]:
    return (value.get(name), shape, f"{param}.{name}") if nested else (value, shape, param)
