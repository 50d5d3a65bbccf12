"""The OpenAPI description of routes that read and write msgspec documents by hand."""

from typing import Any

import msgspec
from fastapi import FastAPI

from celeriac._http_status import STATUS_OF
from celeriac._jobs import Job
from celeriac_api import problems
from celeriac_api.answers import Canceled, Health, JobPage, ModelDetail, ModelList, Status
from celeriac_api.reading import MAX_WAIT_S, JobRequest

Json = dict[str, Any]

_DOCUMENTS = (
    Job,
    JobRequest,
    JobPage,
    ModelList,
    ModelDetail,
    Status,
    Canceled,
    Health,
    problems.Problem,
)

_JOB_EXAMPLE: Json = {
    "id": "019b56f0-7c1e-7a40-9d55-3b1f0c6e2a91",
    "model": "summarizer",
    "status": "succeeded",
    "output": {"text": "the tower is 324 metres tall.", "tokens": 9, "finish_reason": "stop"},
    "error": None,
    "attempts": 1,
    "position": None,
    "eta_s": None,
    "created_at": "2026-01-05T09:30:00.102Z",
    "finished_at": "2026-01-05T09:30:00.413Z",
    "timings": {"queued_s": 0.001, "run_s": 0.31},
    "batch_size": 1,
    "model_version": "5c1f0e9b77ad",
    "warnings": [],
    "usage": {"input_tokens": 24, "output_tokens": 9},
    "caller": "web",
    "metadata": {"order": 1017},
    "progress": None,
}
_TEXT = "The tower is 324 metres tall, about the same height as an 81-storey building."
_REQUEST_EXAMPLES = {
    "plain": {"summary": "Only an input", "value": {"input": _TEXT}},
    "urgent": {
        "summary": "Beams, a priority and a deadline",
        "value": {"input": _TEXT, "params": {"num_beams": 4}, "priority": "high", "deadline_s": 5},
    },
}


_FORM_SCHEMA = {
    "type": "object",
    "description": "A file as the input. A JSON request's other members may be fields too.",
    "required": ["input"],
    "properties": {"input": {"type": "string", "format": "binary"}},
}


def _schema(document: type) -> Json:
    return {"$ref": f"#/components/schemas/{document.__name__}"}


def answer(document: type, description: str) -> Json:
    content: Json = {"schema": _schema(document)} | (
        {"example": _JOB_EXAMPLE} if document is Job else {}
    )
    return {"description": description, "content": {"application/json": content}}


def errors(*codes: str) -> dict[int | str, Json]:
    by_status: dict[int, list[str]] = {}
    for code in (*codes, "unauthorized", "store_unavailable"):
        by_status.setdefault(STATUS_OF.get(code, 500), []).append(f"`{code}`")
    content = {problems.MEDIA_TYPE: {"schema": _schema(problems.Problem)}}
    return {
        status: {"description": ", ".join(names), "content": content}
        for status, names in by_status.items()
    }


def parameter(name: str, place: str, description: str, **schema: Any) -> Json:
    return {
        "name": name,
        "in": place,
        "required": place == "path",
        "description": description,
        "schema": {"type": "string"} | schema,
    }


def wait_parameter(default: float) -> Json:
    return parameter(
        "wait_s",
        "query",
        "How long to wait for the job to end.",
        type="number",
        minimum=0,
        maximum=MAX_WAIT_S,
        default=default,
    )


def submission(*parameters: Json) -> Json:
    body = {"schema": _schema(JobRequest), "examples": _REQUEST_EXAMPLES}
    content = {"application/json": body, "multipart/form-data": {"schema": _FORM_SCHEMA}}
    return {
        "parameters": [
            parameter("model", "path", "The model's name.", examples=["summarizer"]),
            parameter(
                "Idempotency-Key", "header", "For a day, the same key and body give the same job."
            ),
            *parameters,
        ],
        "requestBody": {"required": True, "content": content},
    }


def install(app: FastAPI) -> None:
    describe_routes = app.openapi

    def describe() -> Json:
        description = describe_routes()
        _, schemas = msgspec.json.schema_components(
            _DOCUMENTS, ref_template="#/components/schemas/{name}"
        )
        components = description.setdefault("components", {})
        components.setdefault("schemas", {}).update(schemas)
        components["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        # No key is needed until the first one is made.
        description["security"] = [{}, {"key": []}]
        return description

    app.openapi = describe  # type: ignore[method-assign]
