"""`/v1/chat/completions`."""

from typing import Annotated, Literal

import msgspec

from celeriac._cluster import ModelSpec
from celeriac._jobs import Ended
from celeriac._openai import conversations
from celeriac._openai.calls import Json, raw
from celeriac._openai.errors import BadField, unsupported
from celeriac._openai.generation import (
    Alternatives,
    ChoicesCall,
    Count,
    Generated,
    Logprob,
    call_id,
)


class CalledFunction(msgspec.Struct):
    name: str
    arguments: str


class ToolCall(msgspec.Struct):
    id: str
    function: CalledFunction


class Message(msgspec.Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: conversations.Content | None = None
    name: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None
    audio: Json | None = None
    function_call: Json | None = None


class ChatCall(ChoicesCall, kw_only=True):
    input_field = "messages"
    id_prefix, answer_object, chunk_object = "chatcmpl-", "chat.completion", "chat.completion.chunk"
    unsupported_fields = {  # noqa: RUF012
        "audio": (),
        "function_call": ("none",),
        "functions": ([],),
        "modalities": (["text"],),
        "moderation": (),
        "reasoning_effort": ("none",),
        "verbosity": ("medium",),
        "web_search_options": (),
    }

    messages: Annotated[list[Message], msgspec.Meta(min_length=1)]
    max_completion_tokens: Count | None = None
    max_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    tools: list[Json] = []  # noqa: RUF012
    tool_choice: Literal["auto", "none", "required"] | Json = "auto"
    parallel_tool_calls: bool = True
    response_format: Json | None = None

    def jobs(self, spec: ModelSpec) -> list[tuple[msgspec.Raw, Json]]:
        if self.top_logprobs and not self.logprobs:
            raise BadField("top_logprobs", "'top_logprobs' needs 'logprobs' to be true.")
        messages = [_read(it, f"messages[{index}]") for index, it in enumerate(self.messages)]
        tools = conversations.read_tools(self.tools, nested=True)
        return self.choice_jobs(
            spec,
            [raw(conversations.conversation(messages, tools))],
            self.max_completion_tokens or self.max_tokens,
            logprobs=self.top_logprobs if self.logprobs else None,
            json_schema=conversations.schema_of(
                self.response_format, "response_format", nested=True
            ),
            **conversations.tool_params(
                tools, self.tool_choice, self.parallel_tool_calls, nested=True
            ),
        )

    def field_of(self, param: str) -> str:
        limit = "max_completion_tokens" if self.max_completion_tokens else "max_tokens"
        return {"max_new_tokens": limit, "json_schema": "response_format"}.get(param, param)

    def choice(self, index: int, job: Ended) -> Json:
        output = self.generated(job)
        message: Json = {"role": "assistant", "content": output.text, "refusal": None}
        if output.tool_calls:
            message |= {"content": output.text or None, "tool_calls": _tool_calls(job, output)}
        return {"message": message} | self._ending(output)

    def opening(self, index: int) -> list[Json]:
        return [_unfinished({"role": "assistant", "content": ""})]

    def delta(self, text: str) -> Json:
        return _unfinished({"content": text})

    def closing(self, index: int, job: Ended) -> list[Json]:
        output = self.generated(job)
        calls = [
            _unfinished({"tool_calls": [{"index": number} | call]})
            for number, call in enumerate(_tool_calls(job, output))
        ]
        return [*calls, {"delta": {}} | self._ending(output)]

    def _ending(self, output: Generated) -> Json:
        logprobs = None
        if self.logprobs:
            content = [
                _logprob(it) | {"top_logprobs": list(map(_logprob, it.top))}
                for it in output.text_logprobs
            ]
            logprobs = {"content": content, "refusal": None}
        return {"logprobs": logprobs, "finish_reason": output.finish_reason}


def _read(given: Message, at: str) -> Json:
    if given.audio or given.function_call:
        raise unsupported(f"{at}.{'audio' if given.audio else 'function_call'}")
    if given.content is None and not given.tool_calls:
        raise BadField(f"{at}.content", f"'{at}' needs 'content' or 'tool_calls'.")
    if given.role == "tool" and given.tool_call_id is None:
        raise BadField(f"{at}.tool_call_id", f"'{at}' is a tool's, and needs 'tool_call_id'.")
    calls = [
        conversations.tool_call(
            call.id,
            call.function.name,
            call.function.arguments,
            f"{at}.tool_calls[{index}].function.arguments",
        )
        for index, call in enumerate(given.tool_calls or ())
    ]
    others = {"name": given.name, "tool_calls": calls, "tool_call_id": given.tool_call_id}
    message = conversations.message(given.role, given.content or "", f"{at}.content")
    return message | {name: value for name, value in others.items() if value}


def _tool_calls(job: Ended, output: Generated) -> list[Json]:
    return [
        {
            "id": call_id(job, index),
            "type": "function",
            "function": {"name": call.name, "arguments": call.arguments_json},
        }
        for index, call in enumerate(output.tool_calls)
    ]


def _unfinished(delta: Json) -> Json:
    return {"delta": delta, "logprobs": None, "finish_reason": None}


def _logprob(entry: Logprob) -> Json:
    # A token that is part of a character reaches us as U+FFFD, so its bytes are unknown.
    encoded = None if "\ufffd" in entry.token else list(entry.token.encode())
    return {"token": entry.token, "logprob": entry.value, "bytes": encoded}
