"""`/v1/responses`. A response is one job, and its id and its items' ids come from the job's."""

from collections.abc import Sequence
from typing import Annotated, Literal

import msgspec

from celeriac._cluster import ModelSpec
from celeriac._jobs import Ended, Record
from celeriac._openai import conversations
from celeriac._openai.calls import Json, raw, read_field, usage_of
from celeriac._openai.errors import BadField, envelope, status_of, unsupported
from celeriac._openai.generation import Count, Generated, GenerationCall, call_id
from celeriac.errors import CeleriacError

ID_PREFIX = "resp_"

_STATUS_OF_JOB = {"queued": "queued", "running": "in_progress", "canceled": "cancelled"}


class _Message(msgspec.Struct):
    role: Literal["system", "developer", "user", "assistant"]
    content: conversations.Content


class _FunctionCall(msgspec.Struct):
    call_id: str
    name: str
    arguments: str


class _FunctionCallOutput(msgspec.Struct):
    call_id: str
    output: conversations.Content


class TextOptions(msgspec.Struct):
    format: Json | None = None
    verbosity: str | None = None


class ResponseCall(GenerationCall, kw_only=True):
    input_field = "input"
    unsupported_fields = {  # noqa: RUF012
        "context_management": ([],),
        "conversation": (),
        "include": ([], ["reasoning.encrypted_content"]),
        "moderation": (),
        "prompt": (),
        "reasoning": ({}, {"effort": "none"}),
        "top_logprobs": (0,),
        "truncation": ("disabled",),
    }

    input: str | list[Json] = []  # noqa: RUF012
    instructions: str | None = None
    max_output_tokens: Count | None = None
    tools: list[Json] = []  # noqa: RUF012
    tool_choice: Literal["auto", "none", "required"] | Json = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = msgspec.field(default_factory=TextOptions)
    previous_response_id: str | None = None
    background: bool = False
    store: bool = True
    metadata: Annotated[dict[str, str], msgspec.Meta(max_length=16)] = {}  # noqa: RUF012

    def after(self, previous: "ResponseCall", output: list[Json]) -> "ResponseCall":
        """This call, with the previous one's input and output before its own input."""
        _messages(self._items)  # While a mistake's index is still the one that the caller knows.
        return msgspec.structs.replace(self, input=[*previous._items, *output, *self._items])

    def jobs(self, spec: ModelSpec) -> list[tuple[msgspec.Raw, Json]]:
        if self.text.verbosity not in (None, "medium"):
            raise unsupported("text.verbosity")
        if self.background and not self.store:
            raise BadField("store", "'background' needs 'store' to be true.")
        messages = _messages(self._items)
        if not messages:
            raise BadField("input", "'input' must have a message.")
        if self.instructions:
            messages.insert(0, {"role": "system", "content": self.instructions})
        tools = conversations.read_tools(self.tools, nested=False)
        params = self.params(
            spec,
            self.max_output_tokens,
            json_schema=conversations.schema_of(self.text.format, "text.format", nested=False),
            **conversations.tool_params(
                tools, self.tool_choice, self.parallel_tool_calls, nested=False
            ),
        )
        return [(raw(conversations.conversation(messages, tools)), params)]

    def field_of(self, param: str) -> str:
        fields = {
            "max_new_tokens": "max_output_tokens",
            "json_schema": "text.format",
            "messages": "input",
        }
        return fields.get(param, param)

    def answer(self, jobs: Sequence[Ended]) -> Json:
        (job,) = jobs
        output, usage = self.generated(job), usage_of(job)
        is_cut = output.finish_reason == "length"
        status = "incomplete" if is_cut else "completed"
        return self.outline(job.record, status) | {
            "completed_at": None if is_cut else int(job.record.finished_at or 0),
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": _output(job, output, status),
            "usage": {
                "input_tokens": usage.input_tokens,
                "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
                "output_tokens": usage.output_tokens,
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": usage.input_tokens + usage.output_tokens,
            },
        }

    def describe(self, job: Record | Ended) -> Json:
        """The response in any state. It holds a failure, where `answer` raises it."""
        record = job.record if isinstance(job, Ended) else job
        if not isinstance(job, Ended) or record.status == "canceled":
            return self.outline(record, _STATUS_OF_JOB[record.status])
        try:
            return self.answer([job])
        except CeleriacError as error:
            code = "invalid_prompt" if status_of(error) == 400 else "server_error"
            failure = envelope(error)["error"] | {"code": code}
            return self.outline(record, "failed") | {"error": failure}

    def outline(self, record: Record, status: str) -> Json:
        """The response without an output."""
        return {
            "id": ID_PREFIX + record.id,
            "object": "response",
            "created_at": int(record.created_at),
            "status": status,
            "model": self.model,
            "output": [],
            "usage": None,
            "error": None,
            "incomplete_details": None,
            "completed_at": None,
            "instructions": self.instructions,
            "max_output_tokens": self.max_output_tokens,
            "temperature": self.temperature,
            "top_p": self.top_p,
            "tools": self.tools,
            "tool_choice": self.tool_choice,
            "parallel_tool_calls": self.parallel_tool_calls,
            "text": {"format": self.text.format or {"type": "text"}},
            "truncation": "disabled",
            "previous_response_id": self.previous_response_id,
            "background": self.background,
            "store": self.store,
            "metadata": self.metadata,
        }

    @property
    def _items(self) -> list[Json]:
        return (
            [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input
        )


def message_item(record: Record, status: str, content: list[Json]) -> Json:
    return {
        "id": f"msg_{record.id}",
        "type": "message",
        "role": "assistant",
        "status": status,
        "content": content,
    }


def text_part(text: str) -> Json:
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}


def _output(job: Ended, output: Generated, status: str) -> list[Json]:
    calls = [
        {
            "id": f"fc_{job.record.id}_{index}",
            "type": "function_call",
            "status": "completed",
            "call_id": call_id(job, index),
            "name": call.name,
            "arguments": call.arguments_json,
        }
        for index, call in enumerate(output.tool_calls)
    ]
    if calls and not output.text:
        return calls
    return [message_item(job.record, status, [text_part(output.text)]), *calls]


def _messages(items: list[Json]) -> list[Json]:
    messages: list[Json] = []
    for index, item in enumerate(items):
        at = f"input[{index}]"
        match item.get("type") or "message":
            case "message":
                said = read_field(item, _Message, at)
                messages.append(conversations.message(said.role, said.content, f"{at}.content"))
            case "function_call":
                call = read_field(item, _FunctionCall, at)
                # A chat template takes a turn's text and all its calls as one message.
                if not messages or messages[-1]["role"] != "assistant":
                    messages.append({"role": "assistant", "content": ""})
                messages[-1].setdefault("tool_calls", []).append(
                    conversations.tool_call(
                        call.call_id, call.name, call.arguments, f"{at}.arguments"
                    )
                )
            case "function_call_output":
                result = read_field(item, _FunctionCallOutput, at)
                message = conversations.message("tool", result.output, f"{at}.output")
                messages.append(message | {"tool_call_id": result.call_id})
            case other:
                raise unsupported(f"{at}.type", str(other))
    return messages
