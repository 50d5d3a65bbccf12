"""Turn a conversation into a prompt, through the checkpoint's own chat template."""

from typing import Any

from celeriac.errors import InvalidInput
from celeriac_workers.runtimes.generation.tools import Tools
from celeriac_workers.runtimes.text.reader import CHARACTERS_PER_TOKEN, Prompt, Reader, too_long

_FORM = 'a list of objects, each with a "role" and a "content"'


def is_conversation(input: Any) -> bool:
    return isinstance(input, dict) and "messages" in input and "text" not in input


def read_conversation(
    input: dict[str, Any], tools: Tools | None, tokenizer: Any, reader: Reader, limit: int
) -> Prompt:
    """One that is too long is refused, since any cut would break the template's form."""
    if not tokenizer.chat_template:
        raise InvalidInput('This model has no chat template for "messages". Send it a string.')
    if reader.prefix:
        raise InvalidInput('This model has a prefix, which "messages" can\'t take. Send a string.')
    if others := input.keys() - {"messages", "tools"}:
        raise InvalidInput(
            f'The input has an unknown member beside "messages": {min(others)!r:.60}'
        )
    messages = input["messages"]
    if not isinstance(messages, list) or not messages:
        raise InvalidInput(f'"messages" must be {_FORM}.')

    if len(messages) > limit:
        raise too_long(limit)
    messages = [_with_plain_content(message, index) for index, message in enumerate(messages)]
    text = _render(tokenizer, messages, tools)
    if len(text) > limit * CHARACTERS_PER_TOKEN:
        raise too_long(limit)
    # The template writes any special tokens itself.
    tokens = reader.tokenize(text, limit + 1, add_special_tokens=False)
    if len(tokens) > limit:
        raise too_long(limit)
    if not tools or text != _render(tokenizer, messages, None):
        return Prompt(tokens)
    if not tools.forced:
        raise InvalidInput(
            'This model\'s chat template leaves "tools" out, so it would never call one. '
            "Set 'tool_choice' to \"required\", or to one tool."
        )
    return Prompt(tokens, ("tools_not_in_prompt",))


def _render(tokenizer: Any, messages: list[dict[str, Any]], tools: Tools | None) -> str:
    try:
        text = tokenizer.apply_chat_template(
            messages, tools=tools and tools.offered, add_generation_prompt=True, tokenize=False
        )
    except Exception as error:
        # A template is a program, and can fail in any way on messages that it didn't expect.
        raise InvalidInput(f"The model's chat template refused the messages: {error}") from None
    return str(text)


def _with_plain_content(message: Any, index: int) -> dict[str, Any]:
    """A text model's template would print a list of parts as a Python list, or fail."""
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise InvalidInput(f'"messages" must be {_FORM}, and messages[{index}] has no role.')
    content = message.get("content")
    if isinstance(content, str) or (content is None and message.get("tool_calls")):
        return message
    if isinstance(content, list) and all(map(_is_text_part, content)):
        return message | {"content": "\n".join(part["text"] for part in content)}
    raise InvalidInput(
        f"The content of messages[{index}] must be a string, "
        'or a list of {"type": "text", "text": ...}.'
    )


def _is_text_part(part: Any) -> bool:
    return (
        isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)
    )
